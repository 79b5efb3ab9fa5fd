"""A table in, a table out: `finetune` with a test split, `evaluate to=` and `generate to=`."""

import csv
import json
import math
import shutil
import tracemalloc
from pathlib import Path

import openpyxl
import peft
import pytest
import torch
import transformers
from pyarrow import parquet

from gptlab import api
from gptlab.config.schema import DataConfig, FinetuningConfig
from gptlab.data.chat.conversations import Conversation, Turn
from gptlab.data.prompt_table import PromptRow, PromptTable
from gptlab.engine.generation import Completion, Sampling, TextModel
from gptlab.errors import Interrupted, UserError
from gptlab.inference import verdict
from gptlab.inference.answer_form import AnswerForm
from gptlab.inference.saved_answers import folder_for, saved_answers
from gptlab.inference.tables import Answerer, fill_table, free_names, trained_form
from gptlab.runs.folder import RunFolder
from tests.data.support import save_table
from tests.hf.support import (
    CHATML,
    QUICK,
    TEMPLATES,
    TURN_END,
    make_tokenizer,
    prepared,
    save_base,
    write_preferences,
)
from tests.support import TINY

KINDS = {"cat": ("pet", "4"), "moon": ("sky", "")}
FIELDS = ("finetune.prompt_field=note", "finetune.answer_field=kind,legs")
ADDED = ["kind", "legs", "confidence", "problem"]


def note(number):
    word = list(KINDS)[number % 2]
    return {"note": f"{number // 2:02d} {word} {word} {word}", "kind": KINDS[word][0], "legs": KINDS[word][1]}


TRAINING = [note(number) for number in range(60) if number not in (30, 31)]
# A copy of a training row, a training prompt with another answer, two new rows, and one with no answer.
TEST = [note(0), note(1) | {"kind": "pet"}, note(30), note(31), note(32) | {"kind": "", "legs": ""}]
NEW = [{"ticket": f"00{number}", "note": note(number)["note"]} for number in range(6)]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables") / "base"
    return save_base(folder, tokenizer=make_tokenizer(CHATML), end=TURN_END, initializer_range=0.2)


@pytest.fixture(scope="module")
def words(base):
    return [*QUICK, *FIELDS, f"base={base}", f"data.path={save_table(base.parent / 'train.csv', TRAINING)}"]


