import json
import shlex
import shutil
import subprocess
from pathlib import Path

import gguf
import pytest
import torch
import transformers
from tokenizers import SentencePieceBPETokenizer

from gptlab.data.chat.template import PLAIN_TEMPLATE
from gptlab.engine.generation import Sampling
from gptlab.exporting import gguf_file, llama_cpp, programs
from gptlab.exporting.gguf_families import context_for
from gptlab.inference.api import load_run
from gptlab.runs.folder import RunFolder
from tests.hf.support import make_model, make_tokenizer, prepared, save_base
from tests.hf.test_families import save_family
from tests.support import sample_text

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


@pytest.mark.parametrize("form", ["gguf", "ollama"])
def test_another_family_is_written_for_the_converter(run_finetune, run_export, tmp_path, monkeypatch, form):
    base = save_base(tmp_path / "base", "cohere")
    (base / "tokenizer.model").write_bytes(b"pieces")
    monkeypatch.setattr(programs, "find", lambda program: program)
    result = run_export(run_finetune(f"base={base}")["run"], f"format={form}", "quantize=q4_k_m")
    folder, (convert, quantize, *_) = tmp_path / "export", result["commands"]
    assert "it is a cohere model" in result["printed"] and (result["format"], result["to"]) == (
        "hf",
        str(folder),
    )
    assert f"convert_hf_to_gguf.py {folder} " in convert and convert in result["printed"]
    made = folder / "model.gguf" if form == "ollama" else tmp_path / "export.gguf"
    assert quantize.split() == ["llama-quantize", convert.split()[-1], str(made), "q4_k_m"]
    assert (folder / "tokenizer.model").read_bytes() == b"pieces" and (folder / "Modelfile").exists() == (
        form == "ollama"
    )


def test_without_llama_cpp_it_says_how_to_get_it(trained_run, run_export, tmp_path, monkeypatch):
    monkeypatch.setattr(programs, "find", lambda _: None)
    assert "install" in run_export(trained_run, "format=gguf", "quantize=q4_k_m", status=2)
    assert not list(tmp_path.iterdir())
    result = run_export(trained_run, "format=gguf", "quantize=q8_0")
    assert "was not run" in result["printed"] and "check" not in result


@pytest.mark.slow
@needs_llama_cpp
def test_llama_cpp_quantizes_and_the_cost_is_reported(run_finetune, run_export, tmp_path):
    run = run_finetune(
        f"base={save_base(tmp_path / 'base', hidden_size=256, head_dim=64, intermediate_size=256)}"
    )["run"]
    fine, coarse = (
        run_export(run, "format=gguf", f"quantize={kind}", f"to={tmp_path / kind}")
        for kind in ("f16", "Q4_K_M")
    )
    assert {"Q4_K", "Q6_K"} <= {tensor.tensor_type.name for tensor in gguf.GGUFReader(coarse["to"]).tensors}
    assert coarse["size_bytes"] < 0.4 * fine["size_bytes"] and not list(tmp_path.glob(".*"))
    assert fine["check"]["kl_divergence"] < 1e-3 < coarse["check"]["kl_divergence"]
    assert (
        coarse["check"]["same_answers"] < fine["check"]["same_answers"]
        and "changed some answers" in coarse["printed"]
    )


@pytest.mark.quick_cases(1)
@needs_llama_cpp
@pytest.mark.parametrize("part", ["tokenizer", "model"])
def test_a_file_that_is_not_the_run_is_an_error(run_finetune, run_export, tmp_path, monkeypatch, part):
    run = run_finetune()["run"]
    if part == "tokenizer":
        monkeypatch.setattr(
            gguf.GGUFWriter,
            "add_token_merges",
            lambda self, merges: self.add_array("tokenizer.ggml.merges", merges[:9]),
        )
    else:
        monkeypatch.setattr(gguf_file, "converted", lambda _, __, tensor: 2 * tensor)
    errors = run_export(run, "format=gguf", status=1)
    assert {"tokenizer": "tokenizer differs", "model": "is not the run's"}[part] in errors
    assert not list(tmp_path.glob("*export*")) and "check" not in run_export(
        run, "format=gguf", "check=false"
    )


def rope(kind, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, **more}}


