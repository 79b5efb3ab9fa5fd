"""Hybrid models, mixtures of experts and Gemma 4 in real llama.cpp and Ollama, as tiny random models."""

import json
from pathlib import Path

import gguf
import pytest
import torch
import transformers

from gptlab.data.chat.tokenizer import Chat
from gptlab.errors import UserError
from gptlab.exporting import gguf_families, llama_cpp, ollama
from gptlab.exporting.families.family import NotCovered
from gptlab.exporting.modelfile import modelfile
from gptlab.exporting.shipped import Shipped
from gptlab.hf import streaming
from gptlab.hf.base import Base
from gptlab.inference.api import load_run
from gptlab.runs.folder import RunFolder
from tests.exporting.test_gguf import logit_error, needs_llama_cpp, sentencepiece_tokenizer
from tests.hf.support import END, TEMPLATES, TURN, TURN_END, make_model, make_tokenizer
from tests.hf.test_families import VISION
from tests.support import sample_text

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN_3_5 = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    **{"linear_key_head_dim": 16, "linear_value_head_dim": 16},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 6},
}
WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"], "global_head_dim": 32}
GEMMA_4_SMALL = WINDOWS | {
    **{"num_hidden_layers": 4, "layer_types": 2 * WINDOWS["layer_types"], "final_logit_softcapping": 3.0},
    **{"hidden_size_per_layer_input": 8, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
}
GEMMA_4_LARGE = WINDOWS | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA_4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}
LFM2 = {"layer_types": ["conv", "full_attention"], "block_multiple_of": 32}
GRANITE = {
    **{"embedding_multiplier": 3.0, "residual_multiplier": 0.6},
    **{"attention_multiplier": 0.1, "logits_scaling": 1.5},
}
GRANITE_4 = GRANITE | {"shared_intermediate_size": 96, "mamba_n_heads": 4, "mamba_d_state": 16}
MAMBA = {"layer_types": ["linear_attention", "full_attention"], "mamba_n_groups": 2, "mamba_chunk_size": 16}
NO_EXPERTS = {"num_local_experts": 0, "num_experts_per_tok": 0}
# By name: the language model's type, its settings, and the type of a model round it that also takes images.
TINY = {
    "Qwen 3 MoE": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}, None),
    "Qwen 3.5": ("qwen3_5_text", QWEN_3_5, "qwen3_5"),
    "Qwen 3.5 MoE": (
        "qwen3_5_moe_text",
        QWEN_3_5 | EXPERTS | {"shared_expert_intermediate_size": 64},
        "qwen3_5_moe",
    ),
    "Gemma 4 E2B": ("gemma4_text", GEMMA_4_SMALL, "gemma4"),
    "Gemma 4 12B": ("gemma4_unified_text", GEMMA_4_LARGE, None),
    "Gemma 4 MoE": (
        "gemma4_text",
        GEMMA_4_LARGE | GEMMA_4_EXPERTS | {"hidden_size_per_layer_input": 0},
        None,
    ),
    "LFM2": ("lfm2", LFM2, None),
    "LFM2 MoE": ("lfm2_moe", LFM2 | EXPERTS | {"num_dense_layers": 1}, None),
    "Granite 3": ("granite", GRANITE, None),
    "Granite 3 MoE": ("granitemoe", GRANITE | {"num_local_experts": 4}, None),
    "Granite 4": (
        "granitemoehybrid",
        GRANITE_4 | NO_EXPERTS | {"layer_types": 2 * ["full_attention"], "position_embedding_type": "rope"},
        None,
    ),
    "Granite 4 H": ("granitemoehybrid", GRANITE_4 | MAMBA | NO_EXPERTS, None),
    "Granite 4 H MoE": ("granitemoehybrid", GRANITE_4 | MAMBA | {"num_local_experts": 4}, None),
}
TRAINED = ("optim.lr=0.01", "train.max_steps=2")
AWKWARD = "It's 2024:  the old café,\n\n\tx=10! 한 🙂 नमस्ते"


