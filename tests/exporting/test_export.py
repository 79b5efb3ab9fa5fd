import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from gptlab import evaluate, generate, train
from gptlab.exporting import export as exporting
from gptlab.hf import saving, streaming
from gptlab.hf.importing import import_model
from gptlab.inference.api import load_run
from gptlab.runs.folder import RunFolder
from gptlab.runs.loading import StoredWeights
from tests.hf.support import make_model, save_base, write_jsonl
from tests.support import ROOT, read_json, read_rows

TEXT = "Zoë sees the café.\nA dog"


def difference(run, model, ids):
    with torch.no_grad():
        ours = load_run(RunFolder(Path(run))).logits(ids)
        return float((model(input_ids=ids).logits[..., : ours.size(-1)] - ours).abs().max())


@pytest.mark.parametrize(
    "words",
    [
        ["data.tokenizer=char", "model.n_kv_head=1"],
        ["data.tokenizer=byte", "model.arch=gpt2"],
        ["data.tokenizer=bpe", "model.qk_norm=false", "model.tied=false"],
        pytest.param(["gpu.compile=default"], marks=pytest.mark.slow),
    ],
)
def test_stock_transformers_gives_the_runs_tokens_and_logits(run_train, run_export, monkeypatch, words):
    def without_kernels(*function, **options):
        """Compiling could change the weights' names, whichever backend runs the graphs."""
        return stock_compile(*function, **options | {"backend": "eager", "mode": None})

    stock_compile = torch.compile
    monkeypatch.setattr(torch, "compile", without_kernels)
    run = run_train(*words)["run"]
    result = run_export(run)
    tokenizer, model = (
        AutoTokenizer.from_pretrained(result["to"]),
        AutoModelForCausalLM.from_pretrained(result["to"]),
    )
    ids = tokenizer(TEXT, return_tensors="pt")["input_ids"]
    assert (
        ids[0].tolist() == load_run(RunFolder(Path(run))).prompter.prompt_ids(TEXT)
        and tokenizer.decode(ids[0]) == TEXT
    )
    assert (
        difference(run, model, ids) < 1e-4 and model.generation_config.eos_token_id == tokenizer.eos_token_id
    )
    assert {"README.md", "config.json", "generation_config.json", "model.safetensors"} <= set(result["files"])
    assert "auto_map" not in read_json(Path(result["to"], "config.json"))


def test_an_exported_char_tokenizer_refuses_an_unknown_character_as_generate_does(
    trained_run, run_export, capsys
):
    folder = run_export(trained_run)["to"]
    with pytest.raises(Exception, match="a character that this model never saw"):
        AutoTokenizer.from_pretrained(folder)("The €")
    assert generate.main([f"base={folder}", "prompt=The €"]) == 2 and "'€'" in capsys.readouterr().err
    assert generate.main([f"base={folder}", "prompt=The", "max_tokens=2"]) == 0


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("tied", [True, False])
def test_a_lora_run_is_merged_or_kept_apart_and_both_give_its_logits(
    run_finetune, run_export, tmp_path, tied
):
    run = run_finetune(f"base={save_base(tmp_path / 'base', tie_word_embeddings=tied)}", "optim.lr=0.01")[
        "run"
    ]
    merged = AutoModelForCausalLM.from_pretrained(run_export(run)["to"])
    apart = peft.PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(tmp_path / "base"),
        run_export(run, "format=adapter", f"to={tmp_path / 'a'}")["to"],
    )
    ids = torch.arange(20)[None]
    assert difference(run, merged, ids) < 1e-4 and difference(run, apart, ids) < 1e-4
    assert (
        merged.config.tie_word_embeddings
        == merged.lm_head.weight.equal(merged.model.embed_tokens.weight)
        == tied
    )
    assert "Assistant:" in AutoTokenizer.from_pretrained(tmp_path / "export").chat_template


