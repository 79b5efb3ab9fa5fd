"""What rows mean, in each layout that people bring, checked on what `prepare dump=` writes."""

import json

import pyarrow
import pytest
from pyarrow import parquet

from gptlab import api
from gptlab.errors import UserError
from tests.hf.support import CHATML, TEMPLATES, TURN_END, make_tokenizer, save_base, write_jsonl

SCHEMA = {
    "name": "count",
    "description": "Counts.",
    "parameters": {"type": "object", "properties": {"bin": {"type": "integer"}}},
}
TOOLS = [{"type": "function", "function": SCHEMA}]
CALL = {"id": "c0", "type": "function", "function": {"name": "count", "arguments": '{"bin": 3}'}}


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def shared(*turns):
    return [{"from": speaker, "value": text} for speaker, text in turns]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    tokenizer = make_tokenizer(CHATML)
    return save_base(
        tmp_path_factory.mktemp("chat") / "base",
        tokenizer=tokenizer,
        end=TURN_END,
        max_position_embeddings=2048,
    )


@pytest.fixture
def prepare(base, tmp_path):
    """The training rows of these rows or this file, beside `prepare`'s result."""
    other = write_jsonl(tmp_path / "other.jsonl", [{"prompt": "Other?", "completion": "Yes."}])

    def prepare(rows, *words, name="a.jsonl", template=None):
        if isinstance(rows, list):
            write_jsonl(tmp_path / name, rows)
        else:
            (tmp_path / name).write_bytes(rows.encode() if isinstance(rows, str) else rows)
        words += (f"finetune.template={TEMPLATES / template}.jinja",) if template else ()
        named = any("_field" in word for word in words)
        held = f"data.val_path={write_jsonl(tmp_path / 'b.jsonl', rows) if named else other}"
        result = api.prepare(
            f"base={base}", f"data.path={tmp_path / name}", held, *words, dump=tmp_path / "dump"
        )
        dumped = map(json.loads, (tmp_path / "dump").read_text(encoding="utf-8").splitlines())
        result["rows"] = [row for row in dumped if row["split"] == "train"]
        result["learned"] = [
            [text.removesuffix(TURN_END) for text in row["learned"]] for row in result["rows"]
        ]
        result["texts"] = [
            row["text"].replace("<|im_start|>", "").replace(TURN_END, "|") for row in result["rows"]
        ]
        return result

    return prepare


ASKED, RESULT, ANSWER = (
    turn("user", "Bolts?"),
    turn("tool", "40", tool_call_id="c0"),
    turn("assistant", "It has 40."),
)
OPENAI = {"tools": TOOLS, "messages": [ASKED, turn("assistant", None, tool_calls=[CALL]), RESULT, ANSWER]}
WITH_CALLS = {
    "legacy OpenAI": {
        "functions": [SCHEMA],
        "messages": [
            ASKED,
            turn("assistant", None, function_call=CALL["function"]),
            turn("function", "40", name="count"),
            ANSWER,
        ],
    },
    "ShareGPT": {
        "tools": json.dumps([SCHEMA]),
        "conversations": shared(
            ("human", "Bolts?"),
            ("function_call", '{"name": "count", "arguments": {"bin": 3}}'),
            ("observation", "40"),
            ("gpt", "It has 40."),
        ),
    },
    "Anthropic": {
        "tools": [{"name": "count", "description": "Counts.", "input_schema": SCHEMA["parameters"]}],
        "messages": [
            turn("user", [{"type": "text", "text": "Bolts?"}]),
            turn("assistant", [{"type": "tool_use", "id": "c0", "name": "count", "input": {"bin": 3}}]),
            turn("user", [{"type": "tool_result", "tool_use_id": "c0", "content": "40"}]),
            turn("assistant", [{"type": "text", "value": "It has "}, {"type": "text", "value": "40."}]),
        ],
    },
    "Gemini": {
        "tools": [{"functionDeclarations": [SCHEMA]}],
        "contents": [
            {"role": "user", "parts": [{"text": "Bolts?"}]},
            {"role": "model", "parts": [{"functionCall": {"name": "count", "args": {"bin": 3}}}]},
            {"role": "user", "parts": [{"functionResponse": {"name": "count", "response": 40}}]},
            {"role": "model", "parts": [{"text": "It has 40."}]},
        ],
    },
    "each turn a string": {key: list(map(json.dumps, value)) for key, value in OPENAI.items()},
    "printed by Python": {key: repr(value) for key, value in OPENAI.items()},
    "printed by numpy": {key: "[" + "\n ".join(map(repr, value)) + "]" for key, value in OPENAI.items()},
}


