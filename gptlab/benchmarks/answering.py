"""The first part of `suite=generate`: a chat model answers about 100 prompts of mixed lengths."""

import ast
import logging
import sysconfig
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch

from gptlab.benchmarks.chat import QWEN3, write_random_qwen3
from gptlab.benchmarks.contest import Bench, Rows, medians
from gptlab.benchmarks.finetune import RANDOM_BASE, write_random_base
from gptlab.data.examples.general import HELD, MEASURED
from gptlab.datasets.examples import ChatPrompter
from gptlab.engine.generation import Sampling, TextModel
from gptlab.exporting import llama_cpp, programs
from gptlab.exporting.families.family import NotCovered
from gptlab.exporting.gguf_file import write_gguf
from gptlab.exporting.shipped import Shipped
from gptlab.files import remove_folder
from gptlab.hf.chat import choose_chat
from gptlab.hf.frozen import load_base
from gptlab.hf.model import HFModel
from gptlab.hf.streaming import Streamed
from gptlab.inference.api import prompt_ids
from gptlab.inference.prompts import read_prompts
from gptlab.model_sources.bases import find_base

log = logging.getLogger(__name__)

TARGET = 2.0  # times the throughput of transformers at its best batch size
PROMPTS, MAX_TOKENS = 96, 64
STOCK_BATCH_SIZES = {"cpu": (8, 16, 32, 64), "gpu": (32, 96)}
_LLAMA_CPP_SLOTS = 32
_LONGEST_PASSAGE = 1500  # characters
_TASKS = ("Summarise this in one sentence.", "Give this text a title.", "Explain this to a beginner.")

Ids = Sequence[list[int]]


def usual_prompts() -> list[str]:
    """Everyday questions, and tasks on the docstrings of Python's library, from a line to a page long."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    docstrings = filter(None, (ast.get_docstring(ast.parse(path.read_bytes())) for path in paths))
    tasks = (f"{task}\n\n{text[:_LONGEST_PASSAGE]}" for task, text in zip(cycle(_TASKS), docstrings))
    questions = [*MEASURED, *HELD]
    return [*questions, *islice(tasks, max(0, PROMPTS - len(questions)))]


def run_answering(bench: Bench) -> tuple[dict[str, Rows], dict[str, bool], list[str]]:
    """Tables, checks and notes. Every rate is of new tokens, and its time includes reading the prompts."""
    texts = (read_prompts(bench.config.prompts) if bench.config.prompts else usual_prompts())[:PROMPTS]
    model, network = _load(bench)
    prompts = [prompt_ids(model, text, raw=False) for text in texts]
    greedy = Sampling(max_tokens=MAX_TOKENS, temperature=0)
    sampled = replace(greedy, temperature=0.8, top_p=0.95, seed=0)
    measure = partial(_measure, repeats=bench.config.repeats)
    stock = partial(_by_transformers, network, model.prompter.stop_ids)
    for warm_up in (partial(stock, batch_size=2), partial(_by_gptlab, model)):
        warm_up(prompts[:2], replace(greedy, max_tokens=2))

    sizes = STOCK_BATCH_SIZES["cpu" if bench.hardware.kind == "cpu" else "gpu"]
    trials = {
        size: _measure(f"transformers in batches of {size}", partial(stock, prompts, greedy, size), repeats=1)
        for size in sizes
    }
    best = max(trials, key=lambda size: trials[size]["tokens_per_second"])
    peer, tables, checks = f"transformers, batches of {best}", dict[str, Rows](), {}
    for title, sampling in (("Greedy", greedy), ("Sampled", sampled)):
        contestants = {peer: partial(stock, batch_size=best), "gptlab": partial(_by_gptlab, model)}
        if bench.hardware.kind == "cuda":
            contestants["gptlab, no CUDA graphs"] = partial(_by_gptlab, replace(model, cuda_graphs=False))
        tables[title] = {
            name: measure(f"{name} ({title.lower()})", partial(answer, prompts, sampling))
            for name, answer in contestants.items()
        }
        ratio = tables[title]["gptlab"]["tokens_per_second"] / tables[title][peer]["tokens_per_second"]
        checks[
            f"{title} answers come at {ratio:.2f}× the throughput of transformers (target: {TARGET:g}×)"
        ] = ratio >= TARGET
    tables["One prompt"] = {
        "transformers": measure("transformers (one prompt)", partial(stock, prompts[:1], greedy, 1)),
        "gptlab": measure("gptlab (one prompt)", partial(_by_gptlab, model, prompts[:1], greedy)),
    }
    lengths = sorted(map(len, prompts))
    notes = [
        f"{len(prompts)} prompts of {lengths[0]:,} to {lengths[-1]:,} tokens, {sum(lengths):,} in all, "
        f"with answers of up to {MAX_TOKENS}. transformers has them sorted by length."
    ]
    try:
        for title, row in _llama_cpp_rows(bench, model, network, prompts, greedy, sampled).items():
            tables[title][f"llama.cpp, f16, {_LLAMA_CPP_SLOTS} slots"] = row
    except (NotCovered, programs.ProgramFailed, OSError) as cause:
        notes.append(f"llama.cpp is left out: {cause}.")
    tables["transformers' batch sizes"] = {str(size): row for size, row in trials.items()}
    return tables, checks, notes


def _load(bench: Bench) -> tuple[TextModel, Any]:
    """As `generate base=` loads it, and transformers' network in it."""
    name, folder = bench.config.base, bench.folder / "base"
    if name in QWEN3:
        write_random_qwen3(folder, name)
    elif name == RANDOM_BASE:
        write_random_base(folder)
    base, hardware = find_base(str(folder) if folder.exists() else name, "auto"), bench.hardware
    model = load_base(
        base, hardware.kind, "bf16" if hardware.kind != "cpu" and hardware.native_bf16 else "fp32"
    )
    assert isinstance(model, HFModel)
    prompter = ChatPrompter(choose_chat(base, "auto"), False)
    remove_folder(folder)
    return TextModel(model, prompter), model.network


