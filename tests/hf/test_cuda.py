"""Fine-tunes of real sizes on a real GPU. The weights are random, so no network is needed."""

import importlib
import json
import shutil
import subprocess
import sys

import pytest
import torch
import transformers

from gptlab.benchmarks.finetune import TINYLLAMA
from gptlab.benchmarks.texts import stand_in_text
from gptlab.data.text.tokenizer import ByteTokenizer
from gptlab.hardware.facts import available_host_bytes
from gptlab.hf.native import stock_tokenizer
from tests.hf.support import LLAMA_8B, QWEN_30B_A3B, write_jsonl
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
SIZES = {
    "1b": TINYLLAMA | {"model_type": "llama"},
    "8b": LLAMA_8B | {"model_type": "llama", "max_position_embeddings": 2**17},
    "30b": QWEN_30B_A3B | {"model_type": "qwen3_moe"},
}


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
            config = transformers.AutoConfig.for_model(**SIZES[name], eos_token_id=tokenizer.eos_id)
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
    need_gib(max(gib, 18) if size == "8b" else gib)
    words = [*sized(size), f"finetune.method={method}", "train.seq_len=2048", "train.batch_size=2"]
    run_capped(gib, tmp_path, *words, "train.max_steps=2", "train.sample_tokens=2")


def test_the_24_gb_tiers_long_example_runs_in_tiles(sized, tmp_path):
    need_gib(24)
    if available_host_bytes() < 36 * 2**30:
        pytest.skip("the host cannot hold the offloaded activations")
    text = stand_in_text(100_000)  # each character is four bytes, and so four tokens
    rows = [{"question": f"Part {at}?", "answer": text[at : at + 25_000]} for at in (0, 50_000)]
    words = [sized("8b")[0], f"data.path={write_jsonl(tmp_path / 'rows.jsonl', rows)}", "data.val_fraction=0"]
    words += ["finetune.method=qlora", "train.batch_size=1", "train.max_steps=1", "train.sample_tokens=0"]
    run_capped(24, tmp_path / "run", *words)
    made = read_json(tmp_path / "run/plan.json")
    assert made["seq_len"] >= 100_000 and made["mlp_tile"]


def test_the_24_gb_tiers_mixture_of_30b_runs_with_4_bit_experts(sized, tmp_path):
    need_gib(64)  # to make the base
    if shutil.disk_usage(tmp_path).free < 64 * 2**30:
        pytest.skip("the disk cannot hold the base")
    words = [*sized("30b"), "finetune.method=qlora", "train.seq_len=2048", "train.batch_size=2"]
    summary = run_capped(24, tmp_path, *words, "train.max_steps=2", "train.sample_tokens=2")
    assert summary["fast_paths"]["grouped_experts"]["used"], summary["fast_paths"]


def need_gib(gib):
    if torch.cuda.mem_get_info()[1] < gib * 0.95 * 2**30:
        pytest.skip("this card is too small to stand in for the tier, or to make the base")


def run_capped(gib, out, *words):
    command = [sys.executable, "-c", CAPPED, str(gib), *words, f"gpu={gib}gb", f"out={out}"]
    done = subprocess.run([*command, "report=false", "json=true"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    summary, planned = json.loads(done.stdout), read_json(out / "plan.json")["memory_bytes"]
    print(f"On {gib} GB: {summary['peak_memory_bytes']:,} bytes, of {planned:,} planned")
    assert summary["memory_retries"] == 0 and summary["peak_memory_bytes"] < 1.1 * planned
    return summary