def save_tiny(folder, name, tokenizer=None, **changes):
    """Its vectors and buffers are not those of a new model, so that each must be in its place."""
    kind, settings, outer_kind = TINY[name]
    tokenizer = tokenizer or make_tokenizer()
    size = max(340, len(tokenizer))
    if kind == "gemma4_text":
        changes["vocab_size_per_layer_input"] = size
    model = make_model(kind, size, tokenizer.eos_token_id, **settings | changes)
    if outer_kind:
        vision = VISION | {"depth": 1, "num_heads": 2, "head_dim": 16, "num_key_value_heads": 2}
        parts = {"text_config": model.config.to_dict(), "vision_config": vision}
        config = transformers.AutoConfig.for_model(outer_kind, **parts)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    for tensor in model.state_dict().values():
        if tensor.ndim == 1:
            tensor += 0.2 * torch.randn_like(tensor)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def template(name):
    return (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")


def qwen_3_5_tokenizer(source):
    text = sample_text() + 20 * f" {AWKWARD}"
    tokenizer = transformers.Qwen3_5Tokenizer().train_new_from_iterator([text], 400, show_progress=False)
    tokenizer.add_special_tokens({"eos_token": TURN_END, "extra_special_tokens": [END, TURN]})
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = template(source)
    return tokenizer


def gemma_4_tokenizer(source):
    pieces = json.loads(sentencepiece_tokenizer(sample_text()).backend_tokenizer.to_str())["model"]
    tokens = [*(token for token in pieces["vocab"] if token not in ("<s>", "</s>")), "\n", "\n\n"]
    tokenizer = transformers.GemmaTokenizer(
        vocab={token: number for number, token in enumerate(dict.fromkeys(tokens))},
        merges=[("\n", "\n"), *map(tuple, pieces["merges"])],
        chat_template=template(source),
        add_bos_token=True,
    )
    marks = ["<|turn>", "<|think|>", "<|channel>", "<channel|>", "<|tool_response>"]
    tokenizer.add_special_tokens({"eos_token": "<turn|>", "extra_special_tokens": marks})
    return tokenizer


def lfm2_tokenizer(source):
    """It splits words as Llama 3's does."""
    spec = json.loads(qwen_3_5_tokenizer(source).backend_tokenizer.to_str())
    split = spec["pre_tokenizer"]["pretokenizers"][0]["pattern"]
    split["Regex"] = (
        split["Regex"].replace(r"[\p{L}\p{M}]+|\p{N}|", r"\p{L}+|\p{N}{1,3}|").replace(r"\p{M}", "")
    )
    backend = type(make_tokenizer().backend_tokenizer).from_str(json.dumps(spec))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        **{"bos_token": "<|startoftext|>", "eos_token": TURN_END, "add_bos_token": True},
        chat_template=template(source),
    )


def error_in_ollama(run, folder):
    """In the 20 highest log-probabilities of an answer's first token. Before 0.30 it has code of its own."""
    model, question = load_run(RunFolder(Path(run))), sample_text(2, seed=1)
    with torch.no_grad():
        logits = model.logits(torch.tensor([model.prompter.prompt_ids(question)]))[0, -1]
    with ollama.serving(Path(folder).parent) as server:
        server.create("tiny", Path(folder, "Modelfile"))
        settings = {
            "logprobs": True,
            "top_logprobs": 20,
            "options": {"num_predict": 1, "num_thread": 1, "temperature": 0},
        }
        reply = server.ask("/api/generate", model="tiny", prompt=question, stream=False, **settings)
    served = torch.tensor([token["logprob"] for token in reply["logprobs"][0]["top_logprobs"]])
    return float((served - logits.log_softmax(0).topk(20).values).abs().max())


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize("name", TINY)
def test_a_family_gives_the_runs_logits_merged_and_as_an_adapter(
    run_finetune, run_export, tmp_path, monkeypatch, name
):
    base = save_tiny(tmp_path / "base", name)
    untuned = run_finetune(f"base={base}", "optim.lr=1e-12", "train.max_steps=1")["run"]
    run = run_finetune(f"base={base}", *TRAINED)["run"]
    monkeypatch.setattr(streaming, "load_weights", None)  # so the model is never held whole
    merged, alone = (
        run_export(folder, "format=gguf", "quantize=f32", "check=false", f"to={folder}.gguf")
        for folder in (run, untuned)
    )
    assert merged["format"] == "gguf" and logit_error(run, *merged["commands"]) < 0.02
    if name == "Gemma 4 E2B":
        assert "per_layer_model_projection" in run_export(run, "format=gguf_adapter", status=2)
    else:
        (command,) = run_export(run, "format=gguf_adapter")["commands"]
        assert logit_error(run, command.replace("BASE.gguf", alone["to"])) < 0.02