@pytest.mark.usefixtures("exact_4_bits")
def test_a_qlora_run_ships_with_the_rounded_base_that_it_was_judged_on(run_finetune, run_export, tmp_path):
    base = save_base(tmp_path / "base")
    run = run_finetune(f"base={base}", "finetune.method=qlora", "optim.lr=0.01")["run"]
    ids, adapter = torch.arange(20)[None], tmp_path / "adapter"
    assert difference(run, AutoModelForCausalLM.from_pretrained(run_export(run)["to"]), ids) < 1e-4
    run_export(run, "format=adapter", f"to={adapter}")
    code = (adapter / "README.md").read_text(encoding="utf-8").split("```python")[1].split("```")[0]
    names = {}
    exec(code.replace("'BASE'", repr(str(base))).replace("'adapter'", repr(str(adapter))), names)
    unrounded = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter)
    assert difference(run, names["model"], ids) < 1e-4 and difference(run, unrounded, ids) > 0.01


@pytest.mark.parametrize(("dtype", "stored"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_sixteen_bits_hold_the_same_weights_rounded(trained_run, run_export, tmp_path, dtype, stored):
    exact = run_export(trained_run)
    rounded = run_export(trained_run, f"dtype={dtype}", f"to={tmp_path / 'rounded'}")
    fp32_model, model = (AutoModelForCausalLM.from_pretrained(result["to"]) for result in (exact, rounded))
    assert model.dtype == stored and rounded["logit_difference"] > exact["logit_difference"]
    torch.testing.assert_close(model.state_dict(), fp32_model.to(stored).state_dict(), atol=0, rtol=0)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("method", ["lora", "full"])
def test_an_export_never_loads_the_model_and_holds_one_block_at_a_time(
    run_finetune, run_export, tmp_path, monkeypatch, method
):
    model, base = make_model("llama", num_hidden_layers=3), save_base(tmp_path / "base")
    (base / "model.safetensors").unlink()
    model.to(torch.bfloat16).save_pretrained(base, max_shard_size="100KB")
    run = run_finetune(f"base={base}", f"finetune.method={method}")["run"]
    held, value = [], streaming.Streamed.value

    def noting(self, tensor):
        def is_loaded(block):  # a weight that is not in memory has strides of 0
            return any(all(weight.stride()) for weight in block.parameters() if weight in self.sources)

        held.append(sum(map(is_loaded, self.blocks)))
        return value(self, tensor)

    with monkeypatch.context() as patch:
        patch.setattr(streaming.Streamed, "value", noting)
        patch.setattr(streaming, "load_weights", None)
        patch.setattr(StoredWeights, "_MAPPED_BYTES", 100_000)
        to = run_export(run)["to"]
    assert (
        max(held) == 1
        and difference(run, AutoModelForCausalLM.from_pretrained(to), torch.arange(20)[None]) < 1e-4
    )


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    "settings",
    [{"use_dora": True}, {"modules_to_save": ["lm_head"]}, {"use_rslora": True, "bias": "all"}],
    ids=str,
)
def test_any_kind_of_lora_that_a_run_continued_is_merged(run_finetune, run_export, tmp_path, settings):
    base = save_base(tmp_path / "base", "qwen2")
    lora = peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], task_type="CAUSAL_LM", **settings)
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), lora).save_pretrained(
        tmp_path / "adapter"
    )
    run = run_finetune(f"base={tmp_path / 'adapter'}", "optim.lr=0.01")["run"]
    merged = AutoModelForCausalLM.from_pretrained(run_export(run)["to"])
    assert difference(run, merged, torch.arange(20)[None]) < 1e-4


def test_a_base_that_is_tied_only_in_its_config_keeps_its_own_output_layer(
    run_finetune, run_export, tmp_path
):
    base = save_base(tmp_path / "base", tie_word_embeddings=False)
    (base / "config.json").write_text(
        json.dumps(read_json(base / "config.json") | {"tie_word_embeddings": True})
    )
    run = run_finetune(f"base={base}")["run"]
    assert (
        difference(run, AutoModelForCausalLM.from_pretrained(run_export(run)["to"]), torch.arange(20)[None])
        < 1e-4
    )


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    "settings", [{"temperature": 0.6, "top_p": 0.9}, {"length_penalty": 2.0, "eta_cutoff": 0.1}]
)
def test_the_sampling_of_the_base_gives_way_to_the_runs(run_finetune, run_export, tmp_path, settings):
    base = save_base(tmp_path / "base")
    (base / "generation_config.json").write_text(json.dumps(settings))
    saved = read_json(Path(run_export(run_finetune(f"base={base}")["run"])["to"], "generation_config.json"))
    sampling = {key: value for key, value in saved.items() if not key.endswith(("_token_id", "_version"))}
    assert "eos_token_id" in saved and sampling == {
        "do_sample": True,
        "temperature": 0.8,
        "top_k": 0,
        "top_p": 1,
    }