@pytest.mark.parametrize("layout", WITH_CALLS)
def test_a_call_carries_loss_and_its_result_does_not_in_every_layout(prepare, layout):
    expected = prepare([OPENAI], template="qwen2_5")
    assert expected["learned"] == [
        ['<tool_call>\n{"name": "count", "arguments": {"bin": 3}}\n</tool_call>', "It has 40."]
    ]
    assert json.dumps(TOOLS[0]) in expected["texts"][0] and "<tool_response>\n40" in expected["texts"][0]
    found = prepare([WITH_CALLS[layout]], template="qwen2_5")
    assert (found["rows"], found["unused_fields"]) == (expected["rows"], [])


def test_parquet_adds_no_arguments_of_other_rows_and_may_hold_turns_as_json(prepare):
    def calling(**arguments):
        call = {"type": "function", "function": {"name": "count", "arguments": arguments}}
        return {"messages": [ASKED, turn("assistant", "", tool_calls=[call])]}

    rows = [calling(bin=3), calling(shelf="top")]
    strings = pyarrow.array([list(map(json.dumps, row["messages"])) for row in rows])
    for table in (
        pyarrow.Table.from_pylist(rows),
        pyarrow.table({"messages": strings.cast(pyarrow.list_(pyarrow.json_()))}),
    ):
        parquet.write_table(table, file := pyarrow.BufferOutputStream())
        found = prepare(file.getvalue().to_pybytes(), name="a.parquet", template="qwen2_5")
        assert found["rows"] == prepare(rows, template="qwen2_5")["rows"]


def test_what_a_template_shows_only_in_part_is_refused_or_announced(prepare):
    twice = {"messages": [ASKED, turn("assistant", None, tool_calls=[CALL, CALL])]}
    with pytest.raises(UserError, match=r"line 1: the chat template cannot show its tool_calls"):
        prepare([twice], "data.skip_bad_rows=true", template="gptoss")
    found = prepare(
        [{"messages": [ASKED, turn("assistant", "Let me look.", tool_calls=[CALL])]}], template="llama3_1"
    )
    assert "count" in found["learned"][0][0] and "no text beside a tool call" in found["warnings"][0]


def test_reasoning_may_stand_in_a_column(prepare):
    row = {"question": "Why?", "reasoning": "Think.", "answer": "So."}
    assert prepare([row], template="qwen3")["learned"] == [["<think>\nThink.\n</think>\n\nSo."]]
    dropped = prepare([row], "finetune.drop=reasoning")
    assert (dropped["learned"], dropped["unused_fields"]) == ([["So."]], ["reasoning"])


@pytest.mark.parametrize(
    "mark", [{"weight": 0}, {"train": False}, {"masked": True}, {"Weight": "0.0"}], ids=str
)
def test_an_answer_that_is_marked_off_is_only_context(prepare, mark):
    found = prepare([{"messages": [ASKED, turn("assistant", "WRONG", **mark), turn("user", "No."), ANSWER]}])
    assert found["learned"] == [["It has 40."]] and "WRONG" in found["texts"][0]


def test_the_answers_inside_a_prompt_are_context_and_those_of_a_history_are_learned(prepare):
    prompt = [ASKED, turn("assistant", "Which?"), turn("user", "Bin 3")]
    assert prepare([{"prompt": prompt, "completion": [ANSWER]}])["learned"] == [["It has 40."]]
    row = {
        "System Prompt": "Be brief.",
        "history": [["Bolts?", "Which?"]],
        "instruction": "Bin 3",
        "output": "40",
    }
    found = prepare([row])
    assert found["texts"] == [
        "system\nBe brief.|\nuser\nBolts?|\nassistant\nWhich?|\nuser\nBin 3|\nassistant\n40|"
    ]
    assert found["learned"] == [["Which?", "40"]]


