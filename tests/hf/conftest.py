import json

import pytest
from torch.nn.attention import varlen

from gptlab import finetune
from gptlab.benchmarks.stand_in import provide_flash_attention
from gptlab.engine import attention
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


@pytest.fixture
def short_verdict(monkeypatch):
    """To measure forgetting, each fine-tune ends by having its base write. Few tests read that figure."""
    monkeypatch.setattr("gptlab.inference.verdict.GENERAL_TOKENS", 2)


@pytest.fixture
def ask(capsys):
    def ask(verb, *words):
        capsys.readouterr()
        assert verb.main([*words, "json=true"]) == 0
        return json.loads(capsys.readouterr().out)

    return ask


@pytest.fixture
def as_a_gpu(monkeypatch):
    """Take a GPU's attention paths on a CPU, with a stand-in for flash attention. It lists the calls."""
    calls, stock = [], varlen.varlen_attn
    provide_flash_attention()

    def varlen_attn(q, k, *others, **named):
        calls.append({"queries": len(q), "keys": len(k), "key_heads": k.size(1)})
        return stock(q, k, *others, **named)

    def become(*, flash):
        monkeypatch.setattr(attention, "has_flash_attention", lambda *_: flash)
        monkeypatch.setattr(varlen, "varlen_attn", varlen_attn)
        return calls

    return become