SCALED = {"factor": 4.0, "original_max_position_embeddings": 64}
GEMMA_3 = {
    **{"num_hidden_layers": 6, "sliding_window": 8},
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "rope_theta": 1e5, "factor": 8.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
}
LONG = {"short_factor": [1.0, 1.2, 1.5, 2, 3, 4], "long_factor": [9.0] * 6, "partial_rotary_factor": 0.75}
TINY_FAMILIES = {
    "Llama 3": ("llama", rope("llama3", **SCALED, low_freq_factor=1.0, high_freq_factor=4.0)),
    "Mistral": ("mistral", {"sliding_window": None}),
    "SmolLM3": ("smollm3", {"num_hidden_layers": 4, "pad_token_id": None}),
    "Qwen 2.5": ("qwen2", {"tie_word_embeddings": True}),
    "Qwen 2.5, YaRN": ("qwen2", rope("yarn", **SCALED)),
    "Gemma 2": ("gemma2", {"sliding_window": 8, "final_logit_softcapping": 3.0}),
    "Gemma 3": ("gemma3_text", GEMMA_3),
    "Phi-2": ("phi", {}),
    "Phi-3": ("phi3", {"pad_token_id": None}),
    "Phi-4-mini": (
        "phi3",
        {"pad_token_id": None, "max_position_embeddings": 1024, "original_max_position_embeddings": 256}
        | rope("longrope", **LONG, original_max_position_embeddings=256),
    ),
    "GPT-2": ("gpt2", {}),
}


def uneven_base(folder, family, **changes):
    """Its norms and biases are not those of a new model, so that each must be in its place."""
    model = make_model(family, **changes)
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data += 0.3 * torch.randn_like(weight)
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def logit_error(run, command):
    """In the log-probabilities of the whole vocabulary, as the command that an export printed serves them."""
    words, ids = shlex.split(command), list(range(3, 43))
    with torch.no_grad():
        expected = load_run(RunFolder(Path(run))).logits(torch.tensor([ids]))[0, -1].log_softmax(0)
    with llama_cpp.serving(Path(words[2]), *words[3:]) as server:
        listed = server.likeliest(ids, len(expected), make_tokenizer().eos_token_id)
    assert len(listed) == len(expected)
    return max(abs(logprob - float(expected[token])) for token, logprob in listed.items())


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize("name", [*TINY_FAMILIES, "Gemma 3 with images", "Mistral 3 with images"])
def test_each_family_gives_the_runs_logits_in_llama_cpp(run_finetune, run_export, tmp_path, name):
    if name in TINY_FAMILIES:
        base = uneven_base(tmp_path / "base", TINY_FAMILIES[name][0], **TINY_FAMILIES[name][1])
    else:
        base = save_family(tmp_path / "base", name.removesuffix(" with images"))
    run = run_finetune(f"base={base}", "optim.lr=0.01", "train.max_steps=2")["run"]
    result = run_export(run, "format=gguf", "quantize=f32", "check=false")
    assert logit_error(run, *result["commands"]) < 0.02


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize("name", ["Mistral", "Gemma 2", "Phi-3"])
def test_an_adapter_on_its_base_gives_the_runs_logits_in_llama_cpp(run_finetune, run_export, tmp_path, name):
    base = uneven_base(tmp_path / "base", TINY_FAMILIES[name][0], **TINY_FAMILIES[name][1])
    untuned, run = (
        run_finetune(f"base={base}", "lora.alpha=12", f"optim.lr={lr}")["run"] for lr in (1e-12, 0.01)
    )
    alone = run_export(untuned, "format=gguf", "quantize=f32", "check=false", f"to={tmp_path / 'base.gguf'}")
    (command,) = run_export(run, "format=gguf_adapter")["commands"]
    assert logit_error(run, command.replace("BASE.gguf", alone["to"])) < 0.02
    assert logit_error(run, *alone["commands"]) > 0.5


@pytest.mark.slow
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
    # As in Llama 2, runs of spaces have early ids, but merge last.
    spaces = [("▁", "▁"), ("▁▁", "▁▁")]
    tokens[259:259] = ["".join(pair) for pair in spaces]
    vocab, model["merges"] = {token: number for number, token in enumerate(tokens)}, model["merges"] + spaces
    return transformers.LlamaTokenizer(vocab=vocab, merges=[*map(tuple, model["merges"])], **options)


