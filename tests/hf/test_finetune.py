import json
import shutil
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from lightning.pytorch import Callback
from torch.utils.data import DataLoader

import gptlab
from gptlab import bench, diagnose, evaluate, finetune, generate, train
from gptlab.benchmarks import finetune as suite
from gptlab.benchmarks.faults import outcome
from gptlab.config.compose import FINETUNE, compose
from gptlab.inference.api import load_run
from gptlab.model_sources.bases import find_base
from gptlab.runs.folder import RunFolder
from gptlab.training import datamodule
from gptlab.training.run import fit
from tests.hf.support import CHATML, END, QUICK, make_model, make_tokenizer, save_base, write_jsonl
from tests.hf.test_families import LINEAR
from tests.support import At, launched, read_json, read_rows, sample_text, signal_at


@pytest.fixture
def tune_with(tmp_path, bases, pairs):
    def tune_with(callback, *words):
        command = [*QUICK, f"base={bases['llama']}", f"data.path={pairs}", f"out={tmp_path / 'run'}", *words]
        return fit(launched(compose(FINETUNE, command)), [lambda _: callback])

    return tune_with


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("family", "method"),
    [("llama", "lora"), ("qwen3", "lora"), ("gpt2", "lora"), ("llama", "qlora"), ("gpt2", "full")],
)
def test_a_fine_tune_learns_and_stock_tools_load_its_result(run_finetune, bases, ask, family, method):
    words = [f"base={bases[family]}", f"finetune.method={method}", "train.max_steps=12", "optim.lr=0.005"]
    summary = run_finetune(*words, "train.val_every=2")
    assert summary["val_loss"] < summary["val_loss_before"] - 0.3
    assert ask(evaluate, f"run={summary['run']}")["loss"] == pytest.approx(summary["val_loss"], rel=1e-3)

    loader = transformers.AutoModelForCausalLM if method == "full" else peft.AutoPeftModelForCausalLM
    model, tokenizer = (
        loader.from_pretrained(summary["result"]),
        transformers.AutoTokenizer.from_pretrained(summary["result"]),
    )
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Who?"}], add_generation_prompt=True, return_tensors="pt"
    )["input_ids"]
    ours = load_run(RunFolder(Path(summary["run"])))
    assert prompt[0].tolist() == ours.prompter.chat.prompt_ids("Who?", raw=False)
    if method != "qlora":  # whose adapter was made for the base in 4 bits
        assert torch.allclose(model(input_ids=prompt).logits, ours.logits(prompt), atol=1e-4)
        greedy = ask(generate, f"run={summary['run']}", "prompt=Who?", "temperature=0", "max_tokens=5")[
            "token_ids"
        ]
        assert (
            model.generate(input_ids=prompt, max_new_tokens=5)[0, prompt.size(1) :].tolist()[: len(greedy)]
            == greedy
        )


def test_a_run_shows_its_data_before_and_its_answers_after(run_finetune, capsys):
    summary = run_finetune("train.sample_tokens=4")
    printed = capsys.readouterr().out
    assert all(
        part in printed
        for part in ("pairs (question, answer)", f"{END}»", "cut: 0, dropped: 0", "the base", "tuned")
    )
    assert len(summary["answers_before"]) == len(summary["answers"]) == 2


@pytest.mark.slow
def test_the_size_of_the_passes_changes_nothing_that_is_learned(run_finetune):
    runs = [
        run_finetune(*words)
        for words in ([], ["gpu.batch_size=1", "gpu.recompute=true"], ["data.packing=false"])
    ]
    losses = [
        [row["train_loss"] for row in read_rows(run["run"])] + [run["val_loss"], run["tokens"]]
        for run in runs
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4) and losses[0] == pytest.approx(losses[2], rel=1e-4)


def test_steps_run_in_train_mode_before_and_after_validation_and_4_bit_gradients_flow(tune_with):
    def look(module):
        first = next(
            weight for name, weight in module.named_parameters() if "layers.0" in name and "lora_B" in name
        )
        seen.append(all(layer.training for layer in module.model.modules()) and bool(first.grad.any()))

    seen = []
    tune_with(At([1, 2, 3], look), "train.val_every=1", "finetune.method=qlora")
    assert seen == [True] * 3


