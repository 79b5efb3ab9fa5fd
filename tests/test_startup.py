import gc
import sys

import pytest

from gptlab.startup import uncollected


@pytest.mark.parametrize(("program", "paused"), [("bin/gptlab", True), ("mine.py", False)])
def test_only_a_gptlab_command_pauses_the_garbage_collector_while_it_imports(program, paused, monkeypatch):
    calls = []
    for name in ("disable", "freeze", "enable"):
        monkeypatch.setattr(gc, name, lambda name=name: calls.append(name))
    monkeypatch.setattr(sys.modules["__main__"], "__spec__", None)
    monkeypatch.setattr(sys, "argv", [program])
    with pytest.raises(ImportError), uncollected():
        raise ImportError
    assert calls == (["disable", "freeze", "enable"] if paused else [])