def unprefixed_tokenizer(text):
    return sentencepiece_tokenizer(text, add_prefix_space=False)


@pytest.mark.quick_cases(1)
@needs_llama_cpp
@pytest.mark.parametrize("make", [qwen_tokenizer, sentencepiece_tokenizer, unprefixed_tokenizer])
def test_llama_cpp_splits_text_as_other_families_tokenizers_do(
    make, run_train, run_export, text_file, tmp_path
):
    make(text_file.read_text(encoding="utf-8")).save_pretrained(tmp_path / "tokenizer")
    run = run_train(f"data.tokenizer={tmp_path / 'tokenizer'}")["run"]
    path, ours = run_export(run, "format=gguf")["to"], load_run(RunFolder(Path(run)))
    for text in ("It's 2024:  the old café,\n\n\tx=10! 한 🙂", "The sailor sees ", "A\n    sees\n  the"):
        ids = llama("llama-tokenize", "-m", path, "-p", text, "--no-escape", "--ids", "--log-disable")
        assert json.loads(ids) == ours.prompter.prompt_ids(text, raw=True), text


@needs_llama_cpp
@pytest.mark.slow
def test_llama_cpp_agrees_with_a_merged_fine_tune_of_a_real_model(run_finetune, run_export):
    run = run_finetune("base=HuggingFaceTB/SmolLM2-135M", "train.max_steps=1", "train.batch_size=2")["run"]
    agree(
        run,
        run_export(run, "format=gguf", "check=false")["to"],
        "It's 2024:  naïve café,\n\n\tx=10!",
        "1, 2, 3, 4,",
        12,
    )


@pytest.mark.quick_cases(1)
@needs_llama_cpp
@pytest.mark.parametrize(
    ("legacy", "has_template", "start", "spaced"),
    [
        (True, True, True, True),
        (False, True, True, False),
        (False, False, True, True),
        (False, False, False, True),
    ],
)
def test_a_chat_has_the_spaces_of_training_after_its_special_tokens(
    run_finetune, run_export, text_file, pairs, tmp_path, legacy, has_template, start, spaced
):
    tokenizer = sentencepiece_tokenizer(text_file.read_text(encoding="utf-8"), add_bos_token=start)
    tokenizer.chat_template = PLAIN_TEMPLATE.replace(":", ">") if has_template else None
    base = save_base(tmp_path / "base", tokenizer=tokenizer, end="</s>", vocab_size=len(tokenizer))
    settings = base / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"legacy": legacy}))
    run = run_finetune(f"base={base}")["run"]
    result, trained = run_export(run, "format=gguf"), prepared(base, pairs)
    assert gguf.GGUFReader(result["to"]).fields["tokenizer.ggml.add_space_prefix"].contents() == spaced
    assert result["check"]["texts"] > 1
    prompt = load_run(RunFolder(Path(run))).prompter.prompt_ids("0: " + sample_text(1, seed=0))
    assert any(
        example.ids[: example.labelled.argmax()].tolist() == prompt
        for example in (*trained.train, *trained.val)
    )


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM3-3B", "openai-community/gpt2", "ibm-granite/granite-4.0-350m"]
)  # the first has Llama 3's
def test_real_vocabularies_split_prose_and_indented_code_as_transformers_does(run_train, run_export, name):
    least = ("train.max_steps=1", "train.batch_size=1", "data.val_fraction=0.01", "model.bigram_start=false")
    run = run_train(f"data.tokenizer={name}", "model.tied=true", *least)["run"]
    code = Path(json.decoder.__file__)
    path = run_export(run, "format=gguf", "check=false")["to"]
    with llama_cpp.serving(Path(path), "-c", "32") as server:
        theirs = server.tokens(text := code.read_text(encoding="utf-8"), start=False)
    assert theirs == transformers.AutoTokenizer.from_pretrained(name).encode(text, add_special_tokens=False)


@pytest.mark.parametrize(("seq_len", "context"), [(64, 128), (200, 256)])
def test_the_context_stays_within_a_window_that_llama_cpp_lacks(seq_len, context):
    assert context_for(make_model("mistral", sliding_window=128).config, seq_len) == context