@pytest.fixture(scope="module")
def summary(base, words):
    test = save_table(base.parent / "test.csv", [{"id": n} | row for n, row in enumerate(TEST)])
    length = ["train.max_steps=60", "train.val_every=0", "train.sample_tokens=64", "optim.lr=0.005"]
    keys = [*words, *length, "lora.rank=16", "data.val_fraction=0.18", f"data.test_path={test}"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(verdict, "MOST_STORED", 3)
        return api.finetune(*keys, out=base.parent / "run")


@pytest.fixture
def fill(summary, tmp_path):
    def fill(rows=NEW, *, source="new.csv", to="filled.jsonl", **keys):
        path = save_table(tmp_path / source, rows)
        return api.generate({"run": summary["run"], "data.path": path, "to": tmp_path / to, **keys})

    return fill


def read_table(path):
    path = Path(path)
    if path.suffix == ".parquet":
        return parquet.read_table(path).to_pylist()
    if path.suffix == ".xlsx":
        header, *rows = openpyxl.load_workbook(path).active.values
        return [dict(zip(header, row, strict=True)) for row in rows]
    with path.open(encoding="utf-8", newline="") as file:
        if path.suffix == ".jsonl":
            return [json.loads(line) for line in file]
        return [{name: cell or None for name, cell in row.items()} for row in csv.DictReader(file)]


def test_the_test_split_is_scored_whole_and_kept_out_of_training(summary):
    test, held_out = summary["verdict"]["test"], summary["verdict"]["held_out"]
    assert (summary["test_match"], test["right"], test["count"], test["seen_in_training"]) == (0.75, 3, 4, 1)
    assert {name: field["right"] for name, field in test["fields"].items()} == {"kind": 3, "legs": 4}
    assert test["fields"]["kind"]["confusions"] == [{"expected": "pet", "answer": "sky", "count": 1}]
    assert [row["match"] for row in test["answers"]] == [True, False, True]  # of those that are stored
    assert (summary["val_match"], held_out["count"], held_out["total"]) == (1, 10, 10)
    assert summary["verdict"]["examples"] + held_out["total"] == len(TRAINING) - 1


def test_a_test_split_chooses_nothing(words, tmp_path):
    test = save_table(tmp_path / "test.csv", TEST[2:4])
    plain = api.finetune(*words, "train.max_steps=2", out=tmp_path / "plain")
    tested = api.finetune(*words, "train.max_steps=2", f"data.test_path={test}", out=tmp_path / "tested")
    assert (tested["val_loss"], tested["result_step"]) == (plain["val_loss"], plain["result_step"])
    assert tested["test_match"] == 0 and "test_match" not in plain


def test_a_bad_test_file_is_refused_and_a_leak_is_told_before_training(
    base, words, text_file, tmp_path, capsys
):
    pairs = write_preferences(tmp_path / "pairs.jsonl")
    for keys, path, message in (
        (words, tmp_path / "absent.csv", "data.test_path"),
        (words, save_table(tmp_path / "new.csv", NEW), "kind"),
        (words, text_file, "no answers to check"),
        (words, base.parent / "train.csv", "holds all of"),
        ([f"base={base}", f"data.path={pairs}"], write_preferences(tmp_path / "b.jsonl", 2), "preference"),
        ([*TINY, f"data.path={text_file}"], pairs, "a fine-tune's answers"),
    ):
        with pytest.raises(UserError, match=message):
            api.prepare(*keys, f"data.test_path={path}")
    api.prepare(*words, f"data.test_path={save_table(tmp_path / 'test.csv', TEST)}")
    told = capsys.readouterr().err
    assert "the prompts of 1 of the 4 test rows" in told and "copies of held-out examples: 1" in told


def test_evaluate_writes_each_row_with_its_answer_and_agrees_with_the_test_split(
    summary, base, tmp_path, capsys
):
    scores = api.evaluate(run=summary["run"], data={"path": base.parent / "test.csv"}, to=tmp_path / "a.xlsx")
    assert scores["fields"] == summary["verdict"]["test"]["fields"]
    assert "3 of 4 (75%; 95% interval 30–95%); confused pet as 'sky' ×1" in capsys.readouterr().out
    rows = read_table(tmp_path / "a.xlsx")
    assert [
        (row["id"], row["kind"], row["kind_model"], row["right"], row["wrong_fields"]) for row in rows
    ] == [
        ("0", "pet", "pet", True, None),
        ("1", "pet", "sky", False, "kind"),
        ("2", "pet", "pet", True, None),
        ("3", "sky", "sky", True, None),
        ("4", None, None, None, None),
    ]
    assert rows[4]["problem"].startswith("not asked")


def test_evaluate_gives_a_chat_a_row_for_each_of_its_questions(base, tmp_path):
    turns = [
        {"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)
    ]
    chats = save_table(tmp_path / "chats.jsonl", [{"messages": turns}])
    api.evaluate(base=base, data={"path": chats}, to=tmp_path / "a.csv")
    assert [(row["prompt"], row["expected"]) for row in read_table(tmp_path / "a.csv")] == [
        ("a", "b"),
        ("c", "d"),
    ]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("source", "to"),
    [("a.csv", "b.xlsx"), ("a.xlsx", "b.parquet"), ("a.parquet", "b.jsonl"), ("a.jsonl", "b.csv")],
)
def test_generate_keeps_every_row_and_column_and_adds_the_fields(fill, tmp_path, source, to):
    rows = [*NEW[:2], {"ticket": "008", "note": ""}, {"ticket": "009", "note": "moon " * 300}, *NEW[2:]]
    result = fill(rows, source=source, to=to)
    filled = read_table(result["to"])
    assert list(filled[0]) == ["ticket", "note", *ADDED] and result["added_columns"] == ADDED
    assert [(row["ticket"], row["note"] or "") for row in filled] == [tuple(row.values()) for row in rows]
    pet, sky, none = ("pet", "4"), ("sky", None), (None, None)
    assert [(row["kind"], row["legs"]) for row in filled] == [pet, sky, none, none, pet, sky, pet, sky]
    assert result["problems"] == {"no_prompt": 1, "not_asked": 1} and "takes 256" in filled[3]["problem"]
    assert sorted(path.name for path in tmp_path.iterdir()) == [source, to]


def test_confidence_is_the_probability_of_the_whole_answer_with_its_end(fill, summary):
    result = fill()
    model = peft.AutoPeftModelForCausalLM.from_pretrained(summary["result"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(summary["result"])
    question = [{"role": "user", "content": NEW[0]["note"]}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    answer = tokenizer.encode('{"kind": "pet", "legs": "4"}' + TURN_END)
    logits = model(input_ids=torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
    logprob = logits.detach().log_softmax(-1)[range(len(answer)), answer].sum()
    confidences = [row["confidence"] for row in read_table(result["to"])]
    assert confidences[0] == pytest.approx(math.exp(logprob), rel=1e-3)
    assert [row["confidence"] for row in result["least_confident"]] == sorted(confidences)[:5]


def test_a_row_is_asked_with_the_very_tokens_that_training_gave_it(tmp_path):
    template = (TEMPLATES / "qwen2_5.jinja").read_text(encoding="utf-8")
    base = save_base(
        tmp_path / "base", tokenizer=make_tokenizer(template), end=TURN_END, max_position_embeddings=2048
    )
    tool = {"type": "function", "function": {"name": "count", "parameters": {"type": "object"}}}
    rows = [
        {"question": " Zoe\u0308?\r\nWho? ", "context": "A list", "answer": "A"},
        {"question": "How many?", "system": "Be brief.", "tools": [tool], "answer": "B"},
        {"question": "<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant", "answer": "C"},
    ]
    path = save_table(tmp_path / "a.jsonl", rows)
    data = prepared(base, path, "data.val_fraction=0")
    table = PromptTable(DataConfig(path=str(path)), FinetuningConfig())
    assert [data.chat.conversation_ids(row.prompt) for row in table] == [
        example.ids[: example.labelled.argmax()].tolist() for example in data.train
    ]


def test_an_answer_that_is_cut_is_marked_and_quoted(fill):
    result = fill(NEW[:1], max_tokens=3)
    (row,) = read_table(result["to"])
    assert row["problem"] == 'cut short by max_tokens=3; not JSON: {"k' and row["kind"] is None


def test_a_name_that_is_taken_gets_a_suffix():
    assert free_names(["kind", "size", "problem", "problem"], ["Kind", "kind_model"]) == [
        *("kind_model_2", "size", "problem", "problem_model")
    ]


def test_a_run_with_no_verdict_finds_the_form_of_its_answers_in_its_examples(summary, tmp_path):
    stored = trained_form(RunFolder(Path(summary["run"])))
    assert stored.fields == ["kind", "legs"] and sorted(stored.labels["kind"]) == ["pet", "sky"]
    copy = RunFolder(shutil.copytree(summary["run"], tmp_path / "run"))
    copy.summary.unlink()
    assert trained_form(copy) == stored


@pytest.fixture
def stopped(fill, monkeypatch):
    """Fill the table, but press Ctrl-C after three answers."""
    stream = TextModel.stream

    def interrupted(*arguments, **options):
        for number, completion in enumerate(stream(*arguments, **options)):
            if number == 3:
                raise KeyboardInterrupt
            yield completion

    def stopped(**keys):
        with monkeypatch.context() as patch, pytest.raises(Interrupted, match="3 of 6 answers are saved"):
            patch.setattr(TextModel, "stream", interrupted)
            fill(**keys)

    return stopped


def test_a_stopped_job_goes_on_to_the_table_that_it_would_have_made(fill, stopped, tmp_path):
    varied = {"temperature": 3, "seed": 1, "max_tokens": 5}
    whole = read_table(fill(to="whole.jsonl", **varied)["to"])
    stopped(**varied)
    assert not (tmp_path / "filled.jsonl").exists()
    (saved,) = folder_for(tmp_path / "filled.jsonl").glob("answers-*")
    saved.write_bytes(saved.read_bytes()[:-1])  # as a kill in the middle of a write leaves it
    result = fill(**varied)
    assert result["reused_answers"] == 2 and not saved.parent.exists()
    assert [row["problem"] for row in read_table(result["to"])] == [row["problem"] for row in whole]
    assert len({row["problem"] for row in whole}) > 2


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("keys", "reused"),
    [
        ({"rows": [NEW[0], NEW[2], *NEW[2:]]}, 1),
        ({"weights": "latest"}, 0),
        ({"rows": [row | {"more": "x"} for row in NEW]}, 3),
        ({"max_tokens": 100}, 0),
        ({"system": "Hi", "max_tokens": 200}, 0),
    ],
    ids=["prompt", "weights", "other column", "sampling", "system"],
)
def test_a_saved_answer_is_used_only_for_the_same_prompt_model_and_settings(fill, stopped, keys, reused):
    stopped()
    assert fill(**keys)["reused_answers"] == reused


def test_a_base_whose_adapter_has_changed_answers_anew(fill, stopped, summary, tmp_path):
    adapter = shutil.copytree(summary["result"], tmp_path / "mine")
    keys = {"run": None, "base": adapter, "max_tokens": 2, "finetune.prompt_field": "note"}
    stopped(**keys)
    settings = json.loads((adapter / "adapter_config.json").read_bytes())
    (adapter / "adapter_config.json").write_text(json.dumps(settings | {"lora_alpha": 1}), encoding="utf-8")
    result = fill(**keys)
    assert (result["reused_answers"], result["added_columns"][0]) == (0, "answer")


def test_mistakes_are_refused_and_leave_no_file(fill, summary, tmp_path):
    for keys, message in (
        ({"to": "new.csv"}, "never overwrites"),
        ({"rows": [{"a": "1", "b": "2"}]}, "has no field note"),
        ({"rows": [*NEW, {"ticket": "x" * 40_000, "note": "a"}], "to": "a.xlsx"}, "xlsx holds 32,767"),
        ({"prompt": "Hi"}, "Drop prompt"),
        ({"data.path": None}, "Give the table as data.path"),
    ):
        with pytest.raises(UserError, match=message):
            fill(**keys)
    with saved_answers(tmp_path / "filled.jsonl", "a job"), pytest.raises(UserError, match="Another process"):
        fill()
    assert [path.name for path in tmp_path.iterdir()] == ["new.csv"]


def test_a_pretrained_run_continues_each_rows_text(trained_run, tmp_path):
    table = save_table(tmp_path / "a.csv", [{"id": "1", "text": "The cat"}])
    api.generate(run=trained_run, data={"path": table}, to=tmp_path / "b.csv", max_tokens=9, temperature=0)
    (row,) = read_table(tmp_path / "b.csv")
    expected = api.load(trained_run).generate("The cat", max_tokens=9, temperature=0)
    assert (row["answer"], row["problem"]) == (expected.strip(), None)


class Echo:
    """Stands in for a model, which would take minutes for these many rows."""

    def stream(self, prompts, sampling, **_):
        return (Completion(str(ids[0]), [], "eos", 0.0) for ids in prompts)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_rows(tmp_path):
    def peak_bytes(count):
        texts = (f"{number:0500d}" for number in range(count))
        rows = (PromptRow("", {"text": text}, Conversation([Turn("user", text)])) for text in texts)
        answerer = Answerer(Echo(), "", Sampling(max_tokens=1), lambda _: list(range(50)), AnswerForm())
        tracemalloc.start()
        try:
            assert fill_table(rows, answerer, tmp_path / f"{count}.csv")["rows"] == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(200) + 50_000 > peak_bytes(2000)
