"""`suite=grpo`: GRPO with LoRA in gptlab beside TRL's GRPOTrainer, with 8 prompts of 8 answers a step.

Steps are timed under a checker of seeded random numbers, so that gptlab can skip no group. Then both learn a
format at one learning rate, and the time until a step's mean reward reaches 0.9 is compared.
"""

import importlib
import importlib.util
import itertools
import json
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from gptlab.benchmarks import grpo_rewards
from gptlab.benchmarks.contest import MEASURES, Bench, ask, probe, run_folder, verdict
from gptlab.benchmarks.finetune import RANDOM_BASE, peer_arguments, shared_words, written
from gptlab.config.compose import FINETUNE, compose
from gptlab.engine.causal_lm import DTYPES
from gptlab.errors import UserError
from gptlab.extras import library
from gptlab.files import remove_folder
from gptlab.hardware.detect import peak_memory_bytes, synchronize
from gptlab.hf.base import pretrained
from gptlab.model_sources.bases import find_base
from gptlab.runs.journal import read_rows

SPEED_TARGET, WANTED_REWARD = 4.0, 0.9
PROMPTS, GROUP_SIZE, ANSWER_TOKENS = 8, 8, 64
TIMED_STEPS, MOST_LEARNING_STEPS = 2, 10
_NAMES = ("Ada", "Ben", "Chloe", "Dev", "Elena", "Femi", "Greta", "Hugo", "Ines", "Jun")
_JOBS = ("baker", "nurse", "pilot", "teacher")


def run_grpo(bench: Bench) -> dict[str, Any]:
    if not importlib.util.find_spec("trl"):
        raise UserError("suite=grpo compares with TRL. Install it with: pip install trl")
    base, words = shared_words(bench)
    if not find_base(base).tokenizer().chat_template:
        raise UserError(f"suite=grpo needs a chat model, and base={base} has no chat template. Give another.")
    path = written(bench.folder / "prompts.jsonl", format_prompts())
    words = [
        word for word in words if not word.startswith(("train.epochs", "train.batch_size", "train.seq_len"))
    ]
    words += [f"data.path={path}", f"train.batch_size={PROMPTS}", f"grpo.group_size={GROUP_SIZE}"]
    words += [f"grpo.max_tokens={ANSWER_TOKENS}", "optim.schedule=constant"]

    def keys(reward: str, lr: float, steps: int) -> list[str]:
        checker = f"finetune.reward={grpo_rewards.__file__}:{reward}"
        return [*words, checker, f"optim.lr={lr:f}", f"train.max_steps={steps}"]

    timed = keys("random_reward", 1e-5, bench.config.steps or TIMED_STEPS)
    fastest = ask(probe(fastest_settings, words=keys("random_reward", 1e-5, 1)))
    settings = {key: fastest[key] for key in ("size", "precision")}
    steps = bench.contest(
        {"TRL": probe(run_trl, words=timed, **settings), "gptlab": ["gptlab.finetune", *timed]}, "steps"
    )
    for row in steps.values():
        row["step_seconds"] = row["train_seconds"] / row["steps"]
        row["speed_ratio"] = steps["TRL"]["train_seconds"] / row["train_seconds"]

    learning = keys("format_reward", 5e-4, MOST_LEARNING_STEPS)
    contestants = {
        "TRL": probe(run_trl, words=learning, until=WANTED_REWARD, **settings),
        "gptlab": ["gptlab.finetune", *learning],
    }
    rewards = bench.contest(contestants, "reward", measures=(*MEASURES, "reward"))
    rewards["gptlab"] = _until_rewarded(run_folder(bench.folder / "reward", 1))
    for row in rewards.values():
        row["speed_ratio"] = rewards["TRL"]["train_seconds"] / row["train_seconds"]
    remove_folder(bench.folder / RANDOM_BASE)

    ratio = steps["gptlab"]["speed_ratio"]
    notes = [f"TRL is fastest in {settings['precision']}, in micro-batches of {settings['size']}."]
    for name, row in rewards.items():
        reached = "reaches" if row["reward"] >= WANTED_REWARD else "has not reached"
        spent = f"{row['steps']:g} steps, in {row['train_seconds']:.0f} s"
        notes.append(f"{name} {reached} a reward of {WANTED_REWARD} after {spent}.")
    speed_line = f"gptlab takes {ratio:.2f}× the steps a second of TRL (target: {SPEED_TARGET:g}×)"
    return {
        "base": base,
        "precision": bench.precision,
        "tables": {"random rewards": steps, f"to a reward of {WANTED_REWARD}": rewards},
        "speed_ratio": ratio,
        **verdict({speed_line: ratio >= SPEED_TARGET}, notes),
    }