def _measure(name: str, answer: Callable[[], int], repeats: int) -> dict[str, Any]:
    runs = []
    for repeat in range(repeats):
        log.info("Running %s (%d of %d)", name, repeat + 1, repeats)
        started, tokens = time.perf_counter(), answer()
        runs.append({"tokens": tokens, "tokens_per_second": tokens / (time.perf_counter() - started)})
    return medians(runs)


def _by_gptlab(model: TextModel, prompts: Ids, sampling: Sampling) -> int:
    return sum(len(completion.token_ids) for completion in model.stream(prompts, sampling))


def _by_transformers(
    network: Any, stop_ids: Sequence[int], prompts: Ids, sampling: Sampling, batch_size: int
) -> int:
    settings: dict[str, Any] = {"max_new_tokens": sampling.max_tokens, "do_sample": sampling.temperature > 0}
    settings |= {"eos_token_id": list(stop_ids), "pad_token_id": stop_ids[0], "repetition_penalty": 1.0}
    if sampling.temperature:
        settings |= {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": 0}
    torch.manual_seed(0)
    ordered, tokens = sorted(prompts, key=len), 0
    for first in range(0, len(ordered), batch_size):
        batch = [torch.tensor(ids) for ids in ordered[first : first + batch_size]]
        ids = torch.nn.utils.rnn.pad_sequence(batch, True, -1, "left").to(network.device)
        written = network.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long(), **settings)
        tokens += sum(token not in stop_ids for token in written[:, ids.size(1) :].flatten().tolist())
    return tokens


def _llama_cpp_rows(
    bench: Bench, model: TextModel, network: Any, prompts: Ids, greedy: Sampling, sampled: Sampling
) -> Rows:
    """The rate of llama-server for each table, with all its slots kept busy."""
    if not programs.find("llama-server"):
        raise programs.ProgramFailed("llama-server is not on PATH")
    assert isinstance(model.prompter, ChatPrompter)
    path, rows = bench.folder / "base.gguf", {}
    context = _LLAMA_CPP_SLOTS * (max(map(len, prompts)) + MAX_TOKENS + 1)
    options = ("-c", str(context), "-t", str(bench.hardware.cores), "--cache-ram", "0")
    jobs = {"Greedy": (prompts, greedy), "Sampled": (prompts, sampled), "One prompt": (prompts[:1], greedy)}
    try:
        write_gguf(path, "base", Streamed(network.cpu()), Shipped(model.prompter.chat, False, 0), "f16")
        for title, job in jobs.items():  # a new server each time, which remembers no prompt
            runs = []
            for _ in range(bench.config.repeats):
                with llama_cpp.serving(path, *options, slots=_LLAMA_CPP_SLOTS) as server:
                    runs += _measure(f"llama.cpp ({title.lower()})", partial(_by_server, server, *job), 1)[
                        "runs"
                    ]
            rows[title] = medians(runs)
    finally:
        path.unlink(missing_ok=True)
    return rows


def _by_server(server: llama_cpp.Server, prompts: Ids, sampling: Sampling) -> int:
    settings = {
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": 0,
        "min_p": 0,
        "seed": 0,
    }

    def answer(ids: list[int]) -> int:
        try:
            reply = server.ask("/completion", prompt=ids, n_predict=sampling.max_tokens, **settings)
        except programs.ProgramFailed as failure:
            if "Failed to parse" not in str(failure):
                raise
            return sampling.max_tokens  # it has done the work, but cannot send a text with half a character
        return reply["tokens_predicted"] - (1 if reply["stop_type"] == "eos" else 0)

    with ThreadPoolExecutor(_LLAMA_CPP_SLOTS) as pool:
        return sum(pool.map(answer, prompts))
