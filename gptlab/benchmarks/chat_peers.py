"""TRL and Unsloth in `suite=chat`: `python -P chat_peers.py NAME JOB.json RESULT.json`.

Unsloth needs library versions of its own, and must be imported before them. So this file imports nothing of
gptlab, and the libraries only inside its functions.
"""

import copy
import gc
import importlib.util
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

UNSTEADY_STEPS, TRIAL_STEPS = 3, 7
_COMPILING = 10  # a later step that takes this many times the median's time is left out too
_VALIDATION_BATCH, _IGNORE = 8, -100
_LINEAR_LAYERS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]

Row = dict[str, list[int]]  # `input_ids` and `labels`


class Job(NamedTuple):
    base: str
    revision: str | None
    dtype: str  # as torch names it
    rank: int
    global_batch_size: int
    arguments: dict[str, Any]  # for TrainingArguments
    train: list[Row]  # the whole run, in order
    val: list[Row]
    is_hybrid: bool = False  # whether the model has convolutional or recurrent layers


class SetUp(NamedTuple):
    padding_free: bool | None  # None is the peer's own choice
    micro_batch_size: int

    def __str__(self) -> str:
        layout = "padding-free" if self.padding_free else "padded"
        if self.padding_free is None:
            layout = "its default layout"
        return f"{layout}, in micro-batches of {self.micro_batch_size}"


class Trained(NamedTuple):
    model: Any
    result: dict[str, Any]


Loader = Callable[[], tuple[Any, Any]]  # a model with new adapters, and its tokenizer


def run_peer(name: str, job: Job, set_ups: Sequence[SetUp] = ()) -> dict[str, Any]:
    """Train in the fastest of the set-ups that fits in memory."""
    load = _unsloth_loader(job) if name == "Unsloth" else _trl_loader(job)
    import torch

    # cuDNN's attention makes a plan for each new length, and here every step has one.
    torch.backends.cuda.enable_cudnn_sdp(False)
    set_ups = set_ups or _usual_set_ups(name, job, torch.cuda.is_available())
    if len(set_ups) > 1:
        set_ups = sorted(set_ups, key=lambda set_up: -_trial(load, job, set_up))
    for set_up in set_ups:
        try:
            model, result = _train(load, job, set_up, job.train)
        except torch.OutOfMemoryError:
            print(f"Out of memory: {set_up}")
        else:
            print(result)
            return result | {"val_loss": _validate(model, job.val)}
    raise MemoryError("No set-up fits without gradient checkpointing.")


