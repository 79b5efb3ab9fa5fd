"""Preference tuning: its losses against TRL's, its reference, and whole runs."""

import copy
import shutil
from dataclasses import replace
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import transformers
import trl
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from trl.experimental import cpo, orpo

import gptlab
from gptlab import api, bench, evaluate, finetune
from gptlab.config.compose import FINETUNE, compose
from gptlab.data.examples.batch import ExampleBatch
from gptlab.hf.model import HFModel
from gptlab.tasks.task_engine import TaskEngine
from gptlab.training.run import fit
from tests.hf.support import (
    QUICK,
    gradient_of,
    loss_and_gradient,
    save_base,
    stock_copy,
    write_jsonl,
    write_preferences,
)
from tests.support import launched, read_json, read_rows, relative_error, sample_text, signal_at


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    folder = tmp_path_factory.mktemp("preferences")
    return {
        task: write_preferences(folder / f"{task}.jsonl", labelled=task == "kto") for task in ("dpo", "kto")
    }


@pytest.fixture
def scorings(monkeypatch, tmp_path):
    """How many items the reference scores each time, starting from an empty cache."""
    monkeypatch.setenv("GPTLAB_CACHE", str(tmp_path / "cache"))
    counts, score = [], TaskEngine.example_logprobs

    def counted(engine, batch):
        if batch.together == 2:  # KTO's estimate of the KL divergence scores single answers
            counts.append(len(batch.examples) // 2)
        return score(engine, batch)

    monkeypatch.setattr(TaskEngine, "example_logprobs", counted)
    return counts


def moved_step(base, path, *words):
    """A module that has moved from its reference, its model before and after, and a batch of all."""
    module, data = gptlab.build(*QUICK, f"base={base}", f"data.path={path}", "train.max_steps=9", *words)
    train, before = data.data.train, copy.deepcopy(module.model.network)
    batch = ExampleBatch.of(train, range(len(train)), first=0)
    module.prepared(batch)
    torch.manual_seed(1)
    for weight in module.model.trained_weights().values():
        weight.data += torch.randn_like(weight) * (0.003 if "finetune.method=full" in words else 0.03)
    return module, before, batch, data.data.chat.tokenizer


def rated(module):
    train = module.engine.data.train
    return [train.rated(number) for number in range(len(train))]


def our_loss_and_gradient(module, batch):
    module.zero_grad()
    loss = sum(module(*part)[0] for part in module.micro_batches(module.prepared(batch))) / batch.sequences
    loss.backward()
    return loss.item(), gradient_of(module.model.network)


def parts(example):
    asked = int(example.labelled.argmax())
    return example.ids[:asked].tolist(), example.ids[asked:].tolist()


def peer(kind, config, models, tokenizer, examples, tmp_path, **settings):
    settings |= {"output_dir": tmp_path, "use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    as_they_are = type("Trainer", (kind,), {"_prepare_dataset": lambda _, dataset, *__: dataset})
    arguments = config(**settings, report_to=[], per_device_train_batch_size=len(examples))
    table = datasets.Dataset.from_list(examples)
    return as_they_are(*models, args=arguments, train_dataset=table, processing_class=tokenizer)


def assert_agrees(module, batch, loss, model, shown=None):
    loss.backward()
    ours, gradient = our_loss_and_gradient(module, batch)
    assert (
        ours == pytest.approx((shown or loss).item(), rel=1e-4)
        and relative_error(gradient, gradient_of(model)) < 1e-4
    )


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("words", "theirs"),
    [
        (["dpo.sft_weight=0"], {}),
        (["dpo.sft_weight=0", "finetune.method=full", "gpu.batch_size=1"], {}),
        (["dpo.sft_weight=0", "dpo.loss=ipo", "data.share_prefix=false"], {"loss_type": ["ipo"]}),
        (
            ["dpo.sft_weight=0.5", "data.packing=false"],
            {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5]},
        ),
    ],
    ids=range(4),
)
def test_dpo_gives_trls_loss_and_gradient(bases, rows, tmp_path, words, theirs):
    module, before, batch, tokenizer = moved_step(bases["llama"], rows["dpo"], "dpo.beta=0.3", *words)
    models = [stock_copy(network, bases["llama"]) for network in (module.model.network, before)]
    examples = [
        {"prompt_ids": parts(good)[0], "chosen_ids": parts(good)[1], "rejected_ids": parts(bad)[1]}
        for good, bad, _ in rated(module)
    ]
    trainer = peer(trl.DPOTrainer, trl.DPOConfig, models, tokenizer, examples, tmp_path, beta=0.3, **theirs)
    loss = trainer.compute_loss(trainer.model, trainer.data_collator(examples))
    trainer.loss_weights = [1, 0][: len(trainer.loss_weights)]  # the likelihood is learned, but not shown
    assert_agrees(
        module, batch, loss, models[0], trainer.compute_loss(trainer.model, trainer.data_collator(examples))
    )


