"""`suite=recipe`: each default against a sweep around it, at several sizes, on prose and on code."""

from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import Any, NamedTuple

from gptlab.benchmarks import probes, texts
from gptlab.benchmarks.contest import ONE_THREAD, Bench, ask, probe, verdict
from gptlab.config.compose import TRAIN, compose
from gptlab.data.text.prepare import prepare
from gptlab.planning.plan import plan
from gptlab.planning.settings import Plan
from gptlab.tasks.pretrain import Pretrain

TARGET = 0.02


class Case(NamedTuple):
    sizes: list[tuple[int, int]]  # layers and width
    context: int
    tokens: int  # that each run trains on


CPU_CASE = Case([(2, 96), (4, 192)], context=128, tokens=100_000)
GPU_CASE = Case([(4, 128), (6, 384), (8, 512)], context=256, tokens=3_000_000)
_MOST_PROCESSES = 8

Sweeps = dict[str, list[list[str]]]


def run_recipe(bench: Bench) -> dict[str, Any]:
    hardware, tables, checks = bench.hardware, {}, {}
    sizes, context, tokens = GPU_CASE if hardware.kind == "cuda" else CPU_CASE
    cases: dict[str, Sweeps] = {}
    for kind, text in (("prose", bench.text), ("code", texts.read_beginning())):
        path = texts.save_text(bench.folder, text, kind)
        data = [f"data.path={path}", "data.val_fraction=0.05"]
        facts = prepare(compose(TRAIN, data).config.data).facts
        for layers, width in sizes:
            words = [*data, *texts.size_words(layers=layers, width=width, context=context)]
            words += [f"train.epochs={tokens / facts.train_tokens:.3f}", "gpu.compile=false"]
            requests = (compose(TRAIN, keys) for keys in (words, [*words, "optim=adamw"]))
            muon, adamw = (plan(request, hardware, facts, Pretrain()) for request in requests)
            cases[f"{kind}, {layers} × {width}"] = sweeps(words, muon, adamw)
    runs = {tuple(words): None for case in cases.values() for sweep in case.values() for words in sweep}
    losses = _losses(list(runs), 1 if hardware.kind == "cuda" else min(hardware.cores, _MOST_PROCESSES))
    for rule in next(iter(cases.values())):
        tables[rule] = {name: _row(case[rule], losses) for name, case in cases.items()}
        worst = max(row["above_best"] for row in tables[rule].values())
        line = f"{rule}: the default is at most {worst:.1%} above the best (target: {TARGET:.0%})"
        checks[line] = worst <= TARGET
    return {"tokens": tokens, "tables": tables, **verdict(checks)}


def sweeps(words: list[str], muon: Plan, adamw: Plan) -> Sweeps:
    """Each sweep starts with the default."""

    def around(key: str, value: float, *more: str) -> list[list[str]]:
        return [[*words, *more], *([*words, *more, f"{key}={value * factor:g}"] for factor in (0.5, 2))]

    others = ("optim.schedule=cosine", "optim.decay_fraction=0.4", "optim.decay_fraction=1")
    return {
        "Muon's rate": around("optim.lr", muon.optimizer.lr),
        "The embeddings' rate": around("optim.embedding_lr", muon.optimizer.embedding_lr),
        "The batch size": around("train.batch_size", muon.global_batch_size),
        "The schedule": [words, *([*words, other] for other in others)],
        "AdamW's rate": around("optim.lr", adamw.optimizer.lr, "optim=adamw"),
    }


def _losses(runs: list[tuple[str, ...]], processes: int) -> dict[tuple[str, ...], float]:
    """Nothing is timed, so the runs share a few processes, side by side."""
    shares = [runs[number::processes] for number in range(processes)]
    with ThreadPoolExecutor(processes) as pool:
        answers = pool.map(lambda share: ask(probe(probes.losses, runs=share), ONE_THREAD)["losses"], shares)
        return dict(zip(chain(*shares), chain(*answers), strict=True))


def _row(sweep: list[list[str]], losses: dict[tuple[str, ...], float]) -> dict[str, Any]:
    default, *others = sweep
    tried = {"the default": losses[tuple(default)]} | {words[-1]: losses[tuple(words)] for words in others}
    best = min(tried, key=tried.__getitem__)
    above = tried["the default"] / tried[best] - 1
    return {"val_loss": tried["the default"], "above_best": above, "best": best, "losses": tried}
