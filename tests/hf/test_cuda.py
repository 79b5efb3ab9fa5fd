"""Fine-tunes of real sizes on a real GPU. The weights are random, so no network is needed."""

import importlib
import json
import subprocess
import sys

import pytest
import torch
import transformers

from gptlab.benchmarks.finetune import TINYLLAMA
from gptlab.benchmarks.texts import stand_in_text
from gptlab.data.text.tokenizer import ByteTokenizer
from gptlab.hf.native import stock_tokenizer
from tests.hf.support import LLAMA_8B, write_jsonl
from tests.support import read_json

pytestmark = pytest.mark.cuda

# In a process of its own, whose allocator refuses more than the tier's card would have.
CAPPED = """
import sys, torch
from gptlab import finetune
from gptlab.hardware.facts import CUDA_CONTEXT_BYTES
cap = int(sys.argv[1]) * 2**30 - CUDA_CONTEXT_BYTES
torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
sys.exit(finetune.main(sys.argv[2:]))
"""


@pytest.fixture(scope="module")
def sized(tmp_path_factory):
    folder, tokenizer, text = tmp_path_factory.mktemp("sized"), ByteTokenizer(), stand_in_text(100_000)
    rows = (
        {"question": text[at : at + 1000], "answer": text[at + 1000 : at + 2100]}
        for at in range(0, 60_000, 3000)
    )
    write_jsonl(folder / "long.jsonl", rows)

    def base(name):
        if not (folder / name).exists():
            config = transformers.LlamaConfig(
                **{"1b": TINYLLAMA, "8b": LLAMA_8B}[name], eos_token_id=tokenizer.eos_id
            )
            with torch.device("cuda"):
                model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            model.save_pretrained(folder / name, max_shard_size="2GB")
            stock_tokenizer(tokenizer).save_pretrained(folder / name)
            del model
            torch.cuda.empty_cache()
        return [f"base={folder / name}", f"data.path={folder / 'long.jsonl'}"]

    return base


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_tritons_kernels_give_what_pytorchs_do(dtype):
    pytest.importorskip("triton")
    importlib.import_module("tests.hf.triton_twins").compare_all("cuda", dtype)


@pytest.mark.parametrize("words", [["gpu.precision=fp16"], ["gpu.precision=fp32", "data.share_prefix=false"]])
def test_a_card_without_flash_attention_replays_graphs_too(run_finetune, monkeypatch, words):
    words = ["gpu=auto", "train.max_steps=12", "optim.lr=0.002", *words]
    expected = run_finetune(*words, "gpu.cuda_graphs=false")["val_loss"]
    monkeypatch.setattr("gptlab.engine.attention.has_flash_attention", lambda *_: False)
    summary = run_finetune(*words, "gpu.cuda_graphs=true")
    assert summary["fast_paths"]["cuda_graphs"]["used"], summary["fast_paths"]
    assert summary["val_loss"] == pytest.approx(expected, rel=0.01)


def test_compiled_layers_are_checked_and_recorded(run_finetune, bases):
    words = [
        "gpu=auto",
        "gpu.precision=auto",
        f"base={bases['qwen3']}",
        "train.max_steps=12",
        "optim.lr=0.002",
    ]
    plain = run_finetune(*words, "gpu.cuda_graphs=false")
    summary = run_finetune(*words, "gpu.compile=reduce-overhead")
    assert all(summary["fast_paths"][name]["used"] for name in ("compiled_layers", "cuda_graphs")), summary
    assert summary["val_loss"] == pytest.approx(plain["val_loss"], rel=0.01)


@pytest.mark.parametrize(
    ("gib", "size", "method"),
    [(8, "8b", "qlora"), (8, "1b", "lora"), (16, "8b", "qlora"), (24, "8b", "lora")],
)
def test_a_tiers_fine_tune_runs_in_that_much_memory(sized, tmp_path, gib, size, method):
    needed_gib = max(gib, 18) if size == "8b" else gib
    if torch.cuda.mem_get_info()[1] < needed_gib * 0.95 * 2**30:
        pytest.skip("this card is too small to stand in for the tier, or to make the base")
    words = [
        *sized(size),
        f"gpu={gib}gb",
        f"finetune.method={method}",
        "train.seq_len=2048",
        f"out={tmp_path}",
    ]
    short = ["train.max_steps=2", "train.batch_size=2", "train.sample_tokens=2", "report=false", "json=true"]
    done = subprocess.run(
        [sys.executable, "-c", CAPPED, str(gib), *words, *short], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    summary, planned = json.loads(done.stdout), read_json(tmp_path / "plan.json")["memory_bytes"]
    print(f"{size} {method} on {gib} GB: {summary['peak_memory_bytes']:,} bytes, of {planned:,} planned")
    assert summary["memory_retries"] == 0 and summary["peak_memory_bytes"] < 1.1 * planned
