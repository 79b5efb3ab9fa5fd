"""Training against a checker: its loss against TRL's, whole runs, and how they fail."""

import copy
import json
import shutil
from dataclasses import replace
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import trl
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import gptlab
from gptlab import api, bench, evaluate, finetune
from gptlab.benchmarks.stand_in import standing_in
from gptlab.config.compose import FINETUNE, compose
from gptlab.data.examples.batch import ExampleBatch
from gptlab.errors import UserError
from gptlab.training.run import fit
from tests.hf.support import (
    CHATML,
    QUICK,
    SUBJECTS,
    TURN_END,
    gradient_of,
    make_tokenizer,
    save_base,
    stock_copy,
    write_jsonl,
)
from tests.support import launched, read_json, read_rows, relative_error, signal_at

CHECKERS = """
import os

def vowels(completions, letter, **_):
    return [sum(map(text.count, "aeiou")) / max(1, len(text)) for text in completions]

def short(completion_ids, **_):
    return [-len(ids) / 100 for ids in completion_ids]

def partly_constant(completions, number, **_):
    return [None if n == 1 else 1 if n % 2 else len(text) for text, n in zip(completions, number)]

def constant(completions, **_):
    return [0] * len(completions)

def fails_later(completions, trainer_state, **columns):
    if trainer_state.global_step == 2 and os.environ.get("BROKEN"):
        raise KeyError("age")
    return vowels(completions, **columns)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grpo")
    (folder / "check.py").write_text(CHECKERS, encoding="utf-8")
    rows = ({"prompt": f"{SUBJECTS[n % 5]} sees {n}.", "letter": "a", "number": n} for n in range(20))
    write_jsonl(folder / "prompts.jsonl", rows)
    return folder


@pytest.fixture(scope="module")
def keys(bases, folder):
    def keys(*rewards):
        reward = ",".join(f"{folder / 'check.py'}:{name}" for name in rewards or ["vowels"])
        sizes = ["train.batch_size=4", "grpo.group_size=4", "grpo.max_tokens=8", "optim.lr=0.01"]
        return [
            *QUICK,
            f"base={bases['llama']}",
            f"data.path={folder / 'prompts.jsonl'}",
            f"finetune.reward={reward}",
            *sizes,
        ]

    return keys


@pytest.fixture(scope="module")
def learned(keys, folder):
    """The summary of a finished run with two rewards."""
    words = ["train.max_steps=25", "train.batch_size=8", "train.sample_tokens=8", "report=true"]
    return api.finetune(*keys("vowels", "short"), *words, out=folder / "learned")


def moved(words):
    """A module that has moved from its reference, that reference, and a prepared batch of four prompts."""
    module, data = gptlab.build(*words)
    before = copy.deepcopy(module.model.network)
    torch.manual_seed(1)
    for weight in module.model.trained_weights().values():
        weight.data += torch.randn_like(weight) * (0.003 if "finetune.method=full" in words else 0.03)
    module.counters.step = 1
    numbers = [n for n, row in enumerate(data.data.train_rows) if row.columns["number"] in (0, 1, 2, 3)]
    return module, before, module.prepared(ExampleBatch.of(data.data.train, numbers, first=0))


def loss_and_gradient(module, batch):
    module.zero_grad()
    loss = sum(module(*part)[0] for part in module.micro_batches(batch)) / batch.loss_terms
    loss.backward()
    return loss.item(), gradient_of(module.model.network)


def padded(rows, side):
    return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, 0, side)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("words", "theirs"),
    [
        (["grpo.beta=0.3", "grpo.temperature=0.7"], {"beta": 0.3, "temperature": 0.7}),
        (["gpu.batch_size=1"], {}),
        (["finetune.method=full", "grpo.beta=0.1", "data.packing=false"], {"beta": 0.1}),
    ],
    ids=range(3),
)
def test_the_loss_and_its_gradient_are_trls(keys, bases, tmp_path, words, theirs):
    module, before, batch = moved([*keys(), *words])
    model, reference = (stock_copy(network, bases["llama"]) for network in (module.model.network, before))
    answers = [example.targets for example in batch.examples]
    # Every other answer ends early, so that the advantages do not cancel out.
    lengths = [len(answer) // (1 + number % 2) or 1 for number, answer in enumerate(answers)]
    examples = [
        example._replace(
            ids=example.ids[: (end := len(example.ids) - len(answer) + length)],
            labelled=example.labelled[:end],
        )
        for example, answer, length in zip(batch.examples, answers, lengths, strict=True)
    ]
    columns = {
        name: [a[:n] for a, n in zip(arrays, lengths, strict=True)] for name, arrays in batch.columns.items()
    }
    batch = replace(batch, examples=examples, columns=columns, mean_over=sum(lengths))
    prompts = [example.ids[~example.labelled] for example in examples]
    settings = {
        "per_device_train_batch_size": 16,
        "num_generations": 4,
        "scale_rewards": "none",
        "report_to": [],
    }
    settings |= {"output_dir": tmp_path, "use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    trainer = trl.GRPOTrainer(
        model,
        lambda completions, **_: [0.0] * len(completions),
        trl.GRPOConfig(**settings, **theirs),
        train_dataset=datasets.Dataset.from_list([{"prompt": "a"}] * 4),
        processing_class=module.engine.data.chat.tokenizer,
    )
    trainer.current_gradient_accumulation_steps = 1
    inputs = {
        "prompt_ids": padded(prompts, "left"),
        "prompt_mask": padded(map(np.ones_like, prompts), "left"),
        "completion_ids": padded([example.targets for example in examples], "right"),
        "completion_mask": padded([np.ones_like(example.targets) for example in examples], "right"),
        "advantages": torch.tensor([column[0] for column in columns["advantage"]]).float(),
        "num_items_in_batch": torch.tensor(sum(lengths)),
    }
    ids, mask = (
        torch.cat([inputs[f"prompt_{key}"], inputs[f"completion_{key}"]], 1) for key in ("ids", "mask")
    )
    with torch.no_grad():
        logits = reference(input_ids=ids, attention_mask=mask).logits[:, -max(lengths) - 1 : -1]
        logprobs = (logits / theirs.get("temperature", 1)).log_softmax(-1)
        inputs["ref_per_token_logps"] = logprobs.gather(2, inputs["completion_ids"][..., None])[..., 0]
    expected = trainer.compute_loss(trainer.model.train(), inputs)
    expected.backward()
    loss, gradient = loss_and_gradient(module, batch)
    assert len(examples) >= 12 and loss == pytest.approx(expected.item(), rel=1e-4)
    assert relative_error(gradient, gradient_of(model)) < 1e-4


def test_advantages_are_centred_and_groups_with_one_reward_or_none_are_not_computed(keys):
    module, _, batch = moved([*keys("partly_constant"), "data.val_fraction=0"])
    assert len(batch.examples) == 8 and batch.figures["no_signal_share"] == (2, 4)
    advantages = np.array([column[0] for column in batch.columns["advantage"]]).reshape(2, 4)
    decode = module.engine.data.prompter().decode
    rewards = np.array(
        [len(decode(example.targets.tolist(), special=False)) for example in batch.examples]
    ).reshape(2, 4)
    np.testing.assert_allclose(advantages, rewards - rewards.mean(1, keepdims=True))
    assert batch.figures["reward"] == (rewards.sum() + 4, 12)  # the group that got None counts nowhere
    computed = sum(pack.ids.numel() for (pack,) in module.micro_batches(batch))
    prompts = sum((~example.labelled).sum() for example in batch.examples[::4])
    assert computed <= prompts + sum(len(example.targets) for example in batch.examples) < batch.tokens / 2


def test_a_sampler_that_differs_is_corrected_for_up_to_a_limit(keys):
    module, _, batch = moved(keys())
    plain = loss_and_gradient(module, batch)[1]
    for shift, weight in ((np.log(2), 0.5), (-5.0, 2.0)):
        shifted = batch.with_columns(
            sampler_logprob=[column + shift for column in batch.columns["sampler_logprob"]]
        )
        assert relative_error(loss_and_gradient(module, shifted)[1], weight * plain) < 1e-4


@pytest.mark.slow
def test_a_run_raises_its_reward_and_shows_that_everywhere(learned):
    run, rows = Path(learned["run"]), read_rows(learned["run"])
    assert (
        learned["val_reward"] > learned["val_reward_before"] + 0.1
        and rows[-1]["reward"] > rows[0]["reward"] + 0.1
    )
    assert (
        learned["val_loss"] == pytest.approx(-learned["val_reward"]) and learned["val_bits_per_byte"] is None
    )
    assert rows[0]["reward"] == pytest.approx(rows[0]["train_reward_vowels"] + rows[0]["train_reward_short"])
    assert learned["time_split"]["generation"] > 0 and learned["forgetting"] > 0
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    shown = ("reward", "reward_short", "answer_tokens", "cut_share", "no_signal_share")
    assert {f"checker/{name}/train" for name in shown} <= {*events.Tags()["scalars"]}
    assert b"Worst answer" in events.Tensors("sample/text_summary")[0].tensor_proto.string_val[0]
    page = (run / "report.html").read_text(encoding="utf-8")
    assert "Its reward on the held-out rows went from" in page and "Best answer" in page
    assert read_json(run / "run.json")["settled"]["finetune"]["task"] == "grpo"


@pytest.mark.slow
def test_evaluate_scores_a_run_or_any_model_with_a_checker(learned, ask, bases, folder, tmp_path):
    scores = ask(evaluate, f"run={learned['run']}", f"to={tmp_path / 'checked.jsonl'}")
    assert (scores["reward"], scores["base_reward"]) == pytest.approx(
        (learned["val_reward"], learned["val_reward_before"])
    )
    written = [*map(json.loads, (tmp_path / "checked.jsonl").read_text(encoding="utf-8").splitlines())]
    assert (
        np.mean([row["reward"] for row in written]) == pytest.approx(scores["reward"])
        and "number" in written[0]
    )
    words = [
        f"data.path={folder / 'prompts.jsonl'}",
        f"finetune.reward={folder / 'check.py'}:vowels",
        "grpo.max_tokens=8",
    ]
    tuned, base = (
        ask(evaluate, f"run={learned['run']}", *words),
        ask(evaluate, f"base={bases['llama']}", *words),
    )
    assert tuned["rows"] == 20 and tuned["reward"] > tuned["base_reward"] == base["reward"]


@pytest.mark.slow
def test_a_run_exports_as_a_greedy_model_and_can_be_trained_on(learned, keys, tmp_path):
    assert api.export(f"run={learned['run']}", f"to={tmp_path / 'model'}")["temperature"] == 0
    assert "against a checker (grpo, lora)" in (tmp_path / "model/README.md").read_text(encoding="utf-8")
    words = [f"base={learned['run']}", "grpo.beta=0.1", "train.max_steps=2"]
    again = api.finetune(*keys("vowels", "short"), *words, out=tmp_path / "again")
    assert again["val_reward_before"] == pytest.approx(learned["val_reward"])


@pytest.mark.slow
def test_a_sent_runs_checker_runs_only_with_trust(learned, tmp_path, capsys):
    sent = shutil.copytree(learned["run"], tmp_path / "sent")
    for verb, word in (
        (finetune, f"resume={sent}"),
        (evaluate, f"run={sent}"),
        (finetune, str(sent / "config.yaml")),
    ):
        assert verb.main([word]) == 2 and "trust=true" in capsys.readouterr().err
    assert evaluate.main([f"run={sent}", "trust=true"]) == 0


def weights_of(run):
    return torch.load(f"{run}/checkpoints/step-00000004.ckpt", weights_only=True)["state_dict"]


@pytest.mark.slow
def test_a_stopped_run_and_one_whose_checker_failed_resume_to_the_same_weights(keys, tmp_path, monkeypatch):
    words = [*keys("fails_later"), "train.val_every=3"]
    whole = api.finetune(*words, out=tmp_path / "whole")
    fit(launched(compose(FINETUNE, [*words, f"out={tmp_path / 'stopped'}"])), [lambda _: signal_at(1)])
    monkeypatch.setenv("BROKEN", "1")
    with pytest.raises(UserError, match=r"raised KeyError at check.py.*prompts.jsonl, line.*saved at step 2"):
        api.finetune(*words, out=tmp_path / "failed")
    monkeypatch.delenv("BROKEN")
    for run in (tmp_path / "stopped", tmp_path / "failed"):
        resumed = api.finetune(f"resume={run}", "report=false")
        torch.testing.assert_close(weights_of(run), weights_of(whole["run"]), rtol=0, atol=0)
        assert [row["reward"] for row in read_rows(run)] == [row["reward"] for row in read_rows(whole["run"])]
        assert resumed["val_reward_before"] == whole["val_reward_before"]


@pytest.mark.slow
def test_a_run_with_no_signal_stops_and_says_why(keys, tmp_path):
    with pytest.raises(UserError, match=r"no signal: for each of its first 16 prompts.*cut at 8 tokens"):
        api.finetune(*keys("constant"), "train.max_steps=30", out=tmp_path / "run")


@pytest.mark.slow
@pytest.mark.usefixtures("forked_children")
def test_two_ranks_recorded_steps_and_4_bits_learn_as_one_plain_process_does(keys, tmp_path):
    def rewards(name, *words):
        return [
            row["reward"]
            for row in read_rows(
                api.finetune(*keys(), "train.max_steps=3", *words, out=tmp_path / name)["run"]
            )
        ]

    plain = rewards("plain", "grpo.beta=0.1")
    assert rewards("ranks", "grpo.beta=0.1", "parallel=ddp", "parallel.devices=2") == pytest.approx(plain)
    with standing_in():
        assert rewards("recorded", "grpo.beta=0.1", "gpu.cuda_graphs=true") == pytest.approx(plain)
    assert read_json(tmp_path / "recorded/summary.json")["fast_paths"]["cuda_graphs"]["used"]
    assert len(set(rewards("quantized", "finetune.method=qlora"))) == 3


def test_a_test_split_is_never_trained_on_and_the_plan_counts_the_kv_cache(keys, tmp_path):
    rows = [{"question": f"Say {n}.", "answer": n, "split": "test" if n < 5 else "train"} for n in range(25)]
    words = [*keys(), f"data.path={write_jsonl(tmp_path / 'a.jsonl', rows)}", "finetune.reward=number"]
    data = gptlab.build(*words)[1].data
    assert sorted(row.columns["answer"] for row in [*data.train_rows, *data.val_rows]) == list(range(5, 25))
    few, many = (api.diagnose(*words, f"grpo.parallel_answers={rows}")["memory_bytes"] for rows in (1, 1001))
    assert many - few >= 1000 * data.seq_len * 2 * 2 * 32 * 4  # layers, keys and values, their width, fp32


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["finetune.task=sft", "finetune.answer_field=letter"], "does not go with this run's task"),
        (["finetune.memorize=true"], "memorize does not go with finetune.reward"),
        (["finetune.reward=null", "finetune.task=grpo"], "needs a checker"),
        (["finetune.reward=match"], "needs an answer in each row"),
    ],
    ids=range(4),
)
def test_keys_that_do_not_go_together_are_refused_before_a_folder_is_made(keys, tmp_path, words, message):
    with pytest.raises(UserError, match=message):
        api.finetune(*keys(), *words, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.usefixtures("forked_children")
def test_the_suite_times_both_trainers_on_the_same_steps(ask, tmp_path, monkeypatch):
    monkeypatch.setattr("gptlab.benchmarks.grpo.MOST_LEARNING_STEPS", 1)
    monkeypatch.setattr("gptlab.benchmarks.grpo.ANSWER_TOKENS", 4)
    base = save_base(tmp_path / "base", tokenizer=make_tokenizer(CHATML), end=TURN_END)
    tables = ask(bench, "suite=grpo", "precision=fp32", f"base={base}", f"out={tmp_path / 'bench'}")["tables"]
    assert [row["steps"] for row in tables["random rewards"].values()] == [2, 2]
    assert [row["reward"] for row in tables["to a reward of 0.9"].values()] == [0, 0]  # no JSON comes
