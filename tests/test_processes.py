import os
import signal
import subprocess
import sys
import time
from functools import partial

import pytest

from gptlab.config.compose import TRAIN, compose
from gptlab.job import run_job
from gptlab.processes import STOP_SIGNALS, catching_stop_signals, supervise
from gptlab.reporting import live
from tests.support import ROOT, TINY, signal_at

posix = pytest.mark.skipif(sys.platform == "win32", reason="has few signals")


@posix
@pytest.mark.parametrize("name", ["SIGUSR1", "SIGUSR2"])
def test_a_schedulers_warning_saves_and_then_reaches_the_programs_own_handler(
    text_file, tmp_path, monkeypatch, name
):
    number, saved = getattr(signal, name), []
    earlier = signal.signal(number, lambda *_: saved.extend(tmp_path.glob("run/checkpoints/*.ckpt")))
    try:
        monkeypatch.setattr(live, "LiveProgress", lambda _: signal_at(3, number))
        words = [*TINY, f"data.path={text_file}", f"out={tmp_path / 'run'}"]
        summary = run_job(compose(TRAIN, words), TRAIN, time.monotonic())
    finally:
        signal.signal(number, earlier)
    assert (summary["status"], summary["signal"], summary["saved_step"]) == ("interrupted", number, 3)
    assert [path.name for path in saved] == ["step-00000003.ckpt"]


@posix
def test_handlers_are_restored_and_nohup_is_respected():
    earlier = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    before = [signal.getsignal(number) for number in STOP_SIGNALS]
    try:
        with catching_stop_signals(lambda _: None) as received:
            for number in STOP_SIGNALS:
                signal.raise_signal(number)
        assert received == [number for number in STOP_SIGNALS if number != signal.SIGHUP]
        assert [signal.getsignal(number) for number in STOP_SIGNALS] == before
    finally:
        signal.signal(signal.SIGHUP, earlier)


def test_a_child_that_exits_without_a_result_is_named():
    error, signals = supervise({"The job": partial(os._exit, 3)}, to_stderr=False)
    assert "The job exited with status 3" in str(error) and not signals


def test_the_supervisor_and_the_hardware_facts_need_no_torch():
    code = "import sys, gptlab.runs.sweep, gptlab.hardware.cards; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).strip() == "False"