@pytest.mark.slow
def test_an_interrupted_fine_tune_ends_as_the_unbroken_one(tune_with, run_finetune, tmp_path):
    words = ["train.max_steps=8", "lora.dropout=0.1", "train.val_every=3", "train.sample_tokens=3"]
    assert tune_with(signal_at(5), *words)["status"] == "interrupted"
    assert finetune.main([f"resume={tmp_path / 'run'}", "lora.rank=8"]) == 2
    assert finetune.main([f"resume={tmp_path / 'run'}"]) == 0
    assert outcome(RunFolder(tmp_path / "run")) == outcome(RunFolder(Path(run_finetune(*words)["run"])))
    assert (tmp_path / "run/adapter/adapter_model.safetensors").exists()


def test_early_stopping_ends_the_run_and_hands_back_the_best(tune_with, ask):
    class Spoil(Callback):
        def on_train_batch_start(self, trainer, module, *_):
            for weight in module.model.state_dict().values() if module.counters.step >= 2 else ():
                weight.add_(0.1)

    summary = tune_with(Spoil(), "train.max_steps=50", "train.val_every=1", "train.patience=2")
    assert (summary["status"], summary["result_weights"]) == ("finished", "best")
    assert summary["steps"] == summary["best_step"] + 2 < 50
    result, latest = (
        ask(evaluate, f"run={summary['run']}", *words)["loss"] for words in ([], ["weights=latest"])
    )
    assert result == pytest.approx(summary["val_loss"]) and latest == pytest.approx(
        summary["latest_val_loss"]
    )
    assert result < latest


@pytest.mark.slow
def test_a_fine_tune_that_got_worse_is_shown_and_continued_from_its_best(tune_with, run_finetune, ask):
    class Spoil(Callback):
        def on_train_batch_start(self, trainer, module, *_):
            for weight in module.model.state_dict().values() if module.counters.step == 3 else ():
                weight.add_(0.3)

    first = tune_with(Spoil(), "train.val_every=1", "train.sample_tokens=4", "train.sample_prompt=Who?")
    said = ask(generate, f"run={first['run']}", "prompt=Who?", "temperature=0", "max_tokens=4")
    assert first["result_step"] < 4 and first["answers"][0]["text"] == said["text"]
    for words, key in (([], "val_loss"), (["weights=latest"], "latest_val_loss")):
        second = run_finetune(f"base={first['run']}", *words)
        assert second["val_loss_before"] == pytest.approx(first[key], rel=1e-4)


def test_a_short_raw_text_gets_enough_steps_to_adapt(bases, text_file):
    made = gptlab.build(f"base={bases['llama']}", f"data.path={text_file}", "gpu=cpu")[0].plan
    assert made.length.max_steps >= 32


def test_activations_that_overflow_fp16_fall_back_to_a_wider_type(run_finetune, bases, tmp_path, capsys):
    base, model = shutil.copytree(bases["llama"], tmp_path / "base"), make_model("llama")
    for name, weight in model.named_parameters():
        weight.data *= 1000 if "mlp" in name else 1
    model.save_pretrained(base)
    summary = run_finetune(f"base={base}", "gpu.precision=fp16", "train.max_steps=1")
    assert "overflow fp16" in capsys.readouterr().err and summary["skipped_steps"] == 0
    assert read_json(f"{summary['run']}/plan.json")["precision"] != "fp16"


