"""`suite=chat`: LoRA on ordinary chat rows, in gptlab beside TRL's SFTTrainer and Unsloth."""

import copy
import importlib.util
import json
import logging
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch

from gptlab.benchmarks import chat_peers
from gptlab.benchmarks.contest import Bench, Rows, medians, peer_environment, verdict
from gptlab.benchmarks.finetune import (
    RANDOM_BASE,
    examples_in_order,
    peer_arguments,
    peer_row,
    recipe_words,
    write_random_base,
    written,
)
from gptlab.config.compose import FINETUNE, compose
from gptlab.engine.causal_lm import DTYPES
from gptlab.errors import GptlabError, UserError
from gptlab.extras import library
from gptlab.files import remove_folder, user_path, write_json
from gptlab.hf.families import hybrid_sizes
from gptlab.model_sources.bases import find_base
from gptlab.runs.resume import new_start
from gptlab.tasks.sft import SFT
from gptlab.units import format_bytes

log = logging.getLogger(__name__)

SMALL, LARGE, HYBRID = "random-qwen3-0.6b", "random-qwen3-8b", "random-qwen3.5-0.8b"
QWEN3: dict[str, dict[str, Any]] = {
    SMALL: {
        **{"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28},
        **{"num_attention_heads": 16, "tie_word_embeddings": True},
    },
    LARGE: {
        **{"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36},
        **{"num_attention_heads": 32, "tie_word_embeddings": False},
    },
    HYBRID: {
        **{"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24, "vocab_size": 248320},
        **{"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256, "tie_word_embeddings": True},
        **{"linear_num_key_heads": 16, "linear_num_value_heads": 16},
        **{"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    },
}
_EVERY_QWEN3 = {
    **{"vocab_size": 151936, "head_dim": 128, "num_key_value_heads": 8, "max_position_embeddings": 40960},
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
SMALL_TARGET, SMALL_H100_RATE = 3.0, 100_000  # against the faster peer, and in tokens/s
HYBRID_TARGET = 2.0  # against TRL
GLOBAL_BATCH_SIZE, LARGE_STEPS = 16, 25
ROWS = 2222  # a fine-tune holds out a tenth, which leaves 2,000

# Lengths in tokens, fitted to Self-Instruct's 175 seed tasks under SmolLM2's tokenizer.
_PROMPT_LOG_MEAN, _PROMPT_LOG_DEVIATION = 3.4, 1.0  # log-normal
_ANSWER_SHAPE, _ANSWER_SCALE = 0.75, 52  # Weibull
_SHORTEST_PROMPT, _LONGEST_TURN = 6, 700
_PAD, _START, _END = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
_CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def run_chat(bench: Bench) -> dict[str, Any]:
    config, base = bench.config, bench.config.base
    peers, notes = _peers(bench)
    made = bench.folder / "base"
    try:
        if base in QWEN3:
            write_random_qwen3(made, base)
        elif base == RANDOM_BASE:
            write_random_base(made)
        place = str(made) if made.exists() else base
        found = find_base(place)
        shape = _shape_name(found.config)
        path = config.data.path or written(bench.folder / "chat.jsonl", chat_rows(found.tokenizer(), ROWS))
        steps = config.steps or (LARGE_STEPS if shape == LARGE else None)
        words = [
            *recipe_words(place, bench.precision, GLOBAL_BATCH_SIZE),
            *(f"data.path={path}", f"train.max_steps={steps}" if steps else "train.epochs=1"),
        ]
        rows: Rows = {}
        if config.only in (None, "gptlab"):
            rows = bench.contest({"gptlab": ["gptlab.finetune", *words]})
            _announce("gptlab", rows["gptlab"])
        if peers:
            write_job(job := bench.folder / "job.json", words)
        for name, python in peers.items():
            try:
                runs = [ask_peer(name, job, python) for _ in range(config.repeats)]
            except GptlabError as error:
                log.warning("%s", error)
                notes.append(str(error))
            else:
                set_ups = {run.pop("set_up") for run in runs}
                notes.append(f"{name} ran {' or '.join(sorted(set_ups))}.")
                rows[name] = medians(runs)
                _announce(name, rows[name])
    finally:
        remove_folder(made)
    if not rows:
        raise GptlabError("\n".join(notes))
    for row in rows.values():
        row["overall_tokens_per_second"] = row["tokens"] / row["train_seconds"]
    about = {"base": base, "precision": bench.precision}
    checks = judge(rows, shape, bench.hardware.name)
    results: dict[str, Any] = {**about, "contestants": rows, **verdict(checks, notes)}
    if "gptlab" not in rows or len(rows) == 1:  # nothing was compared
        results["target_met"] = False
    return results


def judge(rows: Rows, shape: str | None, device_name: str) -> dict[str, bool]:
    """Each target's line and whether it is met, by the steady rates."""
    rates, checks = {name: row["tokens_per_second"] for name, row in rows.items()}, {}
    if (ours := rates.pop("gptlab", None)) is None:
        return {}
    if rates:
        peer, target = max(rates, key=rates.__getitem__), SMALL_TARGET if shape == SMALL else 1.0
        ratio = ours / rates[peer]
        checks[f"gptlab is {ratio:.2f}× as fast as {peer} (target: {target:g}×)"] = ratio >= target
    if shape == HYBRID and "TRL" in rates:
        ratio = ours / rates["TRL"]
        checks[f"gptlab is {ratio:.2f}× as fast as TRL (target: {HYBRID_TARGET:g}×)"] = ratio >= HYBRID_TARGET
    if shape == SMALL and "H100" in device_name:
        checks[f"It trains {ours:,.0f} tokens/s (target: {SMALL_H100_RATE:,})"] = ours >= SMALL_H100_RATE
    return checks


def _shape_name(config: Any) -> str | None:
    """The name in `QWEN3` of a config's shape, so that published and random weights have the same targets."""
    for name, sizes in QWEN3.items():
        if all(getattr(config.get_text_config(), key, None) == value for key, value in sizes.items()):
            return name
    return None


def _peers(bench: Bench) -> tuple[dict[str, str], list[str]]:
    """The interpreter of each peer that will run, and a note for each that is missing."""
    peers: dict[str, str] = {}
    config, notes = bench.config, []
    for name in ("TRL", "Unsloth"):
        if config.only not in (None, name):
            continue
        if name == "Unsloth" and config.unsloth_python:
            peers[name] = str(user_path(config.unsloth_python))
        elif importlib.util.find_spec(name.lower()):
            peers[name] = sys.executable
        elif config.only:
            raise UserError(f"only={name} needs {name.lower()}, which is not installed.")
        else:
            notes.append(f"{name} is not installed.")
    return peers, notes


def _announce(name: str, row: dict[str, Any]) -> None:
    print(
        f"{name}: {row['tokens_per_second']:,.0f} tokens/s when steady and "
        f"{row['tokens'] / row['train_seconds']:,.0f} in all, {format_bytes(row['peak_memory_bytes'])}, "
        f"val loss {row['val_loss']:.3f}, {row['command_seconds']:.0f}s for the command",
        flush=True,
    )


def write_job(path: Path, words: Sequence[str]) -> None:
    """Write the peers' job: the very tokens that `gptlab finetune` trains on with those keys, in order."""
    request = compose(FINETUNE, words)
    config: Any = request.config
    data, size = SFT().data(new_start(request)), config.train.batch_size
    count = size * config.train.max_steps if config.train.max_steps else len(data.train)
    # Unsloth has other defaults for these.
    trainers = {"optim": "adamw_torch_fused", "weight_decay": 0.0, "logging_steps": 500}
    job = chat_peers.Job(
        base=data.base.place,
        revision=data.base.revision,
        dtype=str(DTYPES[config.gpu.precision]).removeprefix("torch."),
        rank=config.lora.rank,
        global_batch_size=size,
        arguments=peer_arguments(config) | trainers,
        train=[peer_row(example) for example in examples_in_order(config, data, count).examples],
        val=[peer_row(example) for example in data.val],
        is_hybrid=hybrid_sizes(data.base.config) is not None,
    )
    write_json(path, job._asdict())


def ask_peer(name: str, job: Path, python: str = sys.executable) -> dict[str, Any]:
    """Run the peer in a fresh process, whose output is kept beside the job as `NAME.log`."""
    log.info("Running %s", name)
    output, result = job.with_name(f"{name}.log"), job.with_name(f"{name}.json")
    command = [python, "-P", chat_peers.__file__, name, os.fspath(job), os.fspath(result)]
    variables = {
        "UNSLOTH_DISABLE_STATISTICS": "1",
        "UNSLOTH_COMPILE_LOCATION": str(job.with_name("compiled")),
    }
    started = time.perf_counter()
    with output.open("wb") as file:
        try:
            status = subprocess.call(command, stdout=file, stderr=file, env=peer_environment() | variables)
        except OSError as error:
            raise GptlabError(f"{name} failed to start: {error}") from error
    if status:
        ending = output.read_text("utf-8", "replace")[-1500:].strip()
        raise GptlabError(f"{name} failed with exit status {status}. {output} ends:\n{ending}")
    return {**json.loads(result.read_bytes()), "command_seconds": time.perf_counter() - started}


@cache
def _lexicon() -> list[str]:
    syllables = ["".join(letters) for letters in product("bdfgklmnprstvz", "aeiou")]
    return [first + second for first, second in product(syllables, repeat=2)]


def chat_rows(tokenizer: Any = None, count: int = ROWS, seed: int = 0) -> list[dict[str, Any]]:
    """Made-up words at the lengths of real instructions and answers. No two prompts begin alike.

    Without a tokenizer the lengths are in words, each of which is a token of `chat_tokenizer`.
    """
    random, words = np.random.default_rng(seed), np.array(_lexicon())
    prompts = random.lognormal(_PROMPT_LOG_MEAN, _PROMPT_LOG_DEVIATION, count)
    answers = _ANSWER_SCALE * random.weibull(_ANSWER_SHAPE, count)
    lengths = np.stack([prompts, answers], 1).round().astype(int)  # (count, 2)
    lengths = lengths.clip((_SHORTEST_PROMPT, 1), _LONGEST_TURN)
    zipf = 1 / np.arange(1, len(words) + 1)  # which gives a model something to learn
    drawn = random.choice(words, lengths.sum(), p=zipf / zipf.sum())
    starts = np.cumsum(lengths) - lengths.ravel()
    drawn[starts[::2]] = np.resize(random.permutation(words), count)
    texts = [" ".join(turn) for turn in np.split(drawn, starts[1:])]
    if tokenizer is not None:
        encoded = zip(tokenizer(texts, add_special_tokens=False)["input_ids"], lengths.flat, strict=True)
        texts = [tokenizer.decode(ids[:length]) for ids, length in encoded]
    return [
        {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]}
        for prompt, answer in zip(texts[::2], texts[1::2], strict=True)
    ]


def chat_tokenizer() -> Any:
    """Byte-level BPE with a token for each word of `chat_rows`, and ChatML with no default system prompt."""
    model, byte_level = tokenizers.Tokenizer(tokenizers.models.BPE()), tokenizers.pre_tokenizers.ByteLevel
    model.pre_tokenizer, model.decoder = byte_level(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=[_PAD, _START, _END], initial_alphabet=byte_level.alphabet(), show_progress=False
    )
    model.train_from_iterator((f"{word} {word}" for word in [*_lexicon(), "user", "assistant"]), trainer)
    return library("transformers").PreTrainedTokenizerFast(
        tokenizer_object=model, eos_token=_END, pad_token=_PAD, chat_template=_CHATML
    )


def write_random_qwen3(folder: Path | str, name: str = SMALL, **sizes: Any) -> None:
    transformers, tokenizer = library("transformers"), chat_tokenizer()
    family, settings = "qwen3_5_text" if name == HYBRID else "qwen3", _EVERY_QWEN3 | QWEN3[name] | sizes
    config = transformers.AutoConfig.for_model(
        family, **copy.deepcopy(settings), eos_token_id=tokenizer.eos_token_id
    )
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    del model
    torch.cuda.empty_cache()  # so that the contestants have the whole card