PAIR = {"prompt": "Bolts?", "completion": "40"}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (PAIR | {"chosen": "40"}, "field chosen is half of a preference pair"),
        (PAIR | {"images": ["a.png"]}, "field images is not text"),
        (
            {"messages": [turn("user", [{"type": "image_url", "image_url": {"url": "a"}}]), ANSWER]},
            "type image_url",
        ),
        ({"messages": [ASKED, ANSWER | {"weight": 0.5}]}, r"messages\[1\].weight is 0.5"),
        (PAIR | {"weight": 0}, "field weight is 0"),
        (OPENAI, "cannot show its tools and tool_calls"),
        ({"messages": [ASKED, ANSWER | {"reasoning_content": "Hm."}]}, "cannot show its reasoning"),
    ],
    ids=range(7),
)
def test_a_field_that_changes_the_meaning_is_refused_by_name_however_late_it_comes(prepare, row, message):
    with pytest.raises(UserError, match=f"line 61: .*{message}") as refusal:
        prepare([*[PAIR] * 60, row], "data.skip_bad_rows=true")
    assert "skip_bad_rows" not in str(refusal.value)


def test_every_row_counts_for_what_is_read_and_what_is_named(prepare, capsys):
    rows = [*[{"instruction": "Say hello", "output": "Hello"}] * 80]
    rows += [
        {"instruction": "Translate", "input": "night", "output": "nuit", "source": "\x1b[31m", "note": ""}
    ]
    rows += [{"messages": [ASKED | {"name": "Zoë"}, ANSWER]}, {"instruction": " ", "output": "To nothing"}]
    found = prepare(rows)
    assert found["texts"][80:] == [
        "user\nTranslate\n\nnight|\nassistant\nnuit|",
        "user\nBolts?|\nassistant\nIt has 40.|",
    ]
    assert (found["unused_fields"], found["skipped"]) == (
        ["source", "messages.name"],
        {"rows with no prompt": 1},
    )
    assert "nothing reads the fields source, messages.name" in capsys.readouterr().out


def test_a_users_id_is_no_prompt(prepare):
    found = prepare("user,input,output\nu1,Bolts?,40\n", name="a.csv")
    assert (found["texts"], found["unused_fields"]) == (["user\nBolts?|\nassistant\n40|"], ["user"])
    assert prepare("user,assistant\nBolts?,40\n", name="a.csv")["texts"] == found["texts"]


def test_turns_in_rows_of_their_own_are_grouped_by_their_id_and_ordered(prepare):
    table = "Chat ID,turn,Role,Text,time\n7,2,assistant,B,9\n8,1,user,C,9\n7,1,user,A,9\n8,2,Assistant,D,9\n"
    found = prepare(table, name="a.csv")
    assert found["texts"] == ["user\nA|\nassistant\nB|", "user\nC|\nassistant\nD|"]
    assert found["unused_fields"] == ["time"]


def test_chatgpts_export_is_read_along_the_branch_that_was_kept(prepare, tmp_path):
    def node(parent, role, text):
        return {
            "parent": parent,
            "message": {"author": {"role": role}, "content": {"content_type": "text", "parts": [text]}},
        }

    nodes = {
        "r": {"parent": None, "message": None},
        "s": node("r", "system", ""),
        "u": node("s", "user", "Bolts? " * 30),
    }
    nodes |= {"kept": node("u", "assistant", "40"), "other": node("u", "assistant", "A fish.")}
    export = json.dumps([{"title": "A long title " * 9, "current_node": "kept", "mapping": nodes}] * 3)
    found = prepare(export, name="a.json")
    assert (found["learned"], found["unused_fields"]) == ([["40"]] * 3, ["title"])
    assert found["texts"][0].startswith("user\n")
    api.prepare(f"data.path={tmp_path / 'a.json'}", dump=tmp_path / "text")
    assert (
        "Assistant:\\n40<|endoftext|>" in (text := (tmp_path / "text").read_text(encoding="utf-8"))
        and "title" not in text
    )


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_a_number_keeps_its_spelling(prepare, name):
    numbers = [
        "1.50",
        "1e3",
        "0.0000001",
        "2.50E-3",
        "12345678901234567890.10",
        "7",
        "true",
        '{"price": 1.50}',
    ]
    rows = [f'{{"question": "How much?", "answer": {number}}}' for number in numbers]
    content = "\n".join(rows) if name == "a.jsonl" else f"[{', '.join(rows)}]"
    assert prepare(content, name=name)["learned"] == [[number] for number in numbers]


