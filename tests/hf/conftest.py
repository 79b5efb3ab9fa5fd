import json

import pytest
import torch
from torch.nn import functional as F

from gptlab import finetune
from gptlab.hf import attention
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
def ask(capsys):
    def ask(verb, *words):
        capsys.readouterr()
        assert verb.main([*words, "json=true"]) == 0
        return json.loads(capsys.readouterr().out)

    return ask


@pytest.fixture
def as_a_gpu(monkeypatch):
    """Take a GPU's attention paths on a CPU. Flash attention is stood in for by its documented arithmetic."""
    calls = []

    def varlen_attn(q, k, v, starts, key_starts, most_queries, most_keys, *, scale, window_size, enable_gqa):
        calls.append({"queries": len(q), "keys": len(k), "key_heads": k.size(1)})
        assert starts.dtype == key_starts.dtype == torch.int32 and window_size[1] == 0 and enable_gqa
        parts = []
        for own in zip(
            *(t.split(at.diff().tolist()) for t, at in ((q, starts), (k, key_starts), (v, key_starts))),
            strict=True,
        ):
            queries, keys = len(own[0]), len(own[1])
            assert queries <= most_queries and keys <= most_keys
            behind = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
            seen = (behind >= 0) & ((behind <= window_size[0]) | (window_size[0] < 0))
            heads = (t.transpose(0, 1)[None] for t in own)
            parts.append(F.scaled_dot_product_attention(*heads, seen, scale=scale, enable_gqa=True)[0])
        return torch.cat(parts, dim=1).transpose(0, 1)

    def become(*, flash):
        monkeypatch.setattr(attention, "has_flash_attention", lambda *_: flash)
        monkeypatch.setattr(attention.varlen, "varlen_attn", varlen_attn)
        return calls

    return become
