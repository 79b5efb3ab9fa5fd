import json
import shutil
import subprocess
from pathlib import Path

import gguf
import pytest
import transformers
from tokenizers import SentencePieceBPETokenizer

from gptlab.inference.api import load_run
from gptlab.model.generation import Sampling
from gptlab.runs.folder import RunFolder

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-tokenize"), reason="needs llama.cpp on PATH")


def llama(*command):
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=120)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout.decode("utf-8", errors="replace")


def agree(run, path, text, prompt, tokens):
    ours = load_run(RunFolder(Path(run)))
    ids = llama("llama-tokenize", "-m", path, "-p", text, "--no-escape", "--ids", "--log-disable")
    assert json.loads(ids) == ours.prompter.prompt_ids(text, raw=True)
    (expected,) = ours.continue_all(
        [ours.prompter.prompt_ids(prompt, raw=True)], Sampling(max_tokens=tokens, temperature=0)
    )
    assert len(expected.token_ids) == tokens
    # It is always greedy. llama-completion prints from a thread, and on a busy machine exits before that has.
    assert llama("llama-simple", "-m", path, "-n", str(tokens), prompt).endswith(
        prompt + expected.text + "\n"
    )


@pytest.mark.parametrize(("quantize", "kind"), [("null", "F16"), ("q8_0", "Q8_0"), ("int8", "Q8_0")])
def test_the_matrices_have_the_type_that_was_asked_for(trained_run, run_export, quantize, kind):
    result = run_export(trained_run, "format=gguf", f"quantize={quantize}")
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(result["to"]).tensors}
    assert result["to"].endswith("export.gguf") and types["blk.0.attn_q.weight"] == kind
    assert types["blk.0.attn_q_norm.weight"] == "F32" and types["output.weight"] == kind


def test_another_architecture_is_refused(run_train, run_export, tmp_path):
    assert "Use format=hf" in run_export(run_train("model.arch=gpt2")["run"], "format=gguf", status=2)
    assert not list(tmp_path.glob("*export*"))


@needs_llama_cpp
@pytest.mark.parametrize(
    ("words", "quantize"),
    [
        (["data.tokenizer=bpe", "data.vocab_size=280"], "f16"),
        (["data.tokenizer=bpe", "data.vocab_size=280", "model.qk_norm=false", "model.n_kv_head=1"], "q8_0"),
        (["data.tokenizer=char"], "f16"),
        (["data.tokenizer=byte"], "f16"),
    ],
)
def test_llama_cpp_tokenizes_as_gptlab_does_and_gives_the_same_greedy_text(
    run_train, run_export, words, quantize
):
    run = run_train(*words, "model.d_model=64", "train.max_steps=80")["run"]
    path = run_export(run, "format=gguf", f"quantize={quantize}")["to"]
    # It ends in the middle of a phrase, so that what follows is no toss-up that rounding could turn.
    agree(run, path, "Zoë sees  the café.\n\nThe old sailor! A", "The cat sees. My ne", 4)


def qwen_tokenizer(text):
    return transformers.Qwen2Tokenizer().train_new_from_iterator([text], 330, show_progress=False)


def sentencepiece_tokenizer(text, **options):
    trained = SentencePieceBPETokenizer()
    trained.train_from_iterator(text.splitlines(), 110, show_progress=False)
    model = json.loads(trained.to_str())["model"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *[*model["vocab"]][1:]]
    vocab = {token: number for number, token in enumerate(tokens)}
    return transformers.LlamaTokenizer(vocab=vocab, merges=[*map(tuple, model["merges"])], **options)


def unprefixed_tokenizer(text):
    return sentencepiece_tokenizer(text, add_prefix_space=False)


@needs_llama_cpp
@pytest.mark.parametrize("make", [qwen_tokenizer, sentencepiece_tokenizer, unprefixed_tokenizer])
def test_llama_cpp_splits_text_as_other_families_tokenizers_do(
    make, run_train, run_export, text_file, tmp_path
):
    make(text_file.read_text(encoding="utf-8")).save_pretrained(tmp_path / "tokenizer")
    run = run_train(f"data.tokenizer={tmp_path / 'tokenizer'}")["run"]
    path, ours = run_export(run, "format=gguf")["to"], load_run(RunFolder(Path(run)))
    for text in ("It's 2024:  the old café,\n\n\tx=10! 한 🙂", "The sailor sees "):
        ids = llama("llama-tokenize", "-m", path, "-p", text, "--no-escape", "--ids", "--log-disable")
        assert json.loads(ids) == ours.prompter.prompt_ids(text, raw=True), text


@needs_llama_cpp
@pytest.mark.slow
def test_llama_cpp_agrees_with_a_merged_fine_tune_of_a_real_model(run_finetune, run_export):
    run = run_finetune("base=HuggingFaceTB/SmolLM2-135M", "train.max_steps=1")["run"]
    agree(run, run_export(run, "format=gguf")["to"], "It's 2024:  naïve café,\n\n\tx=10!", "1, 2, 3, 4,", 12)
