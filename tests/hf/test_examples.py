import csv
import json

import pyarrow
import pytest
from pyarrow import parquet

from gptlab import evaluate
from gptlab.errors import UserError
from tests.hf.support import (
    CHATML,
    END,
    START,
    TURN_END,
    make_tokenizer,
    marked,
    prepared,
    save_base,
    write_jsonl,
)

PAIRS = [("Who sees?", "The cat."), ("Who paints?", "Zoë.")]
PLAIN = sorted(f"User:\n{q}\n\nAssistant:\n[{a}{END}]" for q, a in PAIRS)


def turns(*texts, roles=("user", "assistant")):
    return {"messages": [{"role": roles[n % len(roles)], "content": text} for n, text in enumerate(texts)]}


LAYOUTS = {
    "chat": lambda q, a: turns(q, a, roles=("USER", "Assistant")),
    "ShareGPT": lambda q, a: {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]},
    "Alpaca": lambda q, a: {"Instruction": q, "input": "", "output": a, "text": "unused"},
    "pairs (prompt": lambda q, a: {"prompt": q, "completion": a, "meta": {"any": [1, 2]}},
    "pairs (question": lambda q, a: {"question": q, "answer": a, "score": 0.5},
    "nested instances": lambda q, a: {"instruction": q, "instances": [{"input": "", "output": a}]},
}


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_examples_in_each_format(bases, tmp_path, layout):
    rows = [LAYOUTS[layout](*pair) for pair in PAIRS]
    write_jsonl(tmp_path / "a.jsonl", rows)
    (tmp_path / "a.json").write_text(json.dumps({"data": rows}, indent=1), encoding="utf-16")
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w", encoding="utf-8-sig", newline="") as file:
        cells = [[v if isinstance(v, str) else json.dumps(v) for v in row.values()] for row in rows]
        csv.writer(file, delimiter=";").writerows([list(rows[0]), *cells])
    for suffix in ("jsonl", "json", "parquet", "csv"):
        data = prepared(bases["llama"], tmp_path / f"a.{suffix}")
        assert marked(data) == PLAIN and layout in next(iter(data.provenance.formats)), suffix


def test_other_fields_are_named_by_keys_and_an_input_joins_its_prompt(bases, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"Frage": q, "mehr": "x", "Antwort": 4} for q, _ in PAIRS])
    with pytest.raises(UserError, match=r"Frage, mehr, Antwort.*finetune\.prompt_field"):
        prepared(bases["llama"], path)
    data = prepared(bases["llama"], path, "finetune.prompt_field=frage,mehr", "finetune.answer_field=Antwort")
    assert marked(data)[0] == f"User:\nWho paints?\n\nx\n\nAssistant:\n[4{END}]"


def test_plain_text_is_learned_whole_and_a_long_one_loses_nothing(bases, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "The cat sees the moon. " * 20}, {"text": "A dog."}])
    whole, windows = (prepared(bases["llama"], path, f"train.seq_len={limit}") for limit in (256, 16))
    assert whole.plain and marked(whole)[0] == f"[A dog.{END}]" and windows.provenance.cut == 0
    assert len({sum(len(ids) - 1 for ids, _ in (*data.train, *data.val)) for data in (whole, windows)}) == 1


def test_loss_falls_on_every_answer_and_its_stop_token_in_the_models_template(tmp_path):
    base = save_base(tmp_path / "base", tokenizer=make_tokenizer(CHATML), end=TURN_END)
    path = write_jsonl(tmp_path / "a.jsonl", [turns("a", "b", "c", "d", "left over"), turns("e", "f")])
    user, assistant = "<|im_start|>user\n{}<|im_end|>\n", "<|im_start|>assistant\n[{}<|im_end|>]"
    assert marked(prepared(base, path))[0] == f"{user}{assistant}\n{user}{assistant}".format(*"abcd")


def test_a_template_that_rewrites_earlier_turns_gets_a_sequence_for_each_answer(tmp_path):
    thinking = CHATML.replace(
        "{{ m.content }}", "{{ '<think>' if loop.last and m.role == 'assistant' }}{{ m.content }}"
    )
    base = save_base(tmp_path / "base", tokenizer=make_tokenizer(thinking), end=TURN_END)
    texts = marked(prepared(base, write_jsonl(tmp_path / "a.jsonl", [turns(*"abcd"), turns(*"ef")])))
    assert [text[text.index("[") :] for text in texts] == [f"[<think>{a}{TURN_END}]" for a in "bdf"]


def test_a_base_that_never_trained_its_end_of_turn_token_ends_answers_with_one_it_knows(tmp_path):
    base = save_base(tmp_path / "base", tokenizer=make_tokenizer(CHATML), end=END)
    data = prepared(base, write_jsonl(tmp_path / "a.jsonl", [turns(*pair) for pair in PAIRS]))
    assert marked(data) == PLAIN and TURN_END in data.chat.origin