@pytest.mark.parametrize("loss", ["simpo", "orpo"])
def test_the_reference_free_losses_give_trls_loss_and_gradient(bases, rows, tmp_path, loss):
    module, _, batch, tokenizer = moved_step(
        bases["llama"],
        rows["dpo"],
        f"dpo.loss={loss}",
        "gpu.batch_size=2",
        f"dpo.sft_weight={int(loss == 'orpo')}",
    )
    model, texts = (
        stock_copy(module.model.network, bases["llama"]),
        [{"prompt": "a", "chosen": "b", "rejected": "c"}],
    )
    settings = {"max_length": 99, "remove_unused_columns": False}
    if loss == "simpo":
        settings |= {"loss_type": "simpo", "cpo_alpha": 0.0, "beta": 2.0, "simpo_gamma": 0.5}
    kinds = (cpo.CPOTrainer, cpo.CPOConfig) if loss == "simpo" else (orpo.ORPOTrainer, orpo.ORPOConfig)
    trainer = peer(*kinds, [model], tokenizer, texts, tmp_path, **settings)
    inputs = {}
    chosen, rejected, _ = zip(*rated(module), strict=True)
    for side, answers in (("chosen", chosen), ("rejected", rejected)):
        for key, filler, values in (
            ("input_ids", 0, [answer.ids for answer in answers]),
            ("attention_mask", 0, [np.ones_like(answer.ids) for answer in answers]),
            ("labels", -100, [np.where(answer.labelled, answer.ids, -100) for answer in answers]),
        ):
            inputs[f"{side}_{key}"] = torch.nn.utils.rnn.pad_sequence(
                [*map(torch.tensor, values)], True, filler
            )
    expected = trainer.get_batch_loss_metrics(model, inputs)[0]
    if loss == "orpo":  # TRL's likelihood term learns the prompts too, and gptlab's only the answers
        chosen = {key: inputs[f"chosen_{key}"] for key in ("input_ids", "attention_mask", "labels")}
        expected = expected - trainer.concatenated_forward(model, inputs)[4] + model(**chosen).loss
    assert_agrees(module, batch, expected, model)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("size", [1, 8])
def test_kto_gives_trls_loss_and_gradient_in_any_micro_batch(bases, rows, tmp_path, size):
    module, before, batch, tokenizer = moved_step(bases["llama"], rows["kto"], f"gpu.batch_size={size}")
    optimizer = torch.optim.Adam(module.model.trained_weights().values(), 0.01)
    for _ in range(3):  # until the KL term is above zero, where it counts
        loss_and_gradient(module.model, ExampleBatch([row.other for row in rated(module)]), 8)
        optimizer.step()
        optimizer.zero_grad()
    assert module.prepared(batch).example_columns["kl"][0] > 1 and (len(module.micro_batches(batch)) > 8) == (
        size == 1
    )
    models = [stock_copy(network, bases["llama"]) for network in (module.model.network, before)]
    examples = [
        {
            "prompt_ids": parts(answer)[0],
            "completion_ids": parts(answer)[1],
            "KL_completion_ids": parts(other)[1],
            "label": good,
        }
        for answer, other, good in rated(module)
    ]
    weight = module.record.config.dpo.bad_weight
    trainer = peer(
        trl.KTOTrainer, trl.KTOConfig, models, tokenizer, examples, tmp_path, undesirable_weight=weight
    )
    assert 1.5 < weight < 3  # a third of the answers are bad
    assert_agrees(
        module, batch, trainer.compute_loss(trainer.model, trainer.data_collator(examples)), models[0]
    )


