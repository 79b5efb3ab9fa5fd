import gc
import json
import logging
import sys
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from gptlab import train
from gptlab.config.compose import TRAIN, compose
from gptlab.model.cpu import times_transposed
from gptlab.reporting import plots
from gptlab.training.run import fit
from tests.forking import forking
from tests.quick_hydra import quicken_hydra
from tests.support import TINY, launched, sample_text

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")

# `make gpu-check` may run on a machine's own Python, which has fewer packages than `make test` installs.
_NEEDS = {"data": "warcio", "runs/test_upload.py": "moto", "hf": "peft", "exporting": "gguf"}


def pytest_ignore_collect(collection_path, config):
    needed = (name for path, name in _NEEDS.items() if collection_path == Path(__file__).parent / path)
    return (config.option.markexpr == "cuda" and not all(map(find_spec, needed))) or None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = Counter()
    for item in items:
        if (mark := item.get_closest_marker("quick_cases")) and not item.get_closest_marker("cuda"):
            seen[item.function] += 1
            if seen[item.function] > mark.args[0]:
                item.add_marker(pytest.mark.slow)
        # Otherwise each of xdist's workers would set up the module's fixture, which may train a run.
        if _uses_a_module_fixture(item) and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


def _uses_a_module_fixture(item):
    definitions = item._fixtureinfo.name2fixturedefs.values()
    return any(overrides[-1].scope == "module" for overrides in definitions)


def pytest_collection_finish():
    """The imports have made millions of objects that never die, and each collection would walk them all."""
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)


@pytest.fixture(autouse=True)
def _freeze_later_imports():
    """As `pytest_collection_finish` does, for the libraries that a test is the first to import."""
    modules = len(sys.modules)
    yield
    if len(sys.modules) > modules + 50:
        gc.collect()
        gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def _quicker_hydra():
    """Only in this process. A command that a test starts runs Hydra unchanged."""
    with pytest.MonkeyPatch.context() as patch:
        quicken_hydra(patch)
        yield


@pytest.fixture(autouse=True, scope="session")
def _more_cpu_kernels():
    """oneDNN takes 1 ms to build a kernel. gptlab keeps only a step's, but tests repeat many shapes.

    The limit is read at the first product, so the processes that tests start have gptlab's as usual.
    """
    if torch.backends.mkldnn.is_available():
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "1024")  # about 0.6 GB
            patch.setenv("LRU_CACHE_CAPACITY", "96")
            times_transposed(torch.ones(2, 2), torch.ones(2, 2), onednn=True)


@pytest.fixture
def exact_4_bits(monkeypatch):
    """On some CPUs, stock bitsandbytes repacks its weights and computes in bf16."""
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)


@pytest.fixture
def forked_children(monkeypatch):
    with forking():
        yield
        monkeypatch.undo()  # or it would later put back what `forking` had patched in


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPTLAB_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("GPTLAB_CONFIG", str(tmp_path_factory.mktemp("config")))
        yield


@pytest.fixture(autouse=True)
def _plain_logging():
    """A command takes the package's logger over, which would hide later tests' records from caplog."""
    logger = logging.getLogger("gptlab")
    logger.handlers, logger.propagate = [], True


@pytest.fixture(autouse=True)
def _blank_plots(request, monkeypatch):
    """Plots take longer to draw than a tiny run takes. The tests of reports and benchmarks draw them."""
    if request.path.parent.name not in ("reporting", "benchmarks"):
        monkeypatch.setattr(plots, "_png", lambda _: b"")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(sample_text(), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def trained_run(tmp_path_factory, text_file):
    """A finished run, for tests that only read it."""
    out = tmp_path_factory.mktemp("trained") / "run"
    words = ["train.max_steps=60", "train.val_every=20", "train.log_every=10", "train.sample_tokens=30"]
    assert train.main([*TINY, f"data.path={text_file}", f"out={out}", *words]) == 0
    return out


@pytest.fixture
def run_train(tmp_path, text_file):
    """Train a tiny model in this process, and return its summary."""
    folders = (tmp_path / f"run-{number}" for number in range(100))

    def run(*words, status=0):
        out = next(folders)
        assert train.main([*TINY, f"data.path={text_file}", f"out={out}", *words]) == status
        return json.loads((out / "summary.json").read_text(encoding="utf-8"))

    return run


@pytest.fixture
def fit_with(tmp_path, text_file):
    """Train a tiny model into `tmp_path / "run"` with one more callback, and return its summary."""

    def fit_with(callback, *words):
        request = compose(TRAIN, [*TINY, f"data.path={text_file}", f"out={tmp_path / 'run'}", *words])
        return fit(launched(request), [lambda _: callback])

    return fit_with