def test_the_stop_token_that_was_taught_is_the_one_exported(run_finetune, tmp_path):
    result = run_finetune(f"base={save_base(tmp_path / 'base', tokenizer=make_tokenizer(CHATML))}")["result"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(result)
    assert tokenizer.eos_token == END and "im_end" not in tokenizer.chat_template
    assert transformers.GenerationConfig.from_pretrained(result).eos_token_id == tokenizer.eos_token_id


@pytest.mark.parametrize(
    "words",
    [
        ["data.tokenizer=char", "model.n_kv_head=1"],
        ["data.tokenizer=byte", "model.arch=gpt2"],
        ["data.tokenizer=bpe", "model.qk_norm=false"],
    ],
)
def test_a_gptlab_run_is_the_same_function_as_a_base(run_train, words):
    run = run_train(*words)["run"]
    base, ours, text = find_base(run), load_run(RunFolder(Path(run))), sample_text(2)[:28]
    ids = base.tokenizer()(text, return_tensors="pt")["input_ids"]
    assert (
        ids[0].tolist() == ours.prompter.tokenizer.encode(text).tolist()
        and base.tokenizer().decode(ids[0]) == text
    )
    logits = transformers.AutoModelForCausalLM.from_pretrained(base.place)(ids).logits
    assert torch.allclose(logits, ours.model.logits(ours.model(ids)), atol=1e-4)


@pytest.mark.slow
def test_a_run_tuned_from_a_run_outlives_it_and_is_a_base_in_turn(run_train, run_finetune, ask):
    source = run_train("data.tokenizer=bpe", "train.seq_len=128")["run"]
    first = run_finetune(f"base={source}", "optim.lr=0.01")
    shutil.rmtree(source)
    assert ask(generate, f"run={first['run']}", "prompt=Who?", "max_tokens=3", "temperature=0")["stop"]
    second = run_finetune(f"base={first['run']}")  # merged, with its embeddings still tied
    assert second["val_loss_before"] == pytest.approx(first["val_loss"], rel=1e-4)


def test_a_char_base_names_what_it_lacks_and_a_changed_base_is_noticed(
    trained_run, run_finetune, bases, tmp_path, capsys
):
    run_finetune(f"base={trained_run}", status=2)
    assert "line 1: the base's tokenizer has no '0'" in capsys.readouterr().err
    run = run_finetune(f"base={shutil.copytree(bases['llama'], tmp_path / 'base')}")["run"]
    make_model("llama", initializer_range=0.2).save_pretrained(tmp_path / "base")
    assert generate.main([f"run={run}"]) == 2 and "have changed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["base=null"], "needs a model to start from"),
        (["base=/no/such/model"], "does not exist"),
        (["data.path=null"], "data.path or data.hub"),
        (["lora.targets=q_prog"], "Did you mean q_proj?"),
        (["optim=muon"], "optim=adamw"),
        (["train.seq_len=512"], "256 or less"),
        (["gpu.memory_gb=0.1"], "is available"),
    ],
)
def test_a_mistake_is_one_message_and_leaves_nothing_behind(run_finetune, tmp_path, capsys, words, message):
    run_finetune(*words, status=2)
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not list(tmp_path.iterdir())


def test_without_the_extra_the_message_has_the_install_command(run_finetune, bases, monkeypatch, capsys):
    assert train.main([f"base={bases['llama']}"]) == 2 and "finetune" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "peft", None)
    run_finetune(status=2)
    assert 'pip install ".[finetune]"' in capsys.readouterr().err


def test_a_tinyllama_is_planned_from_its_config_alone_and_fits_an_rtx2080ti_in_fp16(tmp_path, ask):
    transformers.LlamaConfig(**suite.TINYLLAMA).save_pretrained(tmp_path)
    found = ask(diagnose, f"base={tmp_path}", "gpu=rtx2080ti")
    assert (found["fits"], found["precision"], found["recompute"]) == (True, "fp16", False)
    assert found["parameters"] == 1_100_048_384 and found["memory_bytes"] < 10 * 2**30
    refused = ask(diagnose, f"base={tmp_path}", "gpu=rtx4060", "finetune.method=full")
    assert not refused["fits"] and "finetune.method=lora" in refused["reasons"][0]


def test_evaluate_scores_a_pretrained_run_whatever_the_batch_size(trained_run, tmp_path, ask):
    summary = read_json(trained_run / "summary.json")
    for size in (1, 7):
        score = ask(evaluate, f"run={trained_run}", f"gpu.batch_size={size}")
        assert [score["loss"], score["bits_per_byte"]] == pytest.approx(
            [summary["val_loss"], summary["val_bits_per_byte"]], rel=1e-5
        )
    (tmp_path / "other.txt").write_text("The cat sees", encoding="utf-8")
    assert ask(evaluate, f"run={trained_run}", f"data.path={tmp_path / 'other.txt'}")["tokens"] == 11


def test_evaluate_scores_all_of_other_examples(run_finetune, pairs, ask):
    run = run_finetune()["run"]
    assert (
        ask(evaluate, f"run={run}", f"data.path={pairs}")["tokens"]
        > 5 * ask(evaluate, f"run={run}")["tokens"]
    )


