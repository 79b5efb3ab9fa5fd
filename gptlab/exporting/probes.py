"""What an export's check asks a server, and whether the reply says what the model's tokens do."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from gptlab.data.chat.conversations import END_THINK, THINK, Turn
from gptlab.data.chat.tokenizer import Chat
from gptlab.data.documents import composed
from gptlab.data.examples.general import MEASURED
from gptlab.data.examples.store import Tokens
from gptlab.exporting.shipped import Shipped, Tools
from gptlab.inference.matching import structure

_MOST_PROBES, _OPENING_TOKENS, _MOST_QUESTION_TOKENS = 16, 24, 1024
_MOST_REPEATS = 20  # Ollama gives up on a text after 30 like tokens
_ENDS_A_TEXT = re.compile(
    r"<.*(end|eo[stm]|/s|fim|repo|file_sep).*>", re.IGNORECASE
)  # to llama.cpp, by its name


class Probe(NamedTuple):
    turns: list[Turn]
    tools: Tools
    text: str  # the prompt that the run makes of them
    ids: list[int]

    @classmethod
    def of(cls, shipped: Shipped, turns: list[Turn], tools: Tools = None) -> "Probe":
        chat = shipped.chat
        if shipped.plain:
            return cls(turns, None, turns[-1].text, chat.prompt_ids(turns[-1].text, raw=True))
        text = shipped.prompt(turns, tools)
        return cls(turns, tools, text, chat.encode([text])[0])

    @property
    def request(self) -> dict[str, Any]:
        messages = [{"role": turn.role, "content": turn.text} for turn in self.turns]
        return {"messages": messages, "tools": self.tools} if self.tools else {"messages": messages}


class Reply(NamedTuple):
    """A server takes reasoning and calls out of the model's text."""

    text: str  # with any reasoning, and single spaces between words
    calls: list[tuple[str, Any]]

    @classmethod
    def served(cls, message: Mapping[str, Any]) -> "Reply":
        """In OpenAI's form or Ollama's."""
        parts = (message.get(key) or "" for key in ("reasoning_content", "thinking", "content"))
        functions = [call["function"] for call in message.get("tool_calls") or ()]
        return cls(
            _spaced(" ".join(parts)), [(call["name"], _parsed(call["arguments"])) for call in functions]
        )

    @classmethod
    def written(cls, text: str, tools: Tools = None) -> "Reply":
        """Of the model's own text."""
        names = [tool["function"]["name"] for tool in tools or ()]
        objects = [
            value for found in structure(text)[0] for value in (found if isinstance(found, list) else [found])
        ]
        calls = [
            (value["name"], value.get("arguments", value.get("parameters")))
            for value in objects
            if isinstance(value, dict) and value.get("name") in names
        ]
        return cls(_spaced(text), calls)

    def says(self, expected: "Reply") -> bool:
        return self.calls == expected.calls if expected.calls else self.text == expected.text


def _spaced(text: str) -> str:
    return " ".join(text.replace(THINK, " ").replace(END_THINK, " ").split())


def _parsed(arguments: Any) -> Any:
    try:
        return json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        return arguments


def probes_from(shipped: Shipped, samples: Sequence[Tokens], most_tokens: int) -> list[Probe]:
    """The samples' questions with their tools, or the openings of texts. Failing those, general ones."""
    general = ((text, None) for text in MEASURED)
    for questions in (_questions(shipped, samples), general):
        probes: dict[str, Probe] = {}
        for text, tools in questions:
            text = known(shipped.chat, text).strip()
            while text and len((probe := Probe.of(shipped, [Turn("user", text)], tools)).ids) > most_tokens:
                text = text[: len(text) // 2].strip()
            if text:
                probes[probe.text] = probe
            if len(probes) == _MOST_PROBES:
                break
        if probes:
            return list(probes.values())
    return []


def _questions(shipped: Shipped, samples: Sequence[Tokens]) -> Iterator[tuple[str, Tools]]:
    chat = shipped.chat
    for ids, labelled in samples:
        answer_at = int(labelled.argmax())
        if shipped.plain:
            opening = chat.tokenizer.decode(ids[:_OPENING_TOKENS], skip_special_tokens=True)
            yield opening[: 4 * _OPENING_TOKENS].replace("\ufffd", ""), None
        elif answer_at > 1:
            prompt = chat.tokenizer.decode(ids[:answer_at])
            tools = [value for value in structure(prompt)[0] if _is_a_tool(value)]
            question = chat.template.question_in(prompt)
            if tools and (listed := question.rfind("}\n\n")) >= 0:  # Llama lists them in the question's turn
                question = question[listed + 1 :]
            ending = chat.tokenizer.decode(chat.encode([question])[0][-_MOST_QUESTION_TOKENS:])
            yield ending, tools if tools and chat.template.shows_tools else None


def _is_a_tool(value: Any) -> bool:
    function = value.get("function") if isinstance(value, dict) else None
    return isinstance(function, dict) and "name" in function and value.get("type") == "function"


def known(chat: Chat, text: str) -> str:
    """Without the characters that a char tokenizer lacks."""
    lacking = {sign for sign in set(text) if chat.lacks([sign])}
    return composed("".join(sign for sign in text if sign not in lacking))


def text_of(chat: Chat, tokens: list[int]) -> str:
    written = [token for token in tokens if token not in chat.stop_ids]
    return chat.tokenizer.decode(written, clean_up_tokenization_spaces=False)


def servable(chat: Chat, tokens: list[int]) -> list[int]:
    """As many of the first tokens as a server sends. A model that has learned little writes others too."""
    added, count = chat.tokenizer.added_tokens_decoder, 0
    for token in tokens:
        ends = token in added and token not in chat.stop_ids and _ENDS_A_TEXT.fullmatch(str(added[token]))
        if ends or token >= len(chat.tokenizer):
            break
        count += 1

    pieces = [text_of(chat, [token]).strip() for token in tokens[:count]]

    def is_whole(first: list[int]) -> bool:
        repeats = max((len(list(run)) for _, run in groupby(pieces[: len(first)])), default=0)
        return repeats <= _MOST_REPEATS and not {"\ufffd", "\0"} & set(text_of(chat, first))

    while not is_whole(tokens[:count]):
        count -= 1
    return tokens[:count]