def test_an_export_that_fails_its_check_or_its_write_leaves_nothing(
    trained_run, run_export, tmp_path, monkeypatch
):
    def full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as spoiled:
        spoiled.setattr(saving, "downcast", lambda tensor, dtype: (tensor * 1.01).to(dtype))
        for dtype in ("fp32", "bf16"):
            assert "logits differ" in run_export(trained_run, f"dtype={dtype}", status=1)
    monkeypatch.setattr(exporting, "write_text", full)
    assert "No space left" in run_export(trained_run, status=2) and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["to=null"], "Give to="),
        (["format=adapter"], "no LoRA run"),
        (["quantize=q8_0"], "format=gguf"),
        (["format=gguf", "quantize=q4_k_m", "dtype=bf16"], "Drop one"),
        (["format=gguf", "quantize=q4"], "q4_k_m"),
        (["public=true"], "push=USER/NAME"),
        (["push=my model"], "push=USER/NAME"),
        ([f"to={ROOT}"], "never overwrites"),
    ],
)
def test_a_mistake_gets_a_remedy(trained_run, run_export, words, message):
    assert message in run_export(trained_run, *words, status=2)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt2", {}),
        ("llama", {"tie_word_embeddings": True, "rope_theta": 1e5}),
        ("qwen3", {"head_dim": 24, "rms_norm_eps": 1e-3}),
    ],
)
def test_an_imported_model_gives_the_logits_of_transformers_and_trains_on(
    tmp_path, text_file, family, changes
):
    base = save_base(tmp_path / "base", family, **changes)
    stock = AutoModelForCausalLM.from_pretrained(base)
    assert difference(import_model(str(base)), stock, torch.arange(40)[None]) < 1e-4
    words = [
        f"init={base}",
        f"data.path={text_file}",
        "gpu=cpu",
        "gpu.precision=fp32",
        "train.seq_len=32",
        "optim.lr=1e-9",
        "optim.embedding_lr=1e-9",
    ]
    assert train.main([*words, "train.max_steps=2", "train.sample_tokens=2", f"out={tmp_path / 'run'}"]) == 0
    assert difference(tmp_path / "run", stock, torch.arange(32)[None]) < 1e-4


def test_a_model_that_the_native_gpt_cannot_compute_is_refused(tmp_path, capsys):
    assert train.main([f"init={save_base(tmp_path / 'base', attention_bias=True)}"]) == 2
    assert "its layers have biases. Use finetune" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_real_models_are_imported_by_name(name):
    ids = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt")["input_ids"]
    stock = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    assert difference(import_model(name), stock, ids) < 1e-3  # of logits that reach 100


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["modern", "gpt2"])
def test_pruning_shrinks_the_matrices_and_training_on_heals_the_loss(
    run_train, run_export, text_file, tmp_path, arch
):
    run = run_train(f"model.arch={arch}", "train.max_steps=60")["run"]
    result = run_export(run, "prune=0.75")
    before, after = result["before"], result["after"]
    assert after["size_bytes"] < 0.8 * before["size_bytes"] and after["loss"] > before["loss"]
    assert (
        sum(p.nbytes for p in AutoModelForCausalLM.from_pretrained(result["to"]).parameters())
        == after["size_bytes"]
    )
    assert all(word in result["printed"] for word in ("before", "after", "size", "tokens/s", "loss"))
    words = [
        f"init={result['to']}",
        f"data.path={text_file}",
        "gpu=cpu",
        "train.max_steps=40",
        "train.batch_size=8",
    ]
    assert train.main([*words, f"out={tmp_path / 'healed'}"]) == 0
    assert read_rows(tmp_path / "healed")[-1]["val_loss"] < after["loss"]


def test_pruning_removes_the_channels_that_do_nothing(run_finetune, run_export, tmp_path):
    base = save_base(tmp_path / "base")
    model = AutoModelForCausalLM.from_pretrained(base)
    for number, layer in enumerate(model.model.layers):
        (layer.mlp.up_proj.weight if number else layer.mlp.down_proj.weight.T).data[1::4] = 0
    model.save_pretrained(base)
    result = run_export(run_finetune(f"base={base}", "lora.targets=q_proj")["run"], "prune=0.25")
    assert result["after"]["loss"] == pytest.approx(result["before"]["loss"], rel=1e-5)
    assert read_json(Path(result["to"], "config.json"))["intermediate_size"] == 96