def _usual_set_ups(name: str, job: Job, cuda: bool) -> list[SetUp]:
    size = job.global_batch_size
    if name == "Unsloth":  # which weighs the two layouts itself, with the time to compile
        return [SetUp(None, size)]
    # transformers refuses to pack a hybrid model's examples without these packages' kernels.
    if job.is_hybrid and not (cuda and all(map(importlib.util.find_spec, ("causal_conv1d", "fla")))):
        return [SetUp(False, size // parts) for parts in ((1, 2) if cuda else (4, 16))]
    if cuda:
        return [SetUp(True, size), SetUp(False, size)]
    return [SetUp(True, size // 4), SetUp(True, size // 16)]  # a longer pack has a denser mask


def _trl_loader(job: Job) -> Loader:
    import torch
    import transformers

    peft, options = importlib.import_module("peft"), dict[str, Any](revision=job.revision)
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.base, **options, trust_remote_code=False)
    device, dtype = "cuda" if torch.cuda.is_available() else "cpu", getattr(torch, job.dtype)
    if importlib.import_module("huggingface_hub").is_offline_mode():
        options["use_kernels"] = False  # which come from the Hub
    base = transformers.AutoModelForCausalLM.from_pretrained(
        job.base, **options, trust_remote_code=False, dtype=dtype, use_cache=False, device_map=device
    )

    def load() -> tuple[Any, Any]:
        # A trainer patches its model, so each gets new modules around the same frozen weights.
        model = copy.deepcopy(base, {id(weight): weight for weight in base.parameters()})
        lora = peft.LoraConfig(
            r=job.rank, lora_alpha=2 * job.rank, target_modules="all-linear", task_type="CAUSAL_LM"
        )
        return peft.get_peft_model(model, lora), tokenizer

    return load


def _unsloth_loader(job: Job) -> Loader:
    fast = importlib.import_module("unsloth").FastLanguageModel
    import torch

    def load() -> tuple[Any, Any]:
        model, tokenizer = fast.from_pretrained(
            job.base,
            revision=job.revision,
            trust_remote_code=False,
            max_seq_length=max(len(row["input_ids"]) for row in job.train + job.val),
            dtype=getattr(torch, job.dtype),
            load_in_4bit=False,
            use_gradient_checkpointing=False,
        )
        lora = {"r": job.rank, "lora_alpha": 2 * job.rank, "target_modules": _LINEAR_LAYERS}
        return fast.get_peft_model(model, **lora, use_gradient_checkpointing=False), tokenizer

    return load


def _trial(load: Loader, job: Job, set_up: SetUp) -> float:
    """The steady tokens/s of the first few steps."""
    import torch

    steps = TRIAL_STEPS if torch.cuda.is_available() else 2
    rows = job.train[: steps * job.global_batch_size]
    try:
        rate = _train(load, job, set_up, rows).result["tokens_per_second"]
    except torch.OutOfMemoryError:
        rate = 0
    print(f"Trial, {set_up}: {rate:,.0f} tokens/s")
    return rate


def _train(load: Loader, job: Job, set_up: SetUp, rows: list[Row]) -> Trained:
    import torch
    import transformers

    gc.collect()
    if cuda := torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    torch.manual_seed(0)
    model, tokenizer = load()
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.pad_token or tokenizer.eos_token, "right"
    size, moments = job.global_batch_size, list[float]()
    tokens = [
        sum(len(row["input_ids"]) for row in rows[first : first + size])
        for first in range(0, len(rows), size)
    ]

    def mark(*_: object, **__: object) -> None:
        if cuda and len(moments) in (0, UNSTEADY_STEPS, len(tokens)):
            torch.cuda.synchronize()
        moments.append(time.perf_counter())

    timer = transformers.TrainerCallback()
    timer.on_train_begin = timer.on_step_end = mark
    trl, dataset = importlib.import_module("trl"), importlib.import_module("datasets").Dataset.from_list(rows)
    with tempfile.TemporaryDirectory() as folder:
        arguments = trl.SFTConfig(
            **job.arguments,
            output_dir=folder,
            per_device_train_batch_size=set_up.micro_batch_size,
            gradient_accumulation_steps=size // set_up.micro_batch_size,
            padding_free=set_up.padding_free,
            max_length=None,  # but no `skip_prepare_dataset`, with which Unsloth goes back to padding
        )
        trainer = trl.SFTTrainer(
            model=model, args=arguments, train_dataset=dataset, processing_class=tokenizer
        )
        trainer.add_callback(timer)
        trainer.train()
    seconds = [end - start for start, end in pairwise(moments)]
    result = {
        "set_up": str(set_up._replace(padding_free=bool(trainer.args.padding_free))),
        "steps": len(seconds),
        "tokens": sum(tokens),
        "train_seconds": sum(seconds),
        "tokens_per_second": steady_rate(tokens, seconds),
        "peak_memory_bytes": torch.cuda.max_memory_allocated() if cuda else _peak_resident_bytes(),
    }
    return Trained(model, result)


def steady_rate(tokens: Sequence[int], seconds: Sequence[float]) -> float:
    """Tokens a second, from each step's figures. The first steps and those that compile are left out."""
    steps = list(zip(tokens, seconds, strict=True))[min(UNSTEADY_STEPS, len(tokens) - 1) :]
    longest = _COMPILING * statistics.median(taken for _, taken in steps)
    steady = [(count, taken) for count, taken in steps if taken <= longest]
    return sum(count for count, _ in steady) / sum(taken for _, taken in steady)


def _peak_resident_bytes() -> int:
    if sys.platform == "win32":
        return importlib.import_module("psutil").Process().memory_info().peak_wset
    if sys.platform == "linux":  # where ru_maxrss includes the peak of the process that started this one
        status = Path("/proc/self/status").read_text(encoding="utf-8", errors="replace")
        return int(status.split("VmHWM:")[1].split()[0]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _validate(model: Any, rows: list[Row]) -> float:
    import torch

    def padded(batch: list[Row], key: str, filler: int) -> Any:
        tensors = [torch.tensor(row[key]) for row in batch]
        return torch.nn.utils.rnn.pad_sequence(tensors, True, filler).to(model.device)

    rows, total, targets = sorted(rows, key=lambda row: len(row["input_ids"])), 0.0, 0
    model.eval()
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        for first in range(0, len(rows), _VALIDATION_BATCH):
            batch = rows[first : first + _VALIDATION_BATCH]
            # The padding comes last, where causal attention needs no mask for it.
            ids, labels = padded(batch, "input_ids", 0), padded(batch, "labels", _IGNORE)
            count = int((labels[:, 1:] != _IGNORE).sum())
            total += count * float(model(input_ids=ids, labels=labels, use_cache=False).loss)
            targets += count
    return total / targets


def main(name: str, job_file: str, result_file: str, *layouts: str) -> None:
    """Any `layouts`, each `padded` or `padding-free`, are tried in place of the usual set-ups."""
    job = Job(**json.loads(Path(job_file).read_bytes()))
    padding_free = {"padded": False, "padding-free": True}
    result = run_peer(name, job, [SetUp(padding_free[layout], job.global_batch_size) for layout in layouts])
    Path(result_file).write_text(json.dumps(result), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