def format_prompts() -> list[dict[str, Any]]:
    people = enumerate(itertools.product(_NAMES, _JOBS))
    texts = (
        f"{name} is a {job} who is {20 + number} years old. Give the name and the age as JSON."
        for number, (name, job) in people
    )
    return [{"prompt": [{"role": "user", "content": text}]} for text in texts]


def _until_rewarded(run: Path) -> dict[str, Any]:
    """The first step that reached the reward, or else the last."""
    rows = read_rows(run / "metrics.jsonl")
    row = next((row for row in rows if row["reward"] >= WANTED_REWARD), rows[-1])
    return {"steps": row["step"], "train_seconds": row["seconds"], "reward": row["reward"]}


def fastest_settings(words: Sequence[str]) -> dict[str, Any]:
    """TRL's fastest micro-batch size in the suite's precision, and then whether fp32 is faster."""
    precision = compose(FINETUNE, words).config.gpu.precision
    seconds = {(size, precision): run_trl(words, size, precision)["train_seconds"] for size in (64, 16, 4)}
    size, _ = min(seconds, key=seconds.__getitem__)
    if precision != "fp32" and not torch.cuda.is_available():
        seconds[size, "fp32"] = run_trl(words, size, "fp32")["train_seconds"]
    return dict(zip(("size", "precision"), min(seconds, key=seconds.__getitem__), strict=True))


def run_trl(words: Sequence[str], size: int, precision: str, until: float | None = None) -> dict[str, float]:
    """In micro-batches of `size` answers. It stops early once a step's mean reward is `until` or more."""
    config: Any = compose(FINETUNE, [*words, f"gpu.precision={precision}"]).config
    trl, transformers, base = importlib.import_module("trl"), library("transformers"), find_base(config.base)
    torch.manual_seed(config.train.seed)
    model = pretrained("AutoModelForCausalLM", base.place, revision=base.revision, dtype=DTYPES[precision])
    rank = config.lora.rank
    lora = library("peft").LoraConfig(
        r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    lines = Path(config.data.path).read_text(encoding="utf-8").splitlines()
    arguments = peer_arguments(config) | {
        "per_device_train_batch_size": size,
        "gradient_accumulation_steps": PROMPTS * GROUP_SIZE // size,
        "num_generations": GROUP_SIZE,
        "max_completion_length": config.grpo.max_tokens,
        "max_steps": config.train.max_steps,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
    }
    rewards: list[float] = []

    def on_log(
        _callback: Any, _arguments: Any, _state: Any, control: Any, logs: dict[str, float], **_: Any
    ) -> None:
        if "reward" in logs:
            rewards.append(logs["reward"])
            control.should_training_stop |= until is not None and rewards[-1] >= until

    with tempfile.TemporaryDirectory() as folder:
        trainer = trl.GRPOTrainer(
            model,
            getattr(grpo_rewards, config.finetune.reward.rpartition(":")[2]),
            trl.GRPOConfig(**arguments, output_dir=folder),
            train_dataset=importlib.import_module("datasets").Dataset.from_list([*map(json.loads, lines)]),
            processing_class=base.tokenizer(),
            peft_config=lora,
            callbacks=[type("Watcher", (transformers.TrainerCallback,), {"on_log": on_log})()],
        )
        started = time.perf_counter()
        trainer.train()
        synchronize(model.device)
        seconds = time.perf_counter() - started
    peak = peak_memory_bytes(model.device)
    return {"train_seconds": seconds, "steps": len(rewards), "reward": rewards[-1], "peak_memory_bytes": peak}