@needs_llama_cpp
@pytest.mark.slow
def test_experts_that_were_tuned_in_4_bits_give_the_runs_logits(run_finetune, run_export, tmp_path):
    base = save_tiny(tmp_path / "base", "Qwen 3 MoE", moe_intermediate_size=64)
    run = run_finetune(f"base={base}", "finetune.method=qlora", "lora.rslora=true", *TRAINED)["run"]
    result = run_export(run, "format=gguf", "quantize=f32", "check=false")
    assert logit_error(run, *result["commands"]) < 0.02


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "make_tokenizer", "source", "quantize"),
    [
        ("Qwen 3.5", qwen_3_5_tokenizer, "qwen3_5_think", "q8_0"),
        ("Qwen 3.5 MoE", qwen_3_5_tokenizer, "qwen3_5_nothink", "f32"),
        ("Qwen 3 MoE", qwen_3_5_tokenizer, "qwen3", "q5_0"),
        ("Gemma 4 E2B", gemma_4_tokenizer, "gemma4", "f16"),
        ("Gemma 4 MoE", gemma_4_tokenizer, "gemma4_v10", "f32"),
        ("LFM2 MoE", lfm2_tokenizer, "lfm2_2_5", "f16"),
        ("Granite 4 H MoE", lfm2_tokenizer, "lfm2", "bf16"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_chat_model_is_prompted_and_answers_as_the_run_in_both_servers(
    with_ollama, run_finetune, run_export, tmp_path, monkeypatch, name, make_tokenizer, source, quantize
):
    monkeypatch.setattr("gptlab.exporting.probes._MOST_PROBES", 4)
    # Before 0.30, Ollama's sliding windows are a token too wide, which a window of 8 would show.
    windows = {"sliding_window": 256} if "Gemma" in name else {}
    base = save_tiny(tmp_path / "base", name, make_tokenizer(source), **windows)
    keys = ["finetune.method=full", "optim.lr=0.003", "train.max_steps=10", "finetune.system=Be kind."]
    run = run_finetune(f"base={base}", *keys)["run"]
    result = run_export(run, "format=ollama", f"quantize={quantize}")
    tolerance = {"q5_0": 0.3, "q8_0": 0.1, "bf16": 0.05}.get(quantize, 0.02)
    assert result["check"]["kl_divergence"] < tolerance / 10 and "other tokens" not in result["printed"]
    assert result["check"]["ollama"]["answers"] == 4 and error_in_ollama(run, result["to"]) < tolerance


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "make_tokenizer", "source"),
    [("Qwen 3.5", qwen_3_5_tokenizer, "qwen3_5_think"), ("Gemma 4 12B", gemma_4_tokenizer, "gemma4")],
    ids=["Qwen 3.5", "Gemma 4"],
)
def test_llama_cpp_splits_marks_and_line_ends_as_the_familys_tokenizer_does(
    run_finetune, run_export, tmp_path, name, make_tokenizer, source
):
    base = save_tiny(tmp_path / "base", name, tokenizer := make_tokenizer(source))
    path = run_export(run_finetune(f"base={base}", *TRAINED)["run"], "format=gguf", "check=false")["to"]
    with llama_cpp.serving(Path(path), "-c", "32") as server:
        assert server.tokens(AWKWARD, start=True) == tokenizer.encode(AWKWARD)


