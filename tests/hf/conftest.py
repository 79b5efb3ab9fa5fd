import json

import pytest

from gptlab import finetune
from tests.hf.support import QUICK, save_base, write_pairs


@pytest.fixture(scope="session")
def bases(tmp_path_factory):
    """Folders of tiny random models, by their family."""
    folder = tmp_path_factory.mktemp("bases")
    return {family: save_base(folder / family, family) for family in ("llama", "qwen3", "gpt2")}


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    return write_pairs(tmp_path_factory.mktemp("pairs") / "pairs.jsonl")


@pytest.fixture
def run_finetune(tmp_path, bases, pairs):
    folders = (tmp_path / f"tuned-{number}" for number in range(100))

    def run(*words, status=0):
        out = next(folders)
        command = [*QUICK, f"base={bases['llama']}", f"data.path={pairs}", f"out={out}", *words]
        assert finetune.main(command) == status
        return json.loads((out / "summary.json").read_text(encoding="utf-8")) if not status else None

    return run