@pytest.mark.parametrize("end", ["", "\n"])
def test_a_text_in_the_template_already_gets_no_second_end_token(prepare, end):
    text = "<|im_start|>user\nBolts?<|im_end|>\n<|im_start|>assistant\n40<|im_end|>"
    assert [row["text"] for row in prepare([{"text": text + end}])["rows"]] == [text]


@pytest.mark.parametrize("end", [TURN_END, f" {TURN_END}\n", f"{TURN_END}<|endoftext|>", "</s>"])
def test_an_answer_that_has_its_stop_marker_already_gets_one(prepare, end):
    found = prepare(
        [{"messages": [ASKED, turn("assistant", f"Which?{end}"), ASKED, turn("assistant", f"40{end}")]}]
    )
    assert found["texts"] == ["user\nBolts?|\nassistant\nWhich?|\nuser\nBolts?|\nassistant\n40|"]


def test_a_prompt_in_the_template_already_is_not_put_into_it_again(prepare):
    prompt = f"<|im_start|>user\nBolts?{TURN_END}\n<|im_start|>assistant\n"
    assert prepare([{"prompt": prompt, "completion": f"40{TURN_END}"}])["rows"] == prepare([PAIR])["rows"]
    assert prepare([PAIR | {"completion": "<s>39</s>"}])["learned"] == [["<s>39</s>"]]


def test_a_null_is_padding_unless_the_schema_allows_it_or_it_stands_in_a_string(prepare):
    def calling(arguments, **properties):
        schema = SCHEMA | {
            "parameters": {"type": "object", "properties": {"bin": {"type": "integer"}, **properties}}
        }
        call = {"type": "function", "function": {"name": "count", "arguments": arguments}}
        return {"tools": [schema], "messages": [ASKED, turn("assistant", "", tool_calls=[call])]}

    padded = {"bin": 3, "shelf": None}
    rows = [calling({"bin": 3}), calling(padded, shelf=None)]
    rows += [calling(padded, shelf={"type": ["string", "null"]}), calling(json.dumps(padded))]
    clean, unpadded, *meant = prepare(rows, template="qwen2_5")["rows"]
    assert unpadded == clean and all(json.dumps(padded) in row["learned"][0] for row in meant)


TWO_EXCHANGES = "user\nA|\nassistant\nB|\nuser\nC|\nassistant\nD|"
FOUR_TURNS = [turn(role, text) for role, text in zip(["user", "assistant"] * 2, "ABCD", strict=True)]


@pytest.mark.parametrize(
    "row",
    [
        FOUR_TURNS,
        list("ABCD"),
        {"dialog": list("ABCD")},
        {"chat": ["User: A", "Bot: B", "User: C", "Bot: D"]},
        {"conversation": [{"human": "A", "assistant": "B"}, {"human": "C", "assistant": "D"}]},
        {"turns": [{"input": "A", "output": "B"}, {"input": "C", "output": "D"}]},
        {"conversation": [["A", "B"], ["C", "D"]]},
        {"log": [{"user": "A", "bot": "B"}, {"user": "C", "bot": "D"}]},
        [{"user": "A", "bot": "B"}, {"user": "C", "bot": "D"}],
        {"messages": FOUR_TURNS[:2], "prompt": "C", "response": ["D"]},
        {
            "messages": [
                {"type": kind, "content": text}
                for kind, text in zip(["human", "ai"] * 2, "ABCD", strict=True)
            ]
        },
        {
            "contents": [
                {"parts": [{"text": text}]} | ({"role": "model"} if text in "BD" else {}) for text in "ABCD"
            ]
        },
    ],
    ids=range(12),
)
def test_each_line_is_one_chat_however_it_lists_its_turns(prepare, row):
    assert prepare([row] * 3)["texts"] == [TWO_EXCHANGES] * 3


