"""Run many commands in one set of processes, since starting them takes longer than a tiny run."""

import os
import signal
import time
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from unittest import mock

import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from gptlab import job
from gptlab.config.compose import FINETUNE, TRAIN, compose
from gptlab.config.schema import GpuConfig
from gptlab.parallel import group
from gptlab.parallel.ddp import DDP
from gptlab.parallel.launcher import run_ranks
from gptlab.training.module import LanguageModule
from tests.forking import forking
from tests.quick_hydra import quicken_hydra
from tests.support import ROOT, without_kernels


@dataclass(frozen=True)
class Command:
    words: tuple
    signal_step: int | None = None  # at which the last rank alone gets SIGTERM
    tuning: bool = False
    counted: bool = False  # whether DDP's exchanges of gradients are counted
    inductor: bool = True  # False runs the graphs that torch.compile has traced, and builds no kernels


def run_together(commands, size=2):
    """Each command's summary, by its name."""
    with mock.patch.dict(os.environ, PYTHONPATH=str(ROOT), OMP_NUM_THREADS="1"), forking():
        return run_ranks(partial(_on_rank, commands), size, to_stderr=False)


def _on_rank(commands, member):
    quicken_hydra(pytest.MonkeyPatch())
    with group.joined(member, GpuConfig(device="cpu")) as ranks:
        group.joined, job.external_member = lambda *_: nullcontext(ranks), lambda _: member
        return {
            name: _run(command, last=member.rank == member.size - 1) for name, command in commands.items()
        }


def _run(command, *, last):
    advance = LanguageModule.advance

    def signalling(module, batch):
        advance(module, batch)
        if last and module.counters.step == command.signal_step:
            signal.raise_signal(signal.SIGTERM)

    request = compose(verb := FINETUNE if command.tuning else TRAIN, command.words)
    with (
        mock.patch.object(LanguageModule, "advance", signalling),
        mock.patch.object(torch, "compile", torch.compile if command.inductor else without_kernels),
        _counting_exchanges(command) as exchanges,
    ):
        return job.run_job(request, verb, time.monotonic()) | {"exchanges": len(exchanges)}


@contextmanager
def _counting_exchanges(command):
    exchanges, setup = [], DDP._register_ddp_hooks

    def exchange(_, bucket):
        exchanges.append(bucket.index())
        return allreduce_hook(None, bucket)

    def hooked(strategy):
        strategy.model.register_comm_hook(None, exchange)

    with mock.patch.object(DDP, "_register_ddp_hooks", hooked if command.counted else setup):
        yield exchanges
