import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from gptlab.runs.checkpoints import read_checkpoint
from gptlab.runs.index import CheckpointIndex, Entry
from gptlab.runs.saver import Saver
from gptlab.runs.shards import read_shards, split_off_shards, write_shards
from tests.support import ROOT

STORED = sorted((ROOT / "tests/fixtures/format-1/run/checkpoints").glob("*.ckpt"))[-1]


def test_memory_that_cannot_be_pinned_is_announced_once_and_the_save_is_whole(tmp_path, monkeypatch, caplog):
    zeros, asked = torch.zeros, []

    def limited(*shape, pin_memory=False, **options):
        asked.append(pin_memory)
        if pin_memory and len(asked) > 1:
            raise RuntimeError("CUDA error: out of memory\nFor debugging consider passing ...")
        return zeros(*shape, **options)

    checkpoint, index = read_checkpoint(STORED, None), CheckpointIndex(tmp_path)
    saver = Saver(index, keep=1, before=lambda: None, after=lambda: None)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "zeros", limited)
        patch.setattr(torch.Tensor, "is_cuda", True, raising=False)
        saver.reserve(checkpoint["state_dict"].values())
    assert asked == [True, True] + [False] * (len(checkpoint["state_dict"]) - 1)
    assert caplog.text.count("Cannot pin memory (CUDA error: out of memory). Saves use ordinary memory") == 1
    saver.save_in_background(checkpoint, Entry(1, index.path_for(1).name))
    saver.wait()
    saved = read_checkpoint(index.path_for(1), index.latest.sha256)
    torch.testing.assert_close(saved["state_dict"], checkpoint["state_dict"], rtol=0, atol=0)


def test_shards_are_written_without_the_loader_that_opens_a_cuda_stream(tmp_path, monkeypatch):
    writers, save = [], dcp.save
    monkeypatch.setattr(dcp, "save", lambda *a, **k: writers.append(k["storage_writer"]) or save(*a, **k))
    pieces = {f"qkv.parts.{part}.weight": torch.full((2, 3), float(part)) for part in range(2)}
    optimizer = {"order": ["qkv.weight"], "state": {name: {"m": -piece} for name, piece in pieces.items()}}
    checkpoint = read_checkpoint(STORED, None) | {"state_dict": pieces, "optimizer_states": [optimizer]}
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        sha256 = write_shards(*split_off_shards(checkpoint), tmp_path / "a.shards", None)
    finally:
        dist.destroy_process_group()
    assert [writer.per_thread_copy_ahead for writer in writers] == [0]
    back, whole = read_shards(tmp_path / "a.shards", sha256), torch.cat(list(pieces.values()))
    assert back["state_dict"]["qkv.weight"].equal(whole)
    assert back["optimizer_states"][0]["state"][0]["m"].equal(-whole)