@pytest.mark.parametrize(("column", "cells"), [("Case", "77778888"), ("turn", "12341234")])
def test_turns_in_rows_are_parted_by_any_id_or_where_their_count_starts_again(prepare, column, cells):
    rows = [message | {column: cell} for message, cell in zip(FOUR_TURNS * 2, cells, strict=True)]
    assert prepare(rows)["texts"] == [TWO_EXCHANGES] * 2


def test_a_broken_line_of_turns_spoils_no_other(prepare):
    line = json.dumps(FOUR_TURNS)
    assert (
        prepare(f"{line}\n{line[:30]}\n{line}\n", "data.skip_bad_rows=true")["texts"] == [TWO_EXCHANGES] * 2
    )


def test_numbered_exchanges_of_one_conversation_are_one_chat(prepare):
    found = prepare("chat_id,turn,question,answer\n7,2,C,D\n7,1,A,B\n8,1,E,F\n", name="a.csv")
    assert found["texts"] == [TWO_EXCHANGES, "user\nE|\nassistant\nF|"]


def test_of_several_answers_the_best_is_learned(prepare):
    answers = [{"text": "A fish.", "pm_score": 0}, {"text": "40", "pm_score": 5}]
    assert prepare([{"question": "Bolts?", "answers": answers}])["learned"] == [["40"]]


def test_what_stands_beside_a_list_of_rows_belongs_to_each(prepare):
    wrapped = json.dumps({"system": "Count.", "bolts": [PAIR], "nuts": [PAIR]})
    assert prepare(wrapped, name="a.json")["rows"] == prepare([PAIR | {"system": "Count."}] * 2)["rows"]


def test_questions_on_a_passage_are_read_with_it(prepare):
    qas = [
        {
            "id": "1",
            "question": "Bolts?",
            "answers": [{"text": "40", "answer_start": 4}, {"text": "40 bolts"}],
        },
        {"id": "2", "question": "Nuts?", "answers": [], "is_impossible": True},
    ]
    squad = {
        "version": "2",
        "data": [{"title": "Bins", "paragraphs": [{"context": "Has 40 bolts", "qas": qas}]}],
    }
    found = prepare(json.dumps(squad), name="a.json")
    assert found["texts"] == ["user\nBolts?\n\nHas 40 bolts|\nassistant\n40|"]
    assert found["skipped"] == {"rows with no answer": 1}
    flat = {"context": "Has 40 bolts", "question": "Bolts?", "answers": {"text": ["40"], "answer_start": [4]}}
    wrapped = {"context": "Has 40 bolts", "qas": qas[:1]}
    assert prepare([flat])["texts"] == prepare([wrapped])["texts"] == found["texts"]


def test_choices_follow_their_question_and_an_apis_options_do_not(prepare):
    found = prepare([PAIR | {"choices": ["40", "41"]}, PAIR | {"options": {"temperature": 0.5}}])
    assert found["texts"] == ["user\nBolts?\n\n40\n41|\nassistant\n40|", "user\nBolts?|\nassistant\n40|"]


def test_a_tree_of_replies_is_read_along_the_best_and_a_shared_answer_is_learned_once(prepare):
    def said(role, text, *replies, **more):
        return {"message_id": text, "role": role, "text": text, "replies": list(replies), **more}

    def flat(message, parent=None):
        yield {key: cell for key, cell in message.items() if key != "replies"} | {"parent_id": parent}
        for reply in message["replies"]:
            yield from flat(reply, message["text"])

    follow_ups = [said("prompter", asked, said("assistant", answer)) for asked, answer in ("CD", "EF")]
    tree = said(
        "prompter", "A", said("assistant", "Worse", rank=1), said("assistant", "B", *follow_ups, rank=0)
    )
    for rows in ([tree], [{"message_tree_id": "t", "prompt": tree}], list(flat(tree))):
        found = prepare(rows)
        assert (found["learned"], found["texts"][0]) == ([["B", "D"], ["F"]], TWO_EXCHANGES)


def text_part(text, **more):
    return {"type": "text", "text": text, **more}


