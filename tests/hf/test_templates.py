"""Labels under every chat template that trl ships, against what stock transformers renders."""

import copy
import functools
import re
from types import SimpleNamespace

import numpy as np
import pytest
from jinja2.exceptions import SecurityError

from gptlab.config.schema import DataConfig, FinetuningConfig, TrainConfig, TrainingConfig
from gptlab.data.chat.rendering import DEFAULT_MODE
from gptlab.data.chat.template import Template
from gptlab.data.chat.tokenizer import Chat
from gptlab.data.documents import unwatched
from gptlab.data.examples.splits import Wanted
from gptlab.datasets.examples import ExampleDataset
from gptlab.errors import UserError
from tests.hf.support import END, TEMPLATES, make_tokenizer, write_jsonl

FOR_IMAGES = re.compile("idefics|llava|smolvlm(_training)?$")  # they show no turn whose content is a string
NAMES = sorted(path.stem for path in TEMPLATES.glob("*.jinja") if not FOR_IMAGES.match(path.stem))
# The markers that the real vocabularies have as single tokens.
MARKER = re.compile(
    r"<[|｜][\w▁/]+[|｜]>|<\|\w+>|<\w+\|>|</?think>|<(?:start|end)_of_\w+>|\[/?(?:INST|THINK|TOOL_\w+)\]|</?assistant>"
)

SYSTEM, ASKED, AGAIN = (
    {"role": role, "content": text}
    for role, text in (("system", "PERSONA"), ("user", "ASKED"), ("user", "AGAIN"))
)
FIRST, SECOND = ({"role": "assistant", "content": text} for text in ("FIRST", "SECOND"))
PARAMETERS = {
    "type": "object",
    "properties": {"bin": {"type": "string", "description": "Which"}},
    "required": ["bin"],
}
TOOLS = [
    {"type": "function", "function": {"name": "count", "description": "PURPOSE", "parameters": PARAMETERS}}
]
CALL = {
    "id": "abcdefghi",
    "type": "function",
    "function": {"name": "count", "arguments": {"bin": "ARGUMENT"}},
}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT = {"role": "tool", "content": "RESULT", "tool_call_id": "abcdefghi", "name": "count"}


@functools.cache
def _tokenizer():
    return make_tokenizer()