def test_a_pairs_prompt_is_computed_once_and_no_micro_batch_splits_a_pair(bases, rows):
    module, _, batch, _ = moved_step(bases["llama"], rows["dpo"], "gpu.batch_size=1")
    batch = module.prepared(batch)
    micro_batches = module.micro_batches(batch)
    assert len(micro_batches) > 4
    assert all({*(pack.owners ^ 1)} == {*pack.owners} for pack, *_ in micro_batches)
    prompts = sum(len(parts(pair.answer)[0]) for pair in rated(module))
    assert sum(pack.ids.numel() for pack, *_ in micro_batches) <= batch.tokens - prompts


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("task", "words"),
    [
        *(("dpo", [f"dpo.loss={loss}"]) for loss in ("ipo", "simpo", "orpo")),
        *((task, [f"finetune.method={method}"]) for task in ("dpo", "kto") for method in ("qlora", "full")),
        ("kto", []),
    ],
    ids=str,
)
def test_each_loss_and_method_learns_the_preference_and_evaluate_agrees(run_finetune, ask, rows, task, words):
    lr = 0.0005 if "finetune.method=full" in words else 0.003
    summary = run_finetune(
        f"data.path={rows[task]}", "train.max_steps=10", f"optim.lr={lr}", "data.val_fraction=0.25", *words
    )
    assert read_json(f"{summary['run']}/run.json")["settled"]["finetune"]["task"] == task
    assert summary["val_loss"] < summary["val_loss_before"] and summary["val_preference_accuracy"] > 0.8
    scored = ask(evaluate, f"run={summary['run']}")
    assert scored["preference_loss"] == pytest.approx(summary["val_loss"], rel=2e-3)
    assert scored["preference_margin"] == pytest.approx(summary["val_preference_margin"], abs=2e-3)


@pytest.mark.slow
def test_a_run_shows_its_rewards_everywhere_and_exports(run_finetune, bases, rows, tmp_path, capsys):
    words = [
        f"base={bases['gpt2']}",
        f"data.path={rows['dpo']}",
        "report=true",
        "train.sample_tokens=4",
        "optim.lr=0.003",
    ]
    run = Path((summary := run_finetune(*words))["run"])
    assert (
        read_rows(run)[0]["train_loss"] == pytest.approx(0.693147, abs=1e-4)
        and summary["val_bits_per_byte"] is None
    )
    assert summary["val_preference_margin"] == pytest.approx(
        summary["val_chosen_reward"] - summary["val_rejected_reward"]
    )
    assert 0 < summary["time_split"]["reference"] < summary["train_seconds"]
    tags = EventAccumulator(str(run / "tensorboard")).Reload().Tags()["scalars"]
    assert {
        f"preference/{answer}_reward/{side}" for answer in ("chosen", "rejected") for side in ("train", "val")
    } < {*tags}
    assert {"rewards.png", "margin.png", "preference-accuracy.png"} < {
        path.name for path in (run / "plots").iterdir()
    }
    assert "towards the better answer in 100%" in capsys.readouterr().out and "forgetting" in summary
    api.export(f"run={run}", f"to={tmp_path / 'model'}")
    assert "tuned on preferences (dpo, lora)" in (tmp_path / "model/README.md").read_text(encoding="utf-8")


def test_long_prompts_leave_a_pairs_plan_the_memory_of_sft(tmp_path):
    base = save_base(
        tmp_path / "base", max_position_embeddings=512, num_hidden_layers=16, intermediate_size=2048
    )
    rows = (
        {"prompt": sample_text(18, n), "chosen": sample_text(6, n), "rejected": "no " * 20} for n in range(30)
    )
    words = [f"base={base}", f"data.path={write_jsonl(tmp_path / 'a.jsonl', rows)}", "gpu=cpu"]
    pairs, single = (api.diagnose(*words, f"finetune.task={task}")["memory"] for task in ("dpo", "sft"))
    assert pairs["activations"] <= single["activations"]


def test_a_bases_own_dropout_is_off_so_that_it_starts_as_its_reference(run_finetune, rows, tmp_path):
    base = save_base(tmp_path / "base", "gpt2", resid_pdrop=0.3, attn_pdrop=0.3)
    summary = run_finetune(f"base={base}", f"data.path={rows['dpo']}")
    assert read_rows(summary["run"])[0]["train_loss"] == pytest.approx(0.693147, abs=1e-4)


@pytest.mark.slow
def test_a_collapse_of_the_chosen_answers_is_said(run_finetune, rows, capsys):
    run_finetune(f"data.path={rows['dpo']}", "optim.lr=0.003")
    assert "collapsed" not in capsys.readouterr().out
    tuned = run_finetune(
        f"data.path={rows['dpo']}", "finetune.task=sft", "train.max_steps=30", "optim.lr=0.02"
    )
    run_finetune(
        f"base={tuned['run']}",
        f"data.path={rows['dpo']}",
        "optim.lr=0.05",
        "dpo.beta=0.001",
        "dpo.sft_weight=0",
    )
    assert "likelihood has collapsed" in capsys.readouterr().out


@pytest.mark.slow
def test_the_reference_is_scored_once_across_epochs_and_sweeps_and_only_where_needed(
    run_finetune, rows, scorings
):
    path = f"data.path={rows['dpo']}"
    run_finetune(path, "dpo.loss=simpo")
    assert scorings == [2]  # for the held-out accuracy
    run_finetune(path, "train.max_steps=1")
    run_finetune(path, "train.max_steps=7")
    run_finetune(path, "train.max_steps=7", "train.seed=3", "lora.rank=2", "dpo.beta=0.5", "dpo.loss=ipo")
    assert scorings == [2, 8, 22]