def test_experts_are_quantized_but_not_their_routers_or_the_convolutions(run_finetune, run_export, tmp_path):
    run = run_finetune(f"base={save_tiny(tmp_path / 'base', 'Qwen 3.5 MoE')}", *TRAINED)["run"]
    result = run_export(run, "format=gguf", "quantize=q8_0", "check=false")
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(result["to"]).tensors}
    kept = ("ffn_gate_inp", "ffn_gate_inp_shexp", "ssm_conv1d")
    assert {types[f"blk.0.{name}.weight"] for name in kept} == {"F32"}
    assert {types[f"blk.0.ffn_{name}_exps.weight"] for name in ("gate", "up", "down")} == {"Q8_0"}
    assert "needs llama.cpp b7992 or later" in result["printed"]


@pytest.mark.parametrize("in_stacks", [False, True])
def test_experts_are_read_from_files_that_hold_them_apart_or_in_stacks(tmp_path, monkeypatch, in_stacks):
    model = make_model("qwen3_moe", **EXPERTS | {"num_experts": 12})
    model.save_pretrained(tmp_path, save_original_format=not in_stacks, max_shard_size="200KB")
    monkeypatch.setattr(streaming, "load_weights", None)
    stored = streaming.StoredModel(Base.open(str(tmp_path)))
    assert all(stored.read(name).equal(weight) for name, weight in model.named_parameters())


@needs_llama_cpp
@pytest.mark.parametrize("quantize", ["f16", "q4_0"])
def test_a_llama_cpp_that_lacks_the_family_is_told_which_release_has_it(
    run_finetune, run_export, tmp_path, monkeypatch, quantize
):
    def rename(writer):
        writer.add_string("general.architecture", "unheard_of")

    monkeypatch.setattr(gguf.GGUFWriter, "add_architecture", rename)
    run = run_finetune(f"base={save_tiny(tmp_path / 'base', 'LFM2')}", *TRAINED)["run"]
    errors = run_export(run, "format=gguf", f"quantize={quantize}", status=1)
    assert "unknown model architecture" in errors and "needs b6318 or later" in errors


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("Qwen 3 MoE", {"norm_topk_prob": False}, "add up to 1"),
        ("Qwen 3.5", {"layer_types": ["full_attention", "linear_attention"]}, "no regular pattern"),
        ("Qwen 3.5", {"linear_value_head_dim": 32}, "of one width"),
        ("Gemma 4 E2B", {"vocab_size_per_layer_input": 300}, "another vocabulary"),
        ("LFM2 MoE", {"routed_scaling_factor": 2.0}, "add up to 1"),
    ],
)
def test_a_setting_that_llama_cpp_would_ignore_is_not_covered(name, changes, cause):
    config = transformers.AutoConfig.for_model(
        TINY[name][0], **{"num_hidden_layers": 2} | TINY[name][1] | changes
    )
    with pytest.raises(NotCovered, match=cause):
        gguf_families.family_of(config).describe(gguf.GGUFWriter(None, "any"), config)


@pytest.mark.parametrize(
    ("source", "thinking", "lines"),
    [
        ("gemma4", False, "RENDERER gemma4-small\nPARSER gemma4-no-thinking\n"),
        ("gemma4", True, "RENDERER gemma4-small\nPARSER gemma4\n"),
        ("gemma4_v10", False, "RENDERER gemma4-small\nPARSER gemma4-no-thinking\n"),
    ],
)
def test_a_modelfile_chooses_the_form_of_ollamas_gemma_4_prompt_that_the_run_had(source, thinking, lines):
    tokenizer = gemma_4_tokenizer(source)
    chat = Chat.choose(tokenizer, [tokenizer.eos_token_id]).with_defaults("Be kind.", thinking=thinking)
    assert lines + 'SYSTEM """Be kind."""' in modelfile("m.gguf", Shipped(chat, False, 0.8), 64, "gemma4")


@pytest.mark.parametrize("plain", [False, True])
def test_a_gemma_4_that_was_prompted_otherwise_is_refused_for_ollama(plain):
    tokenizer = gemma_4_tokenizer("gemma4")
    chat = Chat.choose(tokenizer, [tokenizer.eos_token_id], "plain")
    with pytest.raises(UserError, match="Use format=gguf"):
        modelfile("m.gguf", Shipped(chat, plain, 0.8), 64, "gemma4")
