"""Which files are trained on and which are held out, the template's keys, and runs under earlier rules."""

import datetime
import json
import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import datasets
import pytest
import torch
import transformers

import gptlab
from gptlab import api, finetune, train
from gptlab.config.compose import FINETUNE, TRAIN, compose
from gptlab.data.chat import rendering
from gptlab.data.chat import tokenizer as chats
from gptlab.data.text import prepare as preparing
from gptlab.errors import UserError
from gptlab.training.run import fit
from tests.data.test_readers import as_zip
from tests.hf.support import (
    CHATML,
    END,
    QUICK,
    TURN_END,
    make_model,
    make_tokenizer,
    prepared,
    save_base,
    write_jsonl,
)
from tests.support import TINY, launched, read_json, sample_text, signal_at

SPLITS = {"train": "TRAIN", "valid": "VALID", "test": "TEST"}


def rows_of(word, count=12):
    return [
        {
            "prompt": f"Say {n}.",
            "completion": f"{word} {n}",
            "text": f"Say {n}. {word} {n} {sample_text(2, n)}",
        }
        for n in range(count)
    ]


def lines_of(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def dumped(tmp_path, *words):
    api.prepare(*words, dump=tmp_path / "dump.jsonl")
    return [json.loads(line) for line in (tmp_path / "dump.jsonl").read_text(encoding="utf-8").splitlines()]


def sides(rows):
    words = (*SPLITS.values(), "README")
    return [
        {w for row in rows if row["split"] == side for w in words if w in row["text"]}
        for side in ("train", "val")
    ]


NAMED = {
    "files": {f"{split}.jsonl": lines_of(rows_of(word)) for split, word in SPLITS.items()},
    "shards": {
        f"data/{split}-00000-of-00001.jsonl": lines_of(rows_of(word)) for split, word in SPLITS.items()
    },
    "suffixes": {f"qa_{split.title()}.jsonl": lines_of(rows_of(word)) for split, word in SPLITS.items()},
    "folders": {f"{split}/a.jsonl": lines_of(rows_of(word)) for split, word in SPLITS.items()},
    "keys": {"a.json": json.dumps({split: rows_of(word) for split, word in SPLITS.items()})},
    "a column": {
        "a.jsonl": lines_of(row | {"split": s} for s, word in SPLITS.items() for row in rows_of(word))
    },
}


@pytest.mark.quick_cases(5)
@pytest.mark.parametrize("tuning", [True, False])
@pytest.mark.parametrize("form", NAMED)
def test_named_splits_are_respected_in_a_folder_and_in_an_archive(bases, tmp_path, form, tuning):
    files = NAMED[form] | {"README.md": "README " * 50, "LICENSE": "README " * 50}
    for name, content in files.items():
        (tmp_path / "test" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "test" / name).write_text(content, encoding="utf-8")
    (tmp_path / "a.zip").write_bytes(as_zip(files))
    for place in ("test", "a.zip"):
        words = [f"base={bases['llama']}"] if tuning else []
        rows = dumped(tmp_path, *words, f"data.path={tmp_path / place}")
        assert sides(rows) == [{"TRAIN"}, {"VALID"}] and len(rows) == 24


def test_a_validation_file_is_never_trained_on_and_a_given_share_wins(bases, tmp_path):
    (tmp_path / "data").mkdir()
    for name, word in (("a", "TRAIN"), ("b", "VALID"), ("test", "TEST")):
        write_jsonl(tmp_path / f"data/{name}.jsonl", rows_of(word))
    words = [f"base={bases['llama']}", f"data.path={tmp_path / 'data'}"]
    assert sides(dumped(tmp_path, *words, f"data.val_path={tmp_path / 'data/b.jsonl'}")) == [
        {"TRAIN"},
        {"VALID"},
    ]
    trained, held = sides(dumped(tmp_path, *words))
    assert trained == {"TRAIN", "VALID"} and held <= trained
    assert sides(dumped(tmp_path, *words, "data.val_fraction=0.5")) == [{"TRAIN", "VALID"}] * 2
    assert sides(dumped(tmp_path, words[0], f"data.path={tmp_path / 'data/te*'}")) == [{"TEST"}] * 2
    with pytest.raises(UserError, match=r"data\.val_path is never trained on"):
        api.prepare(*words, f"data.val_path={tmp_path / 'data'}")


@pytest.mark.parametrize("tuning", [True, False])
@pytest.mark.parametrize("split", ["test", "valid"])
def test_copies_of_held_out_rows_are_not_trained_on_and_the_test_split_picks_nothing(
    bases, tmp_path, split, tuning
):
    (tmp_path / "data").mkdir()
    write_jsonl(tmp_path / "data/train.jsonl", rows_of("TRAIN") + rows_of("TEST", 3))
    write_jsonl(tmp_path / f"data/{split}.jsonl", rows_of("TEST", 4))
    base = [f"base={bases['llama']}"] if tuning else []
    rows = dumped(tmp_path, *base, f"data.path={tmp_path / 'data'}")
    assert sides(rows) == [{"TRAIN"}, {"TRAIN" if split == "test" else "TEST"}]
    assert sum("TRAIN" in row["text"] for row in rows) == 12


def test_a_data_set_that_was_saved_to_disk_is_read_with_its_splits(bases, tmp_path):
    splits = {split: datasets.Dataset.from_list(rows_of(word)) for split, word in SPLITS.items()}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    datasets.load_from_disk(tmp_path / "saved").map(lambda _: {"completion": "README"})  # which caches there
    rows = dumped(tmp_path, f"base={bases['llama']}", f"data.path={tmp_path / 'saved'}")
    assert sides(rows) == [{"TRAIN"}, {"VALID"}] and len(rows) == 24


def test_source_code_has_no_splits_and_a_deeper_readme_is_a_text(tmp_path):
    for name, word in (
        ("train.py", "TRAIN"),
        ("test.py", "TEST"),
        ("docs/README.md", "README"),
        ("The acid test.txt", "VALID"),
        ("The train robbery.txt", "TRAIN"),
    ):
        (tmp_path / "code" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "code" / name).write_text(f"{word} {sample_text(20)}", encoding="utf-8")
    assert sides(dumped(tmp_path, f"data.path={tmp_path / 'code'}"))[0] == {*SPLITS.values(), "README"}


def test_several_files_and_a_mix_are_fine_tuned_on(bases, tmp_path, run_finetune):
    few, many = (
        write_jsonl(tmp_path / f"{n}.jsonl", rows_of(word, n)) for word, n in (("TRAIN", 10), ("TEST", 90))
    )
    assert len(dumped(tmp_path, f"base={bases['llama']}", f"data.path={few},{many}")) == 100
    module, data = gptlab.build(*QUICK, f"base={bases['llama']}", f"data.mix={few}:3,{many}:1")
    drawn = data.data.steps(module.plan, 0).read(0, 400).examples
    texts = Counter(data.data.chat.tokenizer.decode(ids) for ids, _ in drawn)
    assert sum(count for text, count in texts.items() if "TRAIN" in text) == 300 and len(texts) == 90
    run = run_finetune("data.path=null", f"data.mix={few}:3,{many}:1")
    assert api.load(run["run"], device="cpu").evaluate().loss == pytest.approx(run["val_loss"], rel=1e-4)


def test_a_dump_has_the_whole_text_and_replaces_only_a_dump(tmp_path, monkeypatch):
    monkeypatch.setattr("gptlab.datasets.text.ROW_TOKENS", 100)
    (path := tmp_path / "a.txt").write_text(text := "Zoë 😀 sees\u2028" * 99, encoding="utf-8")
    (held := tmp_path / "b.txt").write_text("Held out", encoding="utf-8")
    for tokenizer in ("byte", "char"):
        rows = dumped(tmp_path, f"data.path={path}", f"data.val_path={held}", f"data.tokenizer={tokenizer}")
        assert "".join(row["text"] for row in rows[:-1]) == text and rows[-1] == {
            "split": "val",
            "text": "Held out",
        }
    for target, data in ((held, path), (tmp_path / "dump.jsonl", tmp_path / "dump.jsonl")):
        with pytest.raises(UserError, match="never overwrites"):
            api.prepare(f"data.path={data}", dump=target)


def test_one_short_text_is_cut_into_examples(bases, tmp_path):
    (tmp_path / "a.txt").write_text(sample_text(6)[:150], encoding="utf-8")
    data = prepared(bases["llama"], tmp_path / "a.txt")
    assert len(data.train) > 1 and len(data.val) == 1


@pytest.fixture
def chat_base(tmp_path):
    return lambda template=CHATML, end=TURN_END: save_base(
        tmp_path / "base", tokenizer=make_tokenizer(template), end=end
    )


@pytest.mark.parametrize("given", [False, True])
def test_a_system_prompt_that_all_rows_share_is_the_saved_templates_default(
    chat_base, run_finetune, tmp_path, given
):
    persona = 'You\'re "Zoë" {{ 7 * 7 }} %} {# \\n\n😀'
    path = write_jsonl(
        tmp_path / "a.jsonl", [row | ({} if given else {"system": persona}) for row in rows_of("A")]
    )
    base = chat_base()
    words = [f"finetune.system={persona}"] if given else []
    run = run_finetune(f"base={base}", f"data.path={path}", *words)
    tokenizer, asked = (
        transformers.AutoTokenizer.from_pretrained(run["result"]),
        [{"role": "user", "content": "Hi"}],
    )
    for messages, system in ((asked, persona), ([{"role": "system", "content": "Other"}, *asked], "Other")):
        text = tokenizer.apply_chat_template(messages, tokenize=False)
        assert text == f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n"
    model = api.load(run["run"], device="cpu")
    assert persona in model._model.prompter.decode(model._model.prompter.prompt_ids("Hi"))
    assert model.evaluate().loss == pytest.approx(run["val_loss"], rel=1e-4)


def test_the_template_can_be_named(chat_base, pairs, tmp_path):
    base = chat_base(end=END)
    (template_file := tmp_path / "mine.jinja").write_text(
        "{% for m in messages %}### {{ m.content }}\n{% endfor %}", encoding="utf-8"
    )
    texts = {
        name: dumped(tmp_path, f"base={base}", f"data.path={pairs}", f"finetune.template={name}")[0]["text"]
        for name in ("auto", "plain", "model", template_file)
    }
    assert texts["auto"] == texts["plain"] and texts["plain"].startswith("User:")
    assert (
        texts["model"].endswith(f".{TURN_END}")
        and texts[template_file].startswith("###")
        and texts[template_file].endswith(f".{END}")
    )
    for source, message in (
        ("{% for %}", "has a fault in line 1"),
        ("{{ .Prompt }}", "has a fault"),
        ("Hi", "does not show"),
    ):
        template_file.write_text(source, encoding="utf-8")
        with pytest.raises(UserError, match=message):
            prepared(base, pairs, f"finetune.template={template_file}")
    with pytest.raises(UserError, match=r"Cannot read finetune\.template=chatml.*auto, model, plain"):
        prepared(base, pairs, "finetune.template=chatml")


def test_a_model_that_ends_its_turns_gets_its_template_though_its_config_does_not_say_so(chat_base, pairs):
    base, tokenizer = chat_base(end=END), make_tokenizer()
    assert "not trained to stop" in prepared(base, pairs).chat.origin
    model = make_model("llama", end_token=tokenizer.eos_token_id)
    ids = tokenizer(f"Paris.{TURN_END} today?{TURN_END} 4.{TURN_END}", return_tensors="pt")["input_ids"]
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for _ in range(20):
        optimizer.zero_grad()
        (-model(ids).logits.log_softmax(-1)[..., tokenizer.convert_tokens_to_ids(TURN_END)].mean()).backward()
        optimizer.step()
    model.save_pretrained(base)
    assert prepared(base, pairs).chat.tokenizer.eos_token == TURN_END


@pytest.mark.slow
def test_a_run_whose_template_tells_the_date_resumes_on_another_day(chat_base, pairs, tmp_path, monkeypatch):
    base = chat_base("Today is {{ strftime_now('%d %b %Y') }}\n" + CHATML)
    words = [*QUICK, f"base={base}", f"data.path={pairs}", f"out={tmp_path / 'run'}"]
    fit(launched(compose(FINETUNE, words)), [lambda _: signal_at(2)])
    today = datetime.date.today()
    later = type("Later", (datetime.datetime,), {"now": staticmethod(lambda: datetime.datetime(2099, 1, 2))})
    monkeypatch.setattr(rendering, "datetime", SimpleNamespace(datetime=later))
    monkeypatch.setattr(
        chats, "datetime", SimpleNamespace(date=SimpleNamespace(today=lambda: later.now().date()))
    )
    monkeypatch.setenv("GPTLAB_CACHE", str(tmp_path / "cache"))
    assert finetune.main([f"resume={tmp_path / 'run'}"]) == 0
    assert read_json(tmp_path / "run/run.json")["base"]["date"] <= today.isoformat()
    assert "Today is 02 Jan 2099" in dumped(tmp_path, *words[-3:-1])[0]["text"]


@pytest.fixture(params=["train", "finetune", "finetune with a validation file"])
def older(request, tmp_path, bases, monkeypatch):
    """An interrupted run of the first release, which read a folder's test split with the rest."""
    monkeypatch.setenv("GPTLAB_CACHE", str(tmp_path / "cache"))
    (data := tmp_path / "data").mkdir()
    write_jsonl(data / "train.jsonl", rows_of("TRAIN", 30))
    write_jsonl(data / "z.jsonl", rows_of("TEST"))
    words = [f"data.path={data}", f"out={tmp_path / 'run'}", "train.max_steps=null", "train.epochs=2"]
    if request.param == "train":
        verb, command, words = TRAIN, train, [*TINY, *words]
    else:
        verb, command, words = FINETUNE, finetune, [*QUICK, f"base={bases['llama']}", *words]
    if "validation" in request.param:
        words.append(f"data.val_path={write_jsonl(tmp_path / 'v.jsonl', rows_of('VALID'))}")
    with monkeypatch.context() as patch:
        patch.setattr(preparing, "RULES_VERSION", 1)
        fit(launched(compose(verb, words)), [lambda _: signal_at(2)])
    record = read_json(tmp_path / "run/run.json")
    del record["reading_rules"], record["earlier_fingerprint"]
    (tmp_path / "run/run.json").write_text(json.dumps(record), encoding="utf-8")
    unbroken = command.main([*words, f"out={tmp_path / 'unbroken'}"]) or read_json(
        tmp_path / "unbroken/summary.json"
    )
    (data / "z.jsonl").rename(data / "test.jsonl")
    return SimpleNamespace(run=tmp_path / "run", command=command, verb=verb, unbroken=unbroken)


@pytest.mark.quick_cases(1)
def test_an_older_run_goes_on_with_its_cached_tokens(older):
    assert older.command.main([f"resume={older.run}"]) == 0
    assert read_json(older.run / "summary.json")["val_loss"] == older.unbroken["val_loss"]
    assert api.load(older.run, device="cpu").evaluate().loss == pytest.approx(
        older.unbroken["val_loss"], rel=1e-4
    )


@pytest.mark.quick_cases(1)
def test_without_them_it_goes_on_with_the_corrected_tokens_and_a_notice(older, tmp_path, capsys, caplog):
    shutil.rmtree(tmp_path / "cache")
    launched(compose(older.verb, [f"resume={older.run}"]))  # which is cut off before it saves a checkpoint
    assert "earlier reading rules" in caplog.text + capsys.readouterr().err
    assert older.command.main([f"resume={older.run}"]) == 0
    summary = read_json(older.run / "summary.json")
    assert (summary["status"], summary["steps"]) == ("finished", older.unbroken["steps"])
    write_jsonl(Path(tmp_path / "data/train.jsonl"), rows_of("TRAIN", 20))
    assert older.command.main([f"resume={older.run}", "train.epochs=3"]) == 2
    assert "The data has changed" in capsys.readouterr().err


@pytest.mark.slow
def test_an_older_run_goes_on_without_what_its_template_cannot_show(run_finetune, tmp_path, capsys):
    path = write_jsonl(tmp_path / "a.jsonl", [row | {"reasoning": "Hm."} for row in rows_of("A")])
    run = Path(run_finetune(f"data.path={path}", "finetune.drop=reasoning")["run"])
    record = read_json(run / "run.json") | {"reading_rules": 1, "data_cache": "gone"}
    for config in ("requested", "settled"):
        del record[config]["finetune"]["drop"]
    (run / "run.json").write_text(json.dumps(record), encoding="utf-8")
    for steps in (5, 6):
        assert finetune.main([f"resume={run}", f"train.max_steps={steps}"]) == 0
        assert "goes on without reasoning" in capsys.readouterr().err