def test_claudes_export_is_read_along_the_kept_branch_in_order_with_attachments(prepare):
    def message(uuid, parent, sender, *parts, **more):
        return {"uuid": uuid, "parent_message_uuid": parent, "sender": sender, "content": list(parts), **more}

    files = {
        "attachments": [{"file_name": "a.txt", "extracted_content": "Bin 3"}],
        "files": [{"file_name": "a.txt"}],
    }
    call = {"type": "tool_use", "id": None, "name": "count", "input": {"bin": 3}}
    result = {"type": "tool_result", "name": "count", "content": [text_part("40")]}
    messages = [
        message("1", "0", "human", text_part("Bolts?"), text="Bolts?", **files),
        message("2", "1", "assistant", text_part("A fish.")),
        message("3", "1", "assistant", text_part("Let me look."), call, result, text_part("It has 40.")),
    ]
    export = {"uuid": "c", "summary": "A long account of what was said. " * 9, "chat_messages": messages}
    plain = [
        turn("user", "a.txt:\nBin 3\n\nBolts?"),
        turn("assistant", "Let me look.", tool_calls=[CALL]),
        RESULT,
        ANSWER,
    ]
    rows = [export, {"messages": plain}, export | {"current_leaf_message_uuid": "2"}]
    newest, expected, named = prepare(json.dumps(rows), name="a.json", template="qwen2_5")["rows"]
    assert newest == expected and named["learned"] == [f"A fish.{TURN_END}"]
    messages[0]["files"].append({"file_name": "bin.png"})
    with pytest.raises(UserError, match=r"bin\.png, is not text.*finetune\.drop=images"):
        prepare([export], template="qwen2_5")
    assert prepare([export], "finetune.drop=images", template="qwen2_5")["rows"] == [expected]


def test_blocks_are_paragraphs_unless_a_citation_cuts_a_sentence(prepare):
    document = {"type": "document", "title": "Bins", "source": {"type": "text", "data": "Bin 3 has 40"}}
    answer = [
        {"type": "redacted_thinking", "data": "xyz"},
        text_part("See **"),
        text_part("Bin 3", citations=[{"cited_text": "Bin 3"}]),
        text_part("**."),
        text_part("It has 40."),
    ]
    messages = [turn("user", [document, text_part("Bolts?")]), turn("assistant", answer)]
    assert prepare([{"system": [text_part("Count."), text_part("Be brief.")], "messages": messages}])[
        "texts"
    ] == [
        "system\nCount.\n\nBe brief.|\nuser\nBins\n\nBin 3 has 40\n\nBolts?|\n"
        "assistant\nSee **Bin 3**.\n\nIt has 40.|"
    ]


@pytest.mark.parametrize(
    "parts",
    [
        [
            {"type": "server_tool_use", "id": "c0", "name": "count", "input": {"bin": 3}},
            {"type": "web_search_tool_result", "tool_use_id": "c0", "content": "40"},
            text_part("It has 40."),
        ],
        [
            {"thoughtSignature": "abc", "functionCall": {"name": "count", "args": {"bin": 3}}},
            {"functionResponse": {"name": "count", "response": 40}},
            {"text": "It has 40."},
            {"text": "", "thoughtSignature": "abc"},
        ],
    ],
    ids=["Anthropic", "Gemini"],
)
def test_a_call_that_the_api_runs_itself_comes_before_its_result(prepare, parts):
    rows = [OPENAI, {"tools": TOOLS, "messages": [ASKED, turn("assistant", parts)]}]
    expected, found = prepare(rows, template="qwen2_5")["rows"]
    assert found == expected


def test_several_answer_columns_are_learned_as_json_and_recorded_with_the_prompts_field(prepare):
    rows = [{"Question": "Where is 007?", "Kind": "late", "id": "007"}, {"Question": "Hi", "Kind": "none"}]
    result = prepare(rows, "finetune.answer_field=kind,id")
    assert result["learned"] == [['{"kind": "late", "id": "007"}'], ['{"kind": "none", "id": null}']]
    assert (list(result["prompt_fields"]), list(result["answer_fields"])) == (["question"], ["kind", "id"])