class Trial:
    def __init__(self, name, folder):
        self.source, self._folder = (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8"), folder
        self._tokenizer = copy.deepcopy(_tokenizer())
        self._tokenizer.add_tokens(sorted(set(MARKER.findall(self.source))), special_tokens=True)

    def stock(self, messages, **options):
        """By the template as it is shipped; empty if it refuses."""
        try:
            return self._tokenizer.apply_chat_template(
                messages, chat_template=self.source, tokenize=False, **options
            )
        except Exception:
            return ""

    def prepare(self, messages, drop=None, **row):
        tokenizer = copy.deepcopy(self._tokenizer)
        tokenizer.chat_template = self.source
        path = write_jsonl(self._folder / "a.jsonl", [{"messages": messages, **row}])
        other = write_jsonl(self._folder / "b.jsonl", [{"messages": [AGAIN, SECOND]}])
        config = TrainConfig(
            train=TrainingConfig(seq_len=8192),
            data=DataConfig(path=str(path), val_path=str(other)),
            finetune=FinetuningConfig(drop=drop),
        )
        chat = Chat.choose(tokenizer, [tokenizer.convert_tokens_to_ids(END)], "model")
        data = ExampleDataset.prepare(config, SimpleNamespace(most_positions=None), chat, Wanted(), unwatched)
        self.rows = [row for row in data.dump() if row["split"] == "train"]
        self.learned = [text for row in self.rows for text in row["learned"]]
        self.saved = tokenizer
        # Each answer ends with one stop token, and follows the very ids that stock tools would prompt with.
        answers = [at for at, turn in enumerate(messages) if turn["role"] == "assistant"]
        spans = [
            (ids[:start].tolist(), ids[start:end].tolist())
            for ids, labelled in data.train
            for start, end in np.flatnonzero(np.diff([0, *labelled, 0])).reshape(-1, 2)
        ]
        for _, answer in spans:
            assert [token in data.chat.stop_ids for token in answer] == [False] * (len(answer) - 1) + [True]
        for at, (prompt, _) in zip(answers, spans, strict=True) if not drop else ():
            try:
                stock = tokenizer.apply_chat_template(
                    messages[:at], add_generation_prompt=True, tokenize=True, **row
                )
            except TypeError:  # DeepSeek's take a call's arguments only as a string
                continue
            assert (
                tokenizer.decode(prompt) == tokenizer.decode(stock["input_ids"])
                and prompt == stock["input_ids"]
            )
        return self.learned


def test_the_templates_are_found():
    assert len(NAMES) > 100


def holds(texts, *words):
    return [[word for word in words if word in text] for text in texts]


@pytest.mark.quick_cases(8)
@pytest.mark.parametrize("name", NAMES)
def test_loss_falls_on_what_the_model_must_produce_and_what_cannot_be_shown_is_refused(name, tmp_path):
    trial = Trial(name, tmp_path)
    words = ("PERSONA", "ASKED", "AGAIN", "FIRST", "SECOND", "PURPOSE", "ARGUMENT", "RESULT", "THOUGHT")

    assert holds(trial.prepare([SYSTEM, ASKED, FIRST, AGAIN, SECOND]), *words) == [["FIRST"], ["SECOND"]]
    assert holds([trial.rows[-1]["text"]], *words) == [list(words[:5])]
    assert "PERSONA" in trial.saved.apply_chat_template([ASKED], add_generation_prompt=True, tokenize=False)

    trial.prepare([ASKED, FIRST])
    (text,), whole = (
        (row["text"] for row in trial.rows),
        trial.saved.apply_chat_template([ASKED, FIRST], tokenize=False),
    )
    assert whole.startswith(text) or text == whole + trial.saved.eos_token
    turn = text.partition("ASKED")[2]
    assert turn.count("<think>") <= min(1, turn.count("</think>"))

    field = FIRST | {"reasoning_content": "THOUGHT"}
    inline = FIRST | {"content": "<think>\nTHOUGHT\n</think>\n\nFIRST"}
    for answer in (field, inline):
        texts = (trial.stock([ASKED, answer], enable_thinking=on) for on in (True, False))
        can = any("THOUGHT" in text and "</think><think>" not in text for text in texts)
        try:
            assert holds(trial.prepare([ASKED, answer]), *words) == [["FIRST", "THOUGHT"]]
            turn = trial.rows[0]["text"].partition("ASKED")[2]
            assert turn.count("THOUGHT") == 1 and turn.count("<think>") == turn.count("</think>") <= 1
        except UserError as error:
            assert not can and "finetune.drop=reasoning" in str(error)
            assert holds(trial.prepare([ASKED, answer], "reasoning"), *words) == [["FIRST"]]

    calls = [ASKED, CALLING, RESULT, FIRST]
    shown = trial.stock(calls, tools=TOOLS)
    try:
        assert holds(trial.prepare(calls, tools=TOOLS), *words) == [["ARGUMENT"], ["FIRST"]]
        assert holds([trial.rows[-1]["text"]], "PURPOSE", "ARGUMENT", "RESULT") == [
            ["PURPOSE", "ARGUMENT", "RESULT"]
        ]
    except UserError as error:
        assert not all(word in shown for word in ("PURPOSE", "ARGUMENT", "RESULT"))
        drop = re.search(r"finetune\.drop=([\w,]+)", str(error))[1]
        expected = [["FIRST"]] if "tool_calls" in drop else [["ARGUMENT"], ["FIRST"]]
        assert holds(trial.prepare(calls, drop, tools=TOOLS), *words) == expected


@pytest.mark.parametrize(
    "source",
    ["{{ messages[0].__class__.__mro__ }}", "{{ messages.append(1) }}", "{{ messages[0].update(a=1) }}"],
    ids=["internals", "a list", "a message"],
)
def test_a_template_can_neither_reach_python_nor_change_its_messages(source):
    template = Template(source, make_tokenizer())
    messages = [{"role": "user", "content": "Hi"}]
    with pytest.raises(SecurityError):
        template.render(messages, None, DEFAULT_MODE, prompt=True)
    with pytest.raises(SecurityError):
        template.render_as_saved(messages)