@pytest.mark.parametrize("template", [None, CHATML, "{{ bos_token }}" + CHATML])
def test_there_is_one_start_token_and_generation_sees_the_prompt_that_training_did(tmp_path, template):
    base = save_base(
        tmp_path / "base",
        tokenizer=make_tokenizer(template, adds_start=True),
        end=TURN_END if template else END,
    )
    data = prepared(base, write_jsonl(tmp_path / "a.jsonl", [turns("Who sees?", a) for a in (" x", "\ny")]))
    assert all(text.startswith(START) and text.count(START) == 1 for text in marked(data))
    for ids, labelled in (*data.train, *data.val):
        assert ids[~labelled].tolist() == data.chat.prompt_ids("Who sees?", raw=False)


def test_the_length_limit_cuts_and_drops_with_a_count_and_never_leaves_nothing(bases, tmp_path, caplog):
    rows = [
        turns("a", "b"),
        turns("c", "d"),
        turns("e", "long " * 50),
        turns("long " * 50, "f"),
        turns("g", " "),
    ]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    provenance = prepared(bases["llama"], path, "train.seq_len=40").provenance
    assert (provenance.cut, provenance.dropped, provenance.skipped) == (1, 1, {"rows with no answer": 1})
    assert "cuts 1 example short, and drops 1" in caplog.text
    with pytest.raises(UserError, match="leaves 4 with no answer, so raise it"):
        prepared(bases["llama"], path, "train.seq_len=4")


def test_by_default_no_answer_is_cut_and_one_that_the_model_has_no_room_for_is_refused(bases, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [turns("a", "b"), turns("c", "x " * 2100 + "So.")])
    data = prepared(save_base(tmp_path / "base", max_position_embeddings=8192), path)
    assert data.seq_len > 2048 and marked(data)[1].endswith(f"So.{END}]")
    with pytest.raises(UserError, match=r"too few for 1 of the 2 examples.*train\.seq_len=256"):
        prepared(bases["llama"], path)
    assert prepared(bases["llama"], path, "train.seq_len=256").provenance.cut == 1


def test_evaluate_scores_answers_whole_that_are_longer_than_any_of_the_runs(
    bases, run_finetune, ask, tmp_path
):
    short = write_jsonl(tmp_path / "a.jsonl", [turns(*pair) for pair in PAIRS])
    long = write_jsonl(tmp_path / "b.jsonl", [turns("a", "x " * 60), turns("b", "c")])
    run = run_finetune(f"data.path={short}", "train.max_steps=1")["run"]
    expected = sum(
        labelled.sum() for _, labelled in prepared(bases["llama"], long, "data.val_fraction=0").train
    )
    assert ask(evaluate, f"run={run}", f"data.path={long}")["tokens"] == expected > 100


def test_two_turns_in_a_row_by_one_speaker_are_merged(bases, tmp_path, caplog):
    rows = [turns("a", "b", "c", roles=("user", "user", "assistant")), turns("d", "e")]
    assert marked(prepared(bases["llama"], write_jsonl(tmp_path / "a.jsonl", rows)))[0].startswith(
        "User:\na\n\nb\n\nAss"
    )
    assert "merged, as in" in caplog.text and "line 1" in caplog.text


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        ("Alpaca", {"instruction": "a"}, "it has no field output"),
        ("Alpaca", {"instruction": ["a"], "output": "b"}, "its field instruction is a list"),
        (
            "chat",
            turns("a", "b", roles=("user", "narrator")),
            r"its field messages\[1\] has the role 'narrator'",
        ),
        ("chat", turns("a", None), r"its field messages\[1\].content is null"),
    ],
)
def test_a_bad_row_is_named_by_file_line_and_field(bases, tmp_path, good, bad, message):
    path = write_jsonl(tmp_path / "a.jsonl", [*(LAYOUTS[good](*pair) for pair in PAIRS), bad])
    with pytest.raises(UserError, match=rf"a\.jsonl, line 3: {message}"):
        prepared(bases["llama"], path)
    assert marked(prepared(bases["llama"], path, "data.skip_bad_rows=true")) == PLAIN


def test_the_split_is_seeded_and_copies_stay_on_one_side(bases, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [turns(str(n % 50), "a") for n in range(100)])

    def sides(seed):
        data = prepared(bases["llama"], path, f"data.split_seed={seed}")
        return [{tuple(ids) for ids, _ in side} for side in (data.train, data.val)]

    train, val = sides(0)
    assert len(val) == 5 and not train & val and sides(0)[1] == val != sides(1)[1]


def test_another_base_does_not_reuse_the_token_cache(bases, pairs, tmp_path):
    first = prepared(bases["llama"], pairs)
    other = prepared(save_base(tmp_path / "base", tokenizer=make_tokenizer(size=280)), pairs)
    assert other.folder != first.folder and other.facts.train_tokens > first.facts.train_tokens
    assert prepared(bases["llama"], pairs).cached