@pytest.mark.slow
@pytest.mark.parametrize("base", ["HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2"])
def test_by_default_a_base_model_learns_a_form_from_a_hundred_examples_and_stops(tmp_path, ask, base):
    rows = ({"question": f"Say {n}.", "answer": f"Number {n}, over."} for n in range(100))
    ask(
        finetune,
        f"base={base}",
        f"data.path={write_jsonl(tmp_path / 'a.jsonl', rows)}",
        f"out={tmp_path / 'run'}",
        "train.sample_tokens=8",
    )
    assert len(json.loads((tmp_path / "run/run.json").read_bytes())["base"]["revision"]) == 40  # a commit
    answer = ask(generate, f"run={tmp_path / 'run'}", "prompt=Say 123.", "temperature=0")
    assert (
        answer["stop"] == "eos"
        and answer["text"].startswith("Number ")
        and answer["text"].endswith(", over.")
    )


@pytest.mark.slow
@pytest.mark.usefixtures("forked_children")
def test_a_sweep_over_ranks_runs_each_job(bases, pairs, tmp_path, ask):
    jobs = ask(
        finetune,
        "-m",
        *QUICK[:-1],
        f"base={bases['llama']}",
        f"data.path={pairs}",
        f"out={tmp_path}",
        "lora.rank=2,4",
    )["jobs"]
    assert [(job["lora.rank"], job["status"]) for job in jobs] == [("2", "finished"), ("4", "finished")]


@pytest.mark.slow
@pytest.mark.usefixtures("forked_children")
@pytest.mark.parametrize("hybrid", [False, True], ids=["llama", "hybrid"])
def test_the_suite_reaches_trainers_loss_on_the_same_examples(tmp_path, ask, monkeypatch, hybrid):
    monkeypatch.setattr(suite, "_PLAIN_EXAMPLES", 44)
    monkeypatch.setattr(suite, "_PROMPTED_EXAMPLES", 26)
    tiny = {
        "vocab_size": 320,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "head_dim": 16,
    }
    monkeypatch.setattr(suite, "QWEN3_5", suite.QWEN3_5 | tiny | LINEAR)
    base = suite.RANDOM_HYBRID if hybrid else save_base(tmp_path / "base", max_position_embeddings=512)
    results = ask(bench, "suite=finetune", f"base={base}", f"out={tmp_path / 'out'}")
    assert results["contestants"].keys() >= {"TRL", "gptlab", "Trainer"}
    assert ("Trainer, packed" in results["contestants"]) != hybrid
    for rows in results["tables"].values():
        for row in rows.values():
            assert row["sequences"] == rows["gptlab"]["sequences"]
            assert row["val_loss"] == pytest.approx(rows["gptlab"]["val_loss"], rel=0.02)


@pytest.mark.cuda
@pytest.mark.parametrize("method", ["lora", "qlora", "full"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_fine_tune_learns_on_a_gpu(run_finetune, ask, method, precision):
    words = ["gpu=auto", f"gpu.precision={precision}", f"finetune.method={method}", "train.max_steps=30"]
    summary = run_finetune(*words, "optim.lr=0.005", "train.sample_tokens=4")
    assert summary["val_loss"] < summary["val_loss_before"] - 0.3
    assert ask(evaluate, f"run={summary['run']}")["loss"] == pytest.approx(summary["val_loss"], rel=0.05)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([], (0, False, False, 5)),
        (["data.workers=2", "data.preload=true", "data.drop_last=true"], (2, True, True, 4)),
    ],
)
def test_the_loaders_keys_are_obeyed_and_change_no_step(run_finetune, monkeypatch, words, expected):
    made, one_epoch = (
        [],
        ["train.max_steps=null", "train.epochs=1", "train.log_every=1", "optim.schedule=constant"],
    )
    monkeypatch.setattr(datamodule, "DataLoader", lambda *a, **k: made.append(DataLoader(*a, **k)) or made[0])
    summary = run_finetune(*one_epoch, "optim.warmup=1", *words)
    held = not isinstance(made[0].dataset._examples._stored, np.memmap)
    drop_last = read_json(f"{summary['run']}/run.json")["settled"]["data"]["drop_last"]
    assert (made[0].num_workers, held, drop_last, summary["steps"]) == expected
    monkeypatch.undo()
    plain = read_rows(run_finetune(*one_epoch, "optim.warmup=1")["run"])
    assert [row["train_loss"] for row in read_rows(summary["run"])] == [
        r["train_loss"] for r in plain[: expected[3]]
    ]