@pytest.mark.slow
@pytest.mark.parametrize("task", ["dpo", "kto"])
def test_a_resume_is_exact_without_the_cache(run_finetune, bases, rows, scorings, tmp_path, task):
    words = [
        *QUICK,
        f"base={bases['llama']}",
        f"data.path={rows[task]}",
        "train.max_steps=7",
        "train.log_every=2",
    ]
    whole = run_finetune(*words, "optim.lr=0.003")["run"]
    broken = launched(compose(FINETUNE, [*words, "optim.lr=0.003", f"out={tmp_path / 'run'}"]))
    assert fit(broken, [lambda _: signal_at(1)])["status"] == "interrupted"
    shutil.rmtree(tmp_path / "cache")
    scorings.clear()
    assert finetune.main([f"resume={tmp_path / 'run'}"]) == 0 and not scorings
    learned = [
        [{key: row[key] for key in row if key.startswith(("train_", "val_"))} for row in read_rows(run)]
        for run in (whole, tmp_path / "run")
    ]
    assert learned[0] == learned[1]


@pytest.mark.slow
@pytest.mark.parametrize("start", ["lora", "full", "an earlier run"])
def test_the_reference_stays_the_first_model_when_a_run_is_extended(run_finetune, ask, rows, scorings, start):
    words = [f"data.path={rows['dpo']}", "optim.lr=0.003"]
    if start == "an earlier run":
        words.append(f"base={run_finetune(*words, 'finetune.task=sft')['run']}")
    else:
        words.append(f"finetune.method={start}")
    whole, run = (run_finetune(*words, f"train.max_steps={steps}")["run"] for steps in (3, 1))
    assert read_rows(run)[0]["train_loss"] == pytest.approx(0.693147, abs=1e-4)
    summary = api.finetune(f"resume={run}", "train.max_steps=3", "report=false")
    assert scorings == [2, 22, 8, 14]
    early, late = (
        torch.load(f"{folder}/checkpoints/step-00000003.ckpt")["gptlab"]["task"]["reference_scores"]
        for folder in (whole, run)
    )
    torch.testing.assert_close(late, early, rtol=1e-5, atol=0)
    assert ask(evaluate, f"run={run}")["preference_loss"] == pytest.approx(summary["val_loss"], rel=2e-3)


def test_token_logprobs_have_the_same_gradient_with_a_frozen_head_as_with_a_trained_one(bases):
    model, gradients = HFModel(transformers.AutoModelForCausalLM.from_pretrained(bases["llama"])), []
    model.route = replace(model.route, plain_head=True)
    hidden, targets, weights = torch.randn(20, 64, requires_grad=True), torch.arange(20), torch.randn(20)
    for trained in (True, False):
        model.output_weight.requires_grad_(trained)
        gradients += torch.autograd.grad(model.token_logprobs(hidden, targets) @ weights, hidden)
    torch.testing.assert_close(*gradients)


@pytest.mark.cuda
@pytest.mark.parametrize("task", ["dpo", "kto"])
@pytest.mark.parametrize(
    "words", [[], ["gpu.cuda_graphs=true"], ["gpu.precision=fp16"], ["finetune.method=qlora"]]
)
def test_preferences_are_learned_on_a_gpu(run_finetune, rows, task, words):
    usual = [
        "gpu=auto",
        "gpu.precision=auto",
        "train.max_steps=20",
        "optim.lr=0.003",
        "data.val_fraction=0.25",
    ]
    summary = run_finetune(f"data.path={rows[task]}", *usual, *words)
    assert summary["val_loss"] < 0.7 * summary["val_loss_before"] and summary["val_preference_accuracy"] > 0.8


@pytest.mark.slow
@pytest.mark.usefixtures("forked_children")
def test_the_suite_reaches_trls_loss_on_the_same_pairs(tmp_path, ask):
    base = save_base(tmp_path / "base", max_position_embeddings=512)
    # In 16 bits, TRL's loss varies with the micro-batch size that its timing happens to choose.
    words = ["suite=preference", "precision=fp32", f"base={base}", f"out={tmp_path / 'out'}"]
    results = ask(bench, *words)["contestants"]
    assert results["gptlab"]["sequences"] == results["TRL"]["sequences"] == 40
    assert results["gptlab"]["val_loss"] == pytest.approx(results["TRL"]["val_loss"], abs=0.001)