@pytest.mark.slow
def test_int8_is_far_smaller_and_nearly_as_good_in_each_command(run_train, run_export, capsys, monkeypatch):
    monkeypatch.setattr("gptlab.model.decoding.onednn_has_avx512", lambda: False)  # as without AVX-512
    summary = run_train("model.d_model=128", "train.max_steps=20")
    results = [run_export(summary["run"], "quantize=int8")]
    for verb in (generate, evaluate):
        assert verb.main([f"run={summary['run']}", "quantize=int8", "json=true"]) == 0
        results.append(json.loads(capsys.readouterr().out))
    for result in results:
        assert result["after"]["size_bytes"] < 0.35 * result["before"]["size_bytes"]
        assert (
            result["after"]["loss"]
            != result["before"]["loss"]
            == pytest.approx(result["after"]["loss"], rel=0.01)
        )
    assert results[0]["size_bytes"] < 0.35 * 4 * summary["parameters"]
    assert results[2]["loss"] == pytest.approx(summary["val_loss"], rel=0.01)


@pytest.mark.slow
def test_lm_evaluation_harness_runs_the_manuals_task_on_an_export(trained_run, run_export, tmp_path):
    run_export(trained_run, f"to={tmp_path / 'my-model'}")
    manual = (ROOT / "docs/using.md").read_text(encoding="utf-8")
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks/mine.yaml").write_text(
        re.search(r"```yaml\n(.*?)```", manual, re.DOTALL)[1], encoding="utf-8"
    )
    rows = (
        {"question": subject, "choices": ["sees the", "eess het"], "label": 0}
        for subject in ("A dog", "The cat")
    )
    write_jsonl(tmp_path / "questions.jsonl", rows)
    command = [sys.executable, "-m", *re.search(r"^lm_eval .*", manual, re.MULTILINE)[0].split()]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hf")}
    done = subprocess.run(command, cwd=tmp_path, env=offline, capture_output=True, encoding="utf-8")
    assert re.search(r"\|mine.*\|acc *\|.*\| *1(\.0*)?\|", done.stdout), done.stdout + done.stderr[-2000:]


@pytest.mark.parametrize("kind", ["hf", "gguf"])
def test_a_full_disk_gets_one_message_and_leaves_nothing(trained_run, run_export, tmp_path, kind):
    resource = pytest.importorskip("resource")
    limits, room = resource.getrlimit(resource.RLIMIT_FSIZE), 20_000
    if kind == "gguf":  # only the last write fails, which numpy does not report
        whole = run_export(trained_run, "format=gguf")
        room = whole["size_bytes"] - 8
        Path(whole["to"]).unlink()
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        errors = run_export(trained_run, f"format={kind}", status=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Free some space" in errors and errors.count("error: Cannot") == 1 and not list(tmp_path.iterdir())


@pytest.mark.parametrize("to", [".", "../link"])
def test_an_empty_folder_is_filled_in_place_with_files_of_one_mode(
    trained_run, run_export, tmp_path, monkeypatch, to
):
    (folder := tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to(folder)
    monkeypatch.chdir(folder)
    files = run_export(trained_run, f"to={to}")["files"]
    assert "model.safetensors" in files and sorted(path.name for path in Path().iterdir()) == files
    assert len({Path(name).stat().st_mode for name in files}) == 1 and (tmp_path / "link").is_symlink()
    assert "# empty\n" in Path("README.md").read_text(encoding="utf-8")


def test_a_model_card_does_without_a_damaged_summary(trained_run, run_export, tmp_path):
    run = shutil.copytree(trained_run, tmp_path / "run")
    summary = read_json(run / "summary.json") | {"val_loss": "low"}
    (run / "summary.json").write_text(json.dumps(summary), encoding="utf-8")
    assert "wrong value for val_loss" in run_export(run)["printed"]
    card = (tmp_path / "export/README.md").read_text(encoding="utf-8")
    assert "tokens trained on" in card and "validation loss" not in card
