"""`suite=finetune`: LoRA in gptlab beside TRL's SFTTrainer, and beside transformers' Trainer with peft."""

import importlib
import importlib.util
import inspect
import json
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from gptlab.benchmarks.contest import Bench, Command, Rows, ask, probe, verdict
from gptlab.config.compose import FINETUNE, compose
from gptlab.data.batches import ExampleSteps
from gptlab.data.examples.batch import ExampleBatch
from gptlab.data.examples.store import Tokens
from gptlab.data.text.tokenizer import ByteTokenizer
from gptlab.engine.causal_lm import DTYPES
from gptlab.extras import library
from gptlab.files import remove_folder, write_text
from gptlab.hardware.detect import peak_memory_bytes, synchronize
from gptlab.hf.base import pretrained
from gptlab.hf.families import hybrid_sizes
from gptlab.hf.native import stock_tokenizer
from gptlab.model_sources.bases import find_base
from gptlab.runs.resume import new_start
from gptlab.tasks import task_for
from gptlab.units import GIB, format_bytes

PLAIN, PROMPTED = "Plain tasks", "Under a system prompt"
TARGETS = {"cpu": {PLAIN: 2.2, PROMPTED: 6.0}, "gpu": {PLAIN: 2.0, PROMPTED: 6.0}}  # against TRL
CAPPED_TARGET, CAP_SHARE, LOSS_TOLERANCE = 1.5, 0.4, 0.02  # the cap and its target are against Trainer
GLOBAL_BATCH_SIZE, TRAINER_MICRO_BATCH = 8, 4
RANDOM_BASE = "random-tinyllama"
TINYLLAMA = {
    **{"vocab_size": 32000, "hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22},
    **{"num_attention_heads": 32, "num_key_value_heads": 4, "max_position_embeddings": 2048},
}
RANDOM_HYBRID = "random-qwen3.5"
# Qwen3.5-0.8B's heads and pattern of layers, at half its width and depth: 96M parameters.
QWEN3_5: dict[str, Any] = {
    **{"vocab_size": 65536, "hidden_size": 512, "intermediate_size": 1792, "num_hidden_layers": 12},
    **{"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 256, "tie_word_embeddings": True},
    **{"linear_num_key_heads": 8, "linear_num_value_heads": 8},
    **{"linear_key_head_dim": 128, "linear_value_head_dim": 128},
}
HYBRID_TARGETS = {PLAIN: 2.0, PROMPTED: 5.0}
_DOCUMENTED = ("argparse", "calendar", "inspect", "logging", "pathlib", "statistics", "textwrap", "threading")
_PLAIN_EXAMPLES, _PROMPTED_EXAMPLES = 175, 80
_SYSTEM_TOKENS, _EXAMPLE_TOKENS = 256, 64
_TEMPLATE_TOKENS = 10  # about what ChatML adds to a turn
_GPU_EPOCHS = 8  # on a GPU, one epoch would be over in a second


def shared_words(bench: Bench) -> tuple[str, list[str]]:
    """The base, which may have to be made, and the keys of every contestant."""
    base, hardware = bench.config.base, bench.hardware
    if base == RANDOM_BASE:
        write_random_base(Path(base := str(bench.folder / RANDOM_BASE)))
    elif base == RANDOM_HYBRID:
        write_random_base(Path(base := str(bench.folder / RANDOM_BASE)), "qwen3_5_text", **QWEN3_5)
    length = ["train.seq_len=512", f"train.epochs={_GPU_EPOCHS if hardware.kind == 'cuda' else 1}"]
    return base, [*recipe_words(base, bench.precision, GLOBAL_BATCH_SIZE), *length]


def recipe_words(base: str, precision: str, global_batch_size: int) -> list[str]:
    """The keys with which gptlab learns as transformers' Trainer does, and does nothing else."""
    return [
        *(f"base={base}", f"gpu.precision={precision}", "lora.rank=16", "optim.lr=0.0002"),
        *(f"train.batch_size={global_batch_size}", "optim.warmup=0", "optim.decay_fraction=1"),
        *("train.val_every=0", "train.sample_tokens=0", "checkpoint.enabled=false", "json=true"),
    ]


def run_finetune(bench: Bench) -> dict[str, Any]:
    (base, settings), hardware, folder = shared_words(bench), bench.hardware, bench.folder
    plain = bench.config.data.path or written(folder / "plain.jsonl", questions()[:_PLAIN_EXAMPLES])
    prompted = written(folder / "prompted.jsonl", _under_a_prompt(find_base(base).tokenizer()))
    # A rented machine may have no TRL, and no network to get it from.
    trainers = ["Trainer, packed", "Trainer"] if _peers_pack(find_base(base).config) else ["Trainer"]
    peer, tables, notes = "TRL" if importlib.util.find_spec("trl") else trainers[0], {}, []
    if len(trainers) == 1:
        notes.append("The peers pad their examples, since transformers cannot pack them in this model.")
    for title, path in ((PLAIN, plain), (PROMPTED, prompted)):
        words = [*settings, f"data.path={path}"]
        size = ask(probe(fastest_micro_batch, name=peer, words=words))["size"]
        notes.append(f"{title}: {peer} is fastest in micro-batches of {size}.")
        contestants: dict[str, Command] = {peer: probe(run_peer, name=peer, words=words, size=size)}
        contestants["gptlab"] = ["gptlab.finetune", *words]
        for name in trainers:
            if title == PLAIN and name != peer:
                contestants[name] = probe(run_peer, name=name, words=words, size=TRAINER_MICRO_BATCH)
        tables[title] = bench.contest(contestants, Path(path).stem if title == PROMPTED else "")
    cap_bytes = CAP_SHARE * tables[PLAIN]["Trainer"]["peak_memory_bytes"]
    capped = ["gptlab.finetune", *settings, f"data.path={plain}", f"gpu.memory_gb={cap_bytes / GIB:.4f}"]
    tables[PLAIN] |= bench.contest({"gptlab, capped": capped}, "capped", may_be_refused=True)
    remove_folder(folder / RANDOM_BASE)
    for rows in tables.values():
        for row in rows.values():
            row["examples_per_second"] = row["sequences"] / row["train_seconds"]
            row["speed_ratio"] = row["examples_per_second"] / rows[peer]["examples_per_second"]
    trainer_ratio = tables[PLAIN]["Trainer"]["speed_ratio"]
    over_trainer = {name: row["speed_ratio"] / trainer_ratio for name, row in tables[PLAIN].items()}
    targets = TARGETS["cpu" if hardware.kind == "cpu" else "gpu"]
    checks = judge(tables, peer, HYBRID_TARGETS if bench.config.base == RANDOM_HYBRID else targets, cap_bytes)
    about = {"base": base, "precision": bench.precision, "speed_ratios": over_trainer}
    return {**about, "contestants": tables[PLAIN], "tables": tables, **verdict(checks, notes)}


def _peers_pack(config: Any) -> bool:
    """transformers refuses to pack a hybrid model's examples without these packages' kernels."""
    has_kernels = torch.cuda.is_available() and all(map(importlib.util.find_spec, ("causal_conv1d", "fla")))
    return has_kernels or not hybrid_sizes(config)


def judge(tables: dict[str, Rows], peer: str, targets: dict[str, float], cap_bytes: float) -> dict[str, bool]:
    checks = {}
    for title, target in targets.items():
        ours, theirs = tables[title]["gptlab"], tables[title][peer]
        ratio, gap = ours["speed_ratio"], ours["val_loss"] / theirs["val_loss"] - 1
        checks[f"{title}: gptlab is {ratio:.2f}× as fast as {peer} (target: {target}×)"] = ratio >= target
        line = f"{title}: its validation loss differs by {gap:+.2%} (target: within {LOSS_TOLERANCE:.0%})"
        checks[line] = abs(gap) <= LOSS_TOLERANCE
    under, capped = f"Under a cap of {format_bytes(cap_bytes)}", tables[PLAIN].get("gptlab, capped")
    if not capped:
        return checks | {f"{under} no plan fits": False}
    ratio, peak = capped["speed_ratio"] / tables[PLAIN]["Trainer"]["speed_ratio"], capped["peak_memory_bytes"]
    line = f"{under} it peaks at {format_bytes(peak)} and is {ratio:.2f}× as fast as Trainer"
    return checks | {f"{line} (target: {CAPPED_TARGET}×)": peak <= cap_bytes and ratio >= CAPPED_TARGET}


def questions() -> list[dict[str, Any]]:
    """Questions on Python's library. The answers are docstrings, which differ widely in length."""
    return [
        {"question": f"What does {name}.{key} do?", "answer": inspect.getdoc(value)}
        for name in _DOCUMENTED
        for key, value in sorted(vars(importlib.import_module(name)).items())
        if callable(value) and value.__doc__
    ]


def _under_a_prompt(tokenizer: Any) -> list[dict[str, Any]]:
    """The same questions, with the system prompt and the answers cut to their numbers of tokens."""

    def cut(text: str, tokens: int) -> str:
        return tokenizer.decode(tokenizer.encode(" ".join(text.split()), add_special_tokens=False)[:tokens])

    system, rows = cut(importlib.import_module("statistics").__doc__ or "", _SYSTEM_TOKENS), []
    for question, answer in map(dict.values, questions()):
        room = _EXAMPLE_TOKENS - _TEMPLATE_TOKENS - len(tokenizer.encode(question, add_special_tokens=False))
        if len(tokenizer.encode(answer)) >= room > 0:
            turns = {"system": system, "user": question, "assistant": cut(answer, room)}
            rows.append({"messages": [{"role": role, "content": text} for role, text in turns.items()]})
    return rows[:_PROMPTED_EXAMPLES]


def written(path: Path, rows: list[dict[str, Any]]) -> str:
    write_text(path, "".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def write_random_base(folder: Path, family: str = "llama", **sizes: Any) -> None:
    transformers, tokenizer = library("transformers"), ByteTokenizer()
    config = transformers.AutoConfig.for_model(family, **TINYLLAMA | sizes, eos_token_id=tokenizer.eos_id)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16).save_pretrained(folder)
    stock_tokenizer(tokenizer).save_pretrained(folder)


def fastest_micro_batch(name: str, words: Sequence[str]) -> dict[str, int]:
    """Time the peer at each size: a longer pack has larger matrix products, but a larger attention mask.

    Size 1 is tried twice, since the first trial only warms up.
    """
    steps = 10 if torch.cuda.is_available() else 1
    seconds = {size: run_peer(name, words, size, steps)["train_seconds"] for size in (1, 8, 4, 2, 1)}
    return {"size": min(seconds, key=seconds.__getitem__)}


class PeerSetUp(NamedTuple):
    """What a peer needs to train on the very tokens that gptlab trains on, in the same order."""

    config: Any
    data: Any
    model: Any  # with peft's adapters
    batch: ExampleBatch  # the whole run as one
    arguments: dict[str, Any]  # for transformers' TrainingArguments, all but `output_dir`

    @classmethod
    def of(cls, words: Sequence[str], size: int, trial_steps: int | None) -> "PeerSetUp":
        """For a run with those keys, in micro-batches of `size` examples. `trial_steps` shortens it."""
        request = compose(FINETUNE, words)
        config: Any = request.config
        data, dtype = task_for(config).data(new_start(request)), DTYPES[config.gpu.precision]
        torch.manual_seed(config.train.seed)
        options = {"revision": data.base.revision, "dtype": dtype, "use_cache": False}
        options["use_kernels"] = None  # transformers' own choice
        model = pretrained("AutoModelForCausalLM", data.base.place, **options)
        rank, peft = config.lora.rank, library("peft")
        lora = peft.LoraConfig(
            r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM"
        )
        count = (
            GLOBAL_BATCH_SIZE * trial_steps if trial_steps else round(config.train.epochs * len(data.train))
        )
        arguments = peer_arguments(config) | {
            "per_device_train_batch_size": size,
            "gradient_accumulation_steps": GLOBAL_BATCH_SIZE // size,
        }
        tokenizer = data.chat.tokenizer
        tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "right"
        batch = examples_in_order(config, data, count)
        return cls(config, data, peft.get_peft_model(model, lora), batch, arguments)


def examples_in_order(config: Any, data: Any, count: int) -> ExampleBatch:
    """The first `count` examples that gptlab trains on, as one batch."""
    order: Any = {"seed": config.train.seed, "fingerprint": data.facts.fingerprint}
    return ExampleSteps(data.train, **order, global_batch_size=count, sequences=count)[0]


def peer_arguments(config: Any) -> dict[str, Any]:
    """The arguments of transformers' TrainingArguments, but for the batch's size and `output_dir`."""
    dtype = DTYPES[config.gpu.precision]
    return {
        "num_train_epochs": 1,
        "train_sampling_strategy": "sequential",
        "gradient_checkpointing": False,
        **{"learning_rate": config.optim.lr, "warmup_steps": 0, "adam_beta2": config.optim.beta2},
        **{"bf16": dtype == torch.bfloat16, "fp16": dtype == torch.float16},
        **{"save_strategy": "no", "report_to": [], "disable_tqdm": True},
        "use_cpu": not torch.cuda.is_available(),
    }


def run_peer(name: str, words: Sequence[str], size: int, trial_steps: int | None = None) -> dict[str, float]:
    set_up = PeerSetUp.of(words, size, trial_steps)
    data, model, arguments = set_up.data, set_up.model, set_up.arguments
    rows = [peer_row(example) for example in set_up.batch.examples]
    with tempfile.TemporaryDirectory() as folder:
        trainer = _trainer(name, model, data.chat.tokenizer, rows, arguments | {"output_dir": folder})
        started = time.perf_counter()
        trainer.train()
        synchronize(device := model.device)
        seconds = time.perf_counter() - started
    peak, total = peak_memory_bytes(device), 0.0
    with torch.no_grad():
        for example in () if trial_steps else data.val:
            logits = model.eval()(input_ids=torch.tensor(example.ids[None], device=device)).logits[0, :-1]
            labels = torch.tensor(peer_row(example)["labels"][1:], device=device)
            total += float(torch.nn.functional.cross_entropy(logits.float(), labels, reduction="sum"))
    val_loss = total / (data.facts.val_targets or 1)
    return {"val_loss": val_loss, "train_seconds": seconds, "sequences": len(rows), "peak_memory_bytes": peak}


def peer_row(example: Tokens) -> dict[str, list[int]]:
    return {
        "input_ids": example.ids.tolist(),
        "labels": np.where(example.labelled, example.ids, -100).tolist(),
    }


def _trainer(name: str, model: Any, tokenizer: Any, rows: list[Any], settings: dict[str, Any]) -> Any:
    transformers = library("transformers")
    if name == "TRL":
        trl = importlib.import_module("trl")
        dataset = importlib.import_module("datasets").Dataset.from_list(rows)
        as_they_are = {"max_length": None, "dataset_kwargs": {"skip_prepare_dataset": True}}
        arguments = trl.SFTConfig(**settings, **as_they_are, padding_free=_peers_pack(model.config))
        return trl.SFTTrainer(model, arguments, train_dataset=dataset, processing_class=tokenizer)
    collator = transformers.DataCollatorWithFlattening()
    if name == "Trainer":
        collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    return transformers.Trainer(model, transformers.TrainingArguments(**settings), collator, rows)
