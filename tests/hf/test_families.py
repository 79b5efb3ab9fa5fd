"""A tiny random model of each popular family, from fine-tuning to an export that stock tools load."""

import json
import re
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers

from gptlab import api, finetune
from gptlab.config.compose import FINETUNE, compose
from gptlab.errors import UserError
from gptlab.hf.base import Base
from gptlab.inference.api import load_run
from gptlab.runs.folder import RunFolder
from gptlab.training.run import fit
from tests.hf.support import QUICK, make_model, make_tokenizer, save_base
from tests.support import launched, read_json, signal_at

pytestmark = pytest.mark.usefixtures("short_verdict")

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
LINEAR = {
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "layer_types": ["linear_attention", "full_attention"],
}
GEMMA_4 = {"global_head_dim": 32, "vocab_size_per_layer_input": 340, "hidden_size_per_layer_input": 8}
WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
# By the name in the manual: the model type, its text model's if it has more, and what a tiny one needs.
FAMILIES = {
    "Llama": ("llama", None, {}),
    "Qwen 2.5": ("qwen2", None, {}),
    "Qwen 3": ("qwen3", None, {}),
    "Qwen 3.5": ("qwen3_5", "qwen3_5_text", LINEAR),
    "Qwen 3.5 MoE": (
        "qwen3_5_moe",
        "qwen3_5_moe_text",
        LINEAR | EXPERTS | {"linear_num_value_heads": 4, "shared_expert_intermediate_size": 32},
    ),
    "Qwen 3 MoE": ("qwen3_moe", None, EXPERTS),
    "Gemma 2": ("gemma2", None, WINDOWS | {"attn_logit_softcapping": 0.5}),
    "Gemma 3": ("gemma3", "gemma3_text", WINDOWS),
    "Gemma 4": ("gemma4", "gemma4_text", WINDOWS | GEMMA_4),
    "Mistral": ("mistral", None, {"sliding_window": 8}),
    "Mistral 3": ("mistral3", "mistral", {}),
    "Phi": ("phi3", None, {"pad_token_id": None}),
    "SmolLM3": ("smollm3", None, {"pad_token_id": None}),
    "LFM2": ("lfm2", None, {"layer_types": ["conv", "full_attention"]}),
    "LFM2 MoE": (
        "lfm2_moe",
        None,
        EXPERTS | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    ),
    "Granite": ("granite", None, {"logits_scaling": 4.0}),
    "gpt-oss": ("gpt_oss", None, WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "Falcon-H1": (
        "falcon_h1",
        None,
        {"mamba_d_ssm": 64, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16},
    ),
    "Mamba": ("mamba", None, {}),
    "GPT-Neo": (
        "gpt_neo",
        None,
        {"attention_types": [[["global", "local"], 1]], "max_position_embeddings": 128},
    ),
}
IDS = torch.arange(3, 23)[None]


def save_family(folder, name):
    kind, text_kind, changes = FAMILIES[name]
    model = make_model(text_kind or kind, **changes)
    if text_kind:
        vision = VISION | {
            "depth": 1,
            "num_heads": 2,
            "out_hidden_size": 64,
            "image_size": 32,
            "patch_size": 16,
        }
        vision |= {"head_dim": 16, "num_key_value_heads": 2}
        config = transformers.AutoConfig.for_model(
            kind, text_config=model.config.to_dict(), vision_config=vision
        )
        model = transformers.AutoModelForImageTextToText.from_config(config)
    for key, buffer in model.named_buffers():  # as training leaves them, and not as a new model has them
        if key in model.state_dict() and buffer.is_floating_point():
            buffer.add_(torch.rand_like(buffer))
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def manual_row(name):
    page = (Path(__file__).parents[2] / "docs/finetune.md").read_text(encoding="utf-8")
    return re.search(rf"^\| {re.escape(name)} \| (.*) \|$", page, re.MULTILINE)[1].split(" | ")


def route_cells(route):
    return ["yes" if used else "no" for used in (route.packs, route.shares)]


def tiny_network(name, make=make_model, **more):
    """The family's language model alone."""
    kind, text_kind, changes = FAMILIES[name]
    return make(text_kind or kind, **changes | more)


def stock_logits(loader, folder):
    with torch.no_grad():
        return loader.from_pretrained(folder).eval()(input_ids=IDS).logits


@pytest.mark.slow
@pytest.mark.parametrize("method", ["lora", pytest.param("full", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_is_tuned_resumed_evaluated_and_exported(name, method, tmp_path, pairs):
    base, run = save_family(tmp_path / "base", name), tmp_path / "run"
    words = [*QUICK, f"base={base}", f"data.path={pairs}", f"finetune.method={method}", "optim.lr=0.005"]
    first = launched(compose(FINETUNE, [*words, f"out={run}"]))
    model = first.module.model
    assert fit(first, [lambda _: signal_at(2)])["status"] == "interrupted"
    trained = model.trained_weights()
    assert sum(weight.numel() for weight in trained.values()) == model.spec.trainable_parameters
    assert not any(re.search("vision|visual|projector", key) for key in trained)
    if method == "lora":  # one that learns nothing would also stop DDP
        assert all(weight.any() for key, weight in trained.items() if "lora_B" in key)
        experts = any(".experts." in key for key in trained)
        notes = {"only the language model": FAMILIES[name][1], "adapters on the experts too": experts}
        note = "; ".join(note for note, applies in notes.items() if applies)
        assert manual_row(name) == [f"`{FAMILIES[name][0]}`", *route_cells(model.route), note or "–"]

    summary, unbroken = (
        api.finetune(resume=run, report=False),
        api.finetune(*words, out=tmp_path / "unbroken"),
    )
    assert summary["val_loss"] == pytest.approx(unbroken["val_loss"], rel=1e-6)
    assert summary["val_loss"] < summary["val_loss_before"]
    assert api.load(run, device="cpu").evaluate().loss == pytest.approx(summary["val_loss"], rel=1e-4)

    with torch.no_grad():
        expected = load_run(RunFolder(run)).logits(IDS)
    api.export(run=run, to=tmp_path / "export")
    causal = transformers.AutoModelForCausalLM
    adapter = peft.AutoPeftModel if name == "Mistral 3" else peft.AutoPeftModelForCausalLM
    for loader, folder in (
        (causal, tmp_path / "export"),
        (causal if method == "full" else adapter, summary["result"]),
    ):
        torch.testing.assert_close(stock_logits(loader, folder), expected, atol=2e-4, rtol=1e-4)
    assert len(api.load(run, device="cpu").generate(["Who?", "And who else?"], max_tokens=3)) == 2


@pytest.fixture
def in_4_bits(bases, tmp_path):
    four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        bases["llama"], quantization_config=four_bits, device_map="cpu"
    )
    model.save_pretrained(tmp_path / "bnb-4bit")
    make_tokenizer().save_pretrained(tmp_path / "bnb-4bit")
    return tmp_path / "bnb-4bit"


@pytest.mark.slow
def test_a_base_stored_in_4_bits_keeps_its_fine_tune(in_4_bits, run_finetune, tmp_path, capsys):
    summary = run_finetune(f"base={in_4_bits}", "train.max_steps=12", "optim.lr=0.005")
    assert (
        "stored in 4 bits" in capsys.readouterr().err
        and summary["val_loss"] < summary["val_loss_before"] - 0.3
    )
    assert api.load(summary["run"], device="cpu").evaluate().loss == pytest.approx(
        summary["val_loss"], rel=1e-3
    )
    api.export(run=summary["run"], to=tmp_path / "export")
    assert "quantization_config" not in read_json(tmp_path / "export/config.json")
    merged = run_finetune(f"base={tmp_path / 'export'}", "train.max_steps=1")
    assert merged["val_loss_before"] == pytest.approx(summary["val_loss"], rel=1e-2)
    run_finetune(f"base={in_4_bits}", "finetune.method=full", status=2)
    assert "stored quantized" in capsys.readouterr().err


@pytest.mark.slow
def test_an_int8_export_is_a_base_too(run_finetune, tmp_path):
    api.export(run=run_finetune()["run"], to=tmp_path / "int8", quantize="int8")
    summary = run_finetune(f"base={tmp_path / 'int8'}", "optim.lr=0.005")
    assert api.load(summary["run"], device="cpu").evaluate().loss == pytest.approx(
        summary["val_loss"], rel=1e-3
    )
    assert api.export(run=summary["run"], to=tmp_path / "export")["logit_difference"] < 1e-3


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("method", ["lora", "full"])
def test_experts_stored_as_mxfp4_are_dequantized(run_finetune, tmp_path, method):
    from safetensors.torch import load_file, save_file

    base = save_family(tmp_path / "base", "gpt-oss")
    weights, config = load_file(base / "model.safetensors"), read_json(base / "config.json")
    for key in [key for key in weights if key.endswith(("gate_up_proj", "down_proj"))]:
        experts, columns, rows = weights.pop(key).shape
        weights[f"{key}_blocks"] = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        weights[f"{key}_scales"] = torch.full((experts, rows, columns // 32), 121, dtype=torch.uint8)
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    (base / "config.json").write_text(json.dumps(config), encoding="utf-8")
    summary = run_finetune(f"base={base}", f"finetune.method={method}", "optim.lr=0.005")
    api.export(run=summary["run"], to=tmp_path / "export")
    for folder in [tmp_path / "export", summary["result"]] if method == "full" else [tmp_path / "export"]:
        again = run_finetune(f"base={folder}", "train.max_steps=1")
        assert again["val_loss_before"] == pytest.approx(summary["val_loss"], rel=1e-3)


def test_a_run_says_what_it_trains_of_a_mixture_of_experts(run_finetune, tmp_path, capsys):
    base = save_family(tmp_path / "base", "Qwen 3 MoE")
    run_finetune(f"base={base}", "finetune.method=qlora", "train.max_steps=1")
    assert "the experts have adapters; they are held in 4 bits\n" in capsys.readouterr().out
    run_finetune(f"base={base}", "lora.experts=false", "train.max_steps=1")
    assert "the experts have no adapters" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.usefixtures("forked_children")
def test_a_model_that_also_takes_images_trains_on_two_processes(tmp_path, pairs):
    words = [*QUICK, f"base={save_family(tmp_path / 'base', 'Gemma 3')}", f"data.path={pairs}"]
    assert finetune.main([*words, "parallel.devices=2", f"out={tmp_path / 'run'}"]) == 0
    alone = api.finetune(*words, out=tmp_path / "alone")["val_loss"]
    assert read_json(tmp_path / "run/summary.json")["val_loss"] == pytest.approx(alone, rel=1e-4)


def test_only_a_failed_connection_is_blamed_on_the_network(
    tmp_path, bases, run_finetune, capsys, monkeypatch
):
    broken = shutil.copytree(bases["llama"], tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"cut short")
    run_finetune(f"base={broken}", status=2)
    assert "network" not in (message := capsys.readouterr().err) and "whole" in message

    def unreachable(*_, **__):
        raise OSError("Could not connect") from ConnectionRefusedError()

    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", unreachable)
    with pytest.raises(UserError, match="Check the network"):
        Base.open(str(save_base(tmp_path / "base")))
