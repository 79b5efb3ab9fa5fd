"""Learning from a teacher on this machine: the loss, the teacher's work, and whole runs."""

import gc
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from torch.nn import functional as F

import gptlab
from gptlab import api
from gptlab.benchmarks.stand_in import standing_in
from gptlab.config.compose import FINETUNE, compose
from gptlab.data.examples.batch import ExampleBatch
from gptlab.errors import Interrupted, UserError
from gptlab.hf.model import HFModel
from gptlab.model_sources.pretrained import PretrainedSource
from gptlab.teaching import scores
from gptlab.teaching.replies import Replies
from gptlab.training.run import fit
from tests.hf.support import (
    CHATML,
    END,
    LLAMA_8B,
    QUICK,
    TURN_END,
    gradient_of,
    make_model,
    make_tokenizer,
    prepared,
    save_base,
    stock_copy,
    write_jsonl,
)
from tests.support import launched, read_json, read_rows, relative_error, signal_at
from tests.teaching.support import last_turn, rows_in


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A teacher that ends its turns after a few random tokens, and students with and without its template."""
    folder, tokenizer = tmp_path_factory.mktemp("teaching"), make_tokenizer(CHATML)
    end = tokenizer.convert_tokens_to_ids(TURN_END)
    teacher = make_model("llama", len(tokenizer), end, hidden_size=32, tie_word_embeddings=False)
    is_a_word = torch.tensor([tokenizer.decode([token]).strip().isalpha() for token in range(len(tokenizer))])
    with torch.no_grad():
        teacher.model.embed_tokens.weight[:, 0] = 3  # a constant channel, which serves as a bias
        teacher.lm_head.weight[:, 0] = torch.where(is_a_word, 0, -2.0)
        teacher.lm_head.weight[end, 0] = 0.25
    for part in (teacher, tokenizer):
        part.save_pretrained(folder / "teacher")
    return {
        "teacher": folder / "teacher",
        "chat": save_base(folder / "chat", tokenizer=tokenizer, end=TURN_END, vocab_size=len(tokenizer)),
        "plain": save_base(folder / "plain", vocab_size=len(tokenizer)),
        "other": save_base(folder / "other", tokenizer=make_tokenizer(size=300)),
    }


@pytest.fixture
def words(models, tmp_path):
    prompts = write_jsonl(
        tmp_path / "prompts.jsonl", ({"prompt": f"Topic {n}{' too' * (n % 3)}"} for n in range(20))
    )
    teaching = [f"finetune.teacher={models['teacher']}", "distill.temperature=1", "distill.max_tokens=100"]
    return [*QUICK, f"base={models['chat']}", f"data.path={prompts}", *teaching, "optim.lr=0.01"]


def data_of(words):
    return prepared("unused", "unused", *words)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("student", "text_weight", "more"),
    [
        ("chat", 0, []),
        ("plain", 0, ["gpu.batch_size=1"]),
        ("chat", 0.3, ["finetune.method=full", "data.packing=false"]),
    ],
    ids=range(3),
)
def test_the_loss_and_its_gradient_are_the_full_kl_where_every_token_is_kept(
    words, models, student, text_weight, more
):
    keys = [f"base={models[student]}", "distill.top_k=1000", f"distill.text_weight={text_weight}"]
    module, datamodule = gptlab.build(*words, *keys, *more)
    for weight in module.model.trained_weights().values():
        weight.data += 0.02 * torch.randn_like(weight)
    data, plain = datamodule.data, stock_copy(module.model.network, models[student])
    batch = module.prepared(ExampleBatch.of(data.train, range(8), first=0))
    loss = sum(module(*part)[0] for part in module.micro_batches(batch))
    loss.backward()

    teacher = transformers.AutoModelForCausalLM.from_pretrained(models["teacher"]).requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(models["teacher"])
    # The plain student ends with another token, and has to learn that one where the teacher has its own.
    ends, order = [tokenizer.convert_tokens_to_ids(TURN_END), data.chat.stop_id], torch.arange(len(tokenizer))
    order[ends] = order[ends[::-1]]
    assert (data.chat.tokenizer.eos_token == END) == (student == "plain")
    expected = 0
    for example in batch.examples:
        answer = example.targets.tolist()
        question = data.chat.template.question_in(tokenizer.decode(example.ids[~example.labelled]))
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True
        )
        p = (
            teacher(torch.tensor([prompt["input_ids"] + answer]))
            .logits[0, -len(answer) - 1 : -1, order]
            .log_softmax(-1)
        )
        q = plain(torch.tensor(example.ids)[None]).logits[0, -len(answer) - 1 : -1].log_softmax(-1)
        kl = F.kl_div(q, p, reduction="sum", log_target=True)
        expected += (1 - text_weight) * kl + text_weight * F.nll_loss(
            q, torch.tensor(answer), reduction="sum"
        )
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-4)
    assert relative_error(gradient_of(module.model.network), gradient_of(plain)) < 1e-3


def test_only_the_text_is_learned_across_vocabularies_and_the_run_says_so(words, models):
    data = data_of([*words, f"base={models['other']}"])
    assert data.scores is None and "different vocabularies" in data.describe().lines["learns"]
    assert "distribution" in data_of(words).describe().lines["learns"]


def test_a_kill_loses_no_finished_answer_and_changes_none(words, tmp_path, monkeypatch):
    saved, scored, put, score = [], [], Replies.put, scores._Scorer.__call__

    def put_and_stop(cache, ask, reply):
        put(cache, ask, reply)
        saved.append(len(reply.text))
        if len(saved) == 7:
            raise KeyboardInterrupt

    def score_and_stop(scorer, places):
        scored.append(len(places))
        if len(scored) == 2:
            raise KeyboardInterrupt
        return score(scorer, places)

    whole = data_of(words)
    monkeypatch.setenv("GPTLAB_CACHE", str(tmp_path / "another"))
    monkeypatch.setattr(Replies, "put", put_and_stop)
    monkeypatch.setattr(scores._Scorer, "__call__", score_and_stop)
    monkeypatch.setattr(scores, "_SCORED_AT_ONCE", 4)
    for _ in range(2):
        with pytest.raises(Interrupted, match="goes on from there"):
            data_of(words)
    (cut_off,) = (tmp_path / "another").rglob("*.scores")
    cut_off.write_bytes(cut_off.read_bytes() + b"half a row")
    data = data_of(words)
    assert len(saved) == 20 and 2 * sum(saved[:7]) < sum(saved[7:14])  # short ones waited for no long one
    assert sum(scored[2:]) == len(data.train) + len(data.val) - 4
    assert data.rows_file.read_bytes() == whole.rows_file.read_bytes()
    for number in range(len(data.train)):
        found, expected = (one.scores.of(number, is_training=True)["logprobs"] for one in (data, whole))
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_the_teacher_is_gone_before_the_student_is_loaded_and_a_sweep_loads_it_once(words, monkeypatch):
    def loaded_teachers():
        return sum(
            type(thing) is HFModel and thing.network.config.hidden_size == 32 for thing in gc.get_objects()
        )

    build, teachers = PretrainedSource.build, []
    monkeypatch.setattr(
        PretrainedSource, "build", lambda *a, **k: teachers.append(loaded_teachers()) or build(*a, **k)
    )
    assert gptlab.build(*words)[0].plan.teacher_seconds > 0
    monkeypatch.setattr("gptlab.teaching.local.load_base", None)
    assert gptlab.build(*words, "lora.rank=2", "train.seed=1")[0].plan.teacher_seconds == 0
    assert teachers == [0, 0]


def test_a_teacher_that_does_not_fit_is_refused_and_a_diagnosis_gives_its_time(words, models, tmp_path):
    large = shutil.copytree(models["teacher"], tmp_path / "large")  # whose weights are never read
    transformers.LlamaConfig(
        **LLAMA_8B, eos_token_id=read_json(large / "config.json")["eos_token_id"]
    ).save_pretrained(large)
    keys = [*(word for word in words if not word.startswith("gpu")), f"finetune.teacher={large}", "gpu=8gb"]
    with pytest.raises(
        UserError, match=r"needs about 1\d\.\d GiB.*With finetune.teacher_quantize=true it needs [56]"
    ):
        api.diagnose(*keys)
    short, long = (
        api.diagnose(*keys, "finetune.teacher_quantize=true", f"distill.max_tokens={n}") for n in (100, 400)
    )
    assert 0 < 2 * short["teacher_seconds"] < long["teacher_seconds"]


def test_rows_that_have_answers_keep_them_and_a_test_split_is_never_sent(words, server, tmp_path):
    path = tmp_path / "some.csv"
    rows = "".join(f"Q{n};{'' if n % 2 else 'Mine'};{'test' if n < 2 else 'train'}\n" for n in range(10))
    path.write_text(f"Question;Answer;Split\n{rows}", encoding="utf-8")
    data = data_of([*words, f"data.path={path}", f"finetune.teacher={server.url}"])
    written = {row["question"]: (row["answer"], row["split"]) for row in rows_in(data.rows_file)}
    assert (
        sorted(map(last_turn, server.requests)) == ["Q3", "Q5", "Q7", "Q9"] and len(data.test.examples) == 1
    )
    assert [written[key] for key in ("Q0", "Q2", "Q3")] == [
        ("Mine", "test"),
        ("Mine", "train"),
        ("About Q3", "train"),
    ]
    assert gptlab.build(*words, f"data.path={path}")[0].record.config.distill.text_weight == 0.5


def test_a_chat_keeps_its_system_prompt_and_only_the_teachers_turn_is_learned(words, server, tmp_path):
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello")]
    chats = (
        {"messages": [{"role": role, "content": text} for role, text in [*turns, ("user", f"Q{n}")]]}
        for n in range(4)
    )
    data = data_of(
        [*words, f"data.path={write_jsonl(tmp_path / 'a.jsonl', chats)}", f"finetune.teacher={server.url}"]
    )
    assert [(turn["role"], turn["content"]) for turn in server.requests[0]["messages"][:3]] == turns
    assert sorted(row["learned"] for row in data.dump()) == [[f"About Q{n}{TURN_END}"] for n in range(4)]


def test_a_checker_picks_the_best_draw_and_a_wrong_one_is_never_learned(words, server, tmp_path):
    drawn = iter(range(100))
    server.reply = lambda _: f"It is {next(drawn) % 4}"
    sums = write_jsonl(tmp_path / "sums.jsonl", ({"question": f"Say {n}", "answer": n} for n in range(6)))
    keys = [*words, f"data.path={sums}", f"finetune.teacher={server.url}", "distill.requests=1"]
    data = data_of([*keys, "finetune.reward=number"])
    assert [row["answer"] for row in rows_in(data.rows_file)] == [f"It is {n}" for n in range(4)]
    assert data.facts.teacher.left_out == {"prompts with no right answer": 2}
    (tmp_path / "check.py").write_text(
        "def score(completions, **_): return [c.count('2') for c in completions]"
    )
    data = data_of([*keys, f"finetune.reward={tmp_path / 'check.py'}:score"])
    assert [row["answer"] for row in rows_in(data.rows_file)] == ["It is 2"] * 6 and len(
        server.requests
    ) == 24


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["finetune.task=dpo"], "does not go with finetune.task=dpo"),
        (["finetune.task=distill", "finetune.teacher=null"], "needs a teacher"),
        (["finetune.teacher=./nowhere"], r"finetune.teacher=\./nowhere does not exist"),
        (["distill.draws=3"], "needs a checker"),
        (["distill.max_tokens=1"], "No row is left.*Raise distill.max_tokens"),
        (["train.max_time=0.001s"], "leaves too little to train"),
        ([f"data.path={Path(__file__).parents[2] / 'docs/tables.md'}"], "give finetune.task=documents"),
    ],
    ids=range(7),
)
def test_what_cannot_work_is_refused_before_a_folder_is_made(words, tmp_path, more, message):
    with pytest.raises(UserError, match=message):
        api.finetune(*words, *more, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_run_nears_its_teacher_and_needs_it_no_more(words, models, tmp_path, monkeypatch):
    teacher = shutil.copytree(models["teacher"], tmp_path / "teacher")
    keys = [*words, f"finetune.teacher={teacher}", "train.max_steps=12", "train.val_every=4"]
    whole = api.finetune(
        *keys, "report=true", f"checkpoint.upload={tmp_path / 'copy'}", out=tmp_path / "whole"
    )
    assert (
        whole["val_teacher_kl"] == pytest.approx(whole["val_loss"])
        and whole["val_loss"] < whole["val_loss_before"] / 2
    )
    assert whole["train_seconds"] > whole["time_split"]["teacher"] == whole["teacher"]["seconds"] > 0
    page = (tmp_path / "whole/report.html").read_text(encoding="utf-8")
    assert "teacher divergence" in page.lower() and "It is closer to its teacher" in page
    text = api.finetune(*keys, "distill.text_weight=1", out=tmp_path / "text")
    assert text["val_teacher_kl"] > whole["val_teacher_kl"]

    fit(launched(compose(FINETUNE, [*keys, f"out={tmp_path / 'stopped'}"])), [lambda _: signal_at(5)])
    shutil.rmtree(teacher)
    monkeypatch.setenv("GPTLAB_CACHE", str(tmp_path / "another"))
    mended = tmp_path / "stopped/teacher_rows.jsonl"
    write_jsonl(mended, (row | {"answer": "Yes"} for row in rows_in(mended)))
    assert api.finetune(f"resume={tmp_path / 'stopped'}", "report=false")["val_loss"] == whole["val_loss"]
    fetched = [f"resume=file://{tmp_path / 'copy'}", "train.max_steps=13", "report=false"]
    assert api.finetune(*fetched, out=tmp_path / "fetched")["steps"] == 13
    assert api.evaluate(f"run={whole['run']}")["teacher_kl"] == pytest.approx(
        whole["val_teacher_kl"], rel=1e-3
    )
    assert "teacher_kl" not in api.evaluate(f"run={whole['run']}", f"data.path={mended}")
    again = prepared(models["chat"], mended)
    assert {text for row in again.dump() for text in row["learned"]} == {f"Yes{TURN_END}"}


@pytest.mark.slow
@pytest.mark.usefixtures("forked_children")
def test_two_ranks_recorded_steps_and_a_teacher_in_4_bits_learn_as_the_plain_run_does(words, tmp_path):
    def losses(name, *more):
        return [
            row["train_loss"] for row in read_rows(api.finetune(*words, *more, out=tmp_path / name)["run"])
        ]

    plain = losses("plain")
    assert losses("ranks", "parallel=ddp", "parallel.devices=2") == pytest.approx(plain, rel=1e-3)
    with standing_in():
        assert losses("recorded", "gpu.cuda_graphs=true") == pytest.approx(plain, rel=1e-3)
    assert read_json(tmp_path / "recorded/summary.json")["fast_paths"]["cuda_graphs"]["used"]
    assert plain != losses("quantized", "finetune.teacher_quantize=true") == pytest.approx(plain, rel=0.5)
