"""The questions, or probes, that an export's check asks a server, and the replies that it compares."""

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
from gptlab.judging.matching import structure

_MOST_PROBES, _OPENING_TOKENS, _MOST_QUESTION_TOKENS = 16, 24, 1024
_MOST_REPEATS = 20  # Ollama gives up on a text after 30 equal tokens in a row
# llama.cpp may take a special token with such a name for an end token.
_ENDS_A_TEXT = re.compile(r"<.*(end|eo[stm]|/s|fim|repo|file_sep).*>", re.IGNORECASE)


class Probe(NamedTuple):
    turns: list[Turn]
    tools: Tools
    text: str  # the prompt that the run's template makes of the turns and tools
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
    """An answer in a form that can be compared, since a server splits off reasoning and tool calls."""

    text: str  # with any reasoning, and single spaces between words
    calls: list[tuple[str, Any]]  # each tool's name and arguments

    @classmethod
    def served(cls, message: Mapping[str, Any]) -> "Reply":
        """Read a server's message, in OpenAI's form or Ollama's."""
        parts = (message.get(key) or "" for key in ("reasoning_content", "thinking", "content"))
        functions = [call["function"] for call in message.get("tool_calls") or ()]
        return cls(
            _spaced(" ".join(parts)), [(call["name"], _parsed(call["arguments"])) for call in functions]
        )

    @classmethod
    def written(cls, text: str, tools: Tools = None) -> "Reply":
        """Read the raw text that the model wrote."""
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

    def matches(self, expected: "Reply") -> bool:
        return self.calls == expected.calls if expected.calls else self.text == expected.text


def _spaced(text: str) -> str:
    return " ".join(text.replace(THINK, " ").replace(END_THINK, " ").split())


def _parsed(arguments: Any) -> Any:
    try:
        return json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        return arguments


def probes_from(shipped: Shipped, samples: Sequence[Tokens], most_tokens: int) -> list[Probe]:
    """The samples' questions with their tools, or the openings of texts, or else general questions."""
    general = ((text, None) for text in MEASURED)
    for questions in (_questions(shipped, samples), general):
        probes: dict[str, Probe] = {}
        for text, tools in questions:
            text = encodable(shipped.chat, text).strip()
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
            # Llama lists the tools in the question's turn.
            if tools and (end_of_tools := question.rfind("}\n\n")) >= 0:
                question = question[end_of_tools + 1 :]
            ending = chat.tokenizer.decode(chat.encode([question])[0][-_MOST_QUESTION_TOKENS:])
            yield ending, tools if tools and chat.template.shows_tools else None


def _is_a_tool(value: Any) -> bool:
    function = value.get("function") if isinstance(value, dict) else None
    return isinstance(function, dict) and "name" in function and value.get("type") == "function"


def encodable(chat: Chat, text: str) -> str:
    """The text without the characters that a char tokenizer lacks."""
    lacking = {character for character in set(text) if chat.lacks([character])}
    return composed("".join(character for character in text if character not in lacking))


def text_of(chat: Chat, tokens: list[int]) -> str:
    written = [token for token in tokens if token not in chat.stop_ids]
    return chat.tokenizer.decode(written, clean_up_tokenization_spaces=False)


def servable(chat: Chat, tokens: list[int]) -> list[int]:
    """The longest prefix of the tokens that a server sends unchanged.

    A barely trained model also writes stray end tokens, ids without a token, half characters and long
    repeats, which a server cuts off or rewrites.
    """
    added, count = chat.tokenizer.added_tokens_decoder, 0
    for token in tokens:
        ends = token in added and token not in chat.stop_ids and _ENDS_A_TEXT.fullmatch(str(added[token]))
        if ends or token >= len(chat.tokenizer):
            break
        count += 1

    pieces = [text_of(chat, [token]).strip() for token in tokens[:count]]

    def is_sendable(prefix: list[int]) -> bool:
        repeats = max((len(list(run)) for _, run in groupby(pieces[: len(prefix)])), default=0)
        return repeats <= _MOST_REPEATS and not {"\ufffd", "\0"} & set(text_of(chat, prefix))

    while not is_sendable(tokens[:count]):
        count -= 1
    return tokens[:count]
