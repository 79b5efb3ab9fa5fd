"""A chat template's frame: the fixed texts, or gaps, that it puts between the parts of a conversation.

The gaps are found by rendering conversations whose texts are unique markers. Ollama runs no Jinja before
0.30, but a table of gaps is easily written as a Go template.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, Literal, NamedTuple

from jinja2 import TemplateError

from gptlab.data.chat.conversations import Call, Role, Turn
from gptlab.exporting.shipped import Shipped, Tools

# A `remark` is the text of an answer that also makes calls. A call is its `name`, then its `arguments`.
# `earlier` is any question but the last, in a template that lists the tools before the last question.
Kind = Literal[
    "start", "system", "question", "earlier", "answer", "remark", "name", "arguments", "result", "end"
]
TOOLS_MARK = "Xtools"  # in a gap, where the tools are listed
_END: tuple[Kind, str] = ("end", "")
_CALL_ID = "call00001"
_ROLES: dict[str, Role] = {"S": "system", "Q": "user", "A": "assistant"}


class Gap(NamedTuple):
    """The text before a part, and whether the template strips the part's white space."""

    text: str
    trims_start: bool = False
    trims_end: bool = False


class Listing(NamedTuple):
    """How a template writes the list of tools."""

    indent: int | None = None
    quote: str = '"'  # a single quote, where a template prints a tool without `tojson`
    separator: str = ""

    def render(self, tools: Sequence[dict[str, Any]]) -> str:
        texts = (json.dumps(tool, ensure_ascii=False, indent=self.indent) for tool in tools)
        return self.separator.join(text.replace('"', self.quote) for text in texts)


def example_tool(name: str) -> dict[str, Any]:
    properties = {"key": {"type": "string", "description": "A key"}}
    parameters = {"type": "object", "properties": properties, "required": ["key"]}
    return {
        "type": "function",
        "function": {"name": name, "description": "Looks up", "parameters": parameters},
    }


def conversation(pattern: str, word: str = "X") -> list[Turn]:
    """A turn for each letter, with texts that all differ.

    S is a system prompt, Q a question, A an answer and R a tool's result. C is a call, T a call with a
    remark, and D two calls.
    """
    turns, unanswered = [], list[Call]()
    for number, letter in enumerate(pattern):
        text = f"{word}{letter}{number}x"
        if letter in "CTD":
            names = [f"{word}call{number}{end}" for end in ("ab" if letter == "D" else "a")]
            unanswered = [Call(name, {"key": name[::-1]}, _CALL_ID) for name in names]
            turns.append(Turn("assistant", text if letter == "T" else "", calls=tuple(unanswered)))
        elif letter == "R":
            turns.append(Turn("tool", text, answers=unanswered.pop(0)))
        else:
            turns.append(Turn(_ROLES[letter], text))
    return turns


def rendered(shipped: Shipped, turns: Sequence[Turn], tools: Tools = None) -> str:
    """The prompt for these turns, or an empty string if the template refuses them."""
    with suppress(TemplateError, TypeError, LookupError):
        return shipped.prompt(turns, tools)
    return ""


@dataclass(frozen=True)
class Frame:
    # gaps[part][previous part]. A previous part that is not listed gets the first gap that is.
    gaps: dict[Kind, dict[Kind, Gap]]
    system_is_last: bool = False  # Mistral puts the system prompt before the last question
    default_system: str = ""
    listing: Listing | None = None  # in a frame for chats with tools
    tools_are_last: bool = False
    quotes_results: bool = False

    @classmethod
    def of(cls, shipped: Shipped) -> "Frame":
        """The frame for chats without tools."""
        system, _, answer, _ = turns = conversation("SQAQ")
        text = rendered(shipped, turns)
        frame = cls({}, system_is_last=text.find(system.text) > text.find(answer.text) >= 0)
        if frame.system_is_last:
            frame._find_gaps(shipped, None, ["SQAQAQ"])
        frame._find_gaps(shipped, None, ["Q", "SQ", "QAQAQ"])
        return replace(frame, default_system=frame._default_system(shipped))

    def with_tools(self, shipped: Shipped) -> "Frame | None":
        """The frame for chats with tools. None unless the template writes tools and calls as JSON."""
        tools = [example_tool("Xone"), example_tool("Xtwo")]
        *turns, result = conversation("QAQCR")
        text = rendered(shipped, [*turns, result._replace(text='X"X')], tools)
        for listing in (Listing(), Listing(indent=4), Listing(indent=2), Listing(quote="'")):
            first, second = (re.escape(listing.render([tool])) for tool in tools)
            if found := re.search(f"{first}(.*?){second}", text, re.DOTALL):
                listing = listing._replace(separator=found[1])
                frame = replace(
                    self,
                    gaps={},
                    listing=listing,
                    tools_are_last=found.start() > text.find(turns[1].text),
                    quotes_results=r'"X\"X"' in text,
                )
                frame._find_gaps(
                    shipped, tools, ["Q", "SQ", "QAQAQ", "SQAQ", "QCRCR", "QCRAQ", "QTRTR", "QDRR", "QCRQ"]
                )
                return frame if "result" in frame.gaps else None
        return None

    def prompt(self, turns: Sequence[Turn], tools: Tools = None) -> str:
        """Render the turns as this frame's Go template does."""
        if self.default_system and turns[0].role != "system":
            turns = [Turn("system", self.default_system), *turns]
        pieces: list[str] = []
        previous: Kind = "start"
        for kind, text in (*self._parts(turns), _END):
            if gaps := self.gaps.get(kind):
                gap = gaps.get(previous, next(iter(gaps.values())))
                before = gap.text
                if self.listing:
                    before = before.replace(TOOLS_MARK, self.listing.render(tools or []))
                text = text.lstrip() if gap.trims_start else text
                pieces += [before, text.rstrip() if gap.trims_end else text]
                previous = kind
        return "".join(pieces)

    def _parts(self, turns: Sequence[Turn]) -> Iterator[tuple[Kind, str]]:
        if self.system_is_last and turns[0].role == "system":  # Mistral drops it after a tool's result
            turns = [*turns[1:-1], turns[0], turns[-1]] if turns[-1].role == "user" else turns[1:]
        for index, turn in enumerate(turns):
            if turn.calls:
                if turn.text:
                    yield "remark", turn.text
                for call in turn.calls:
                    yield "name", call.name
                    yield "arguments", json.dumps(call.arguments, ensure_ascii=False)
            elif turn.role == "tool":
                quoted = json.dumps(turn.text, ensure_ascii=False)
                yield "result", quoted if self.quotes_results else turn.text
            elif turn.role == "system":
                yield "system", turn.text
            elif turn.role == "assistant":
                yield "answer", turn.text
            elif self.tools_are_last and any(later.role == "user" for later in turns[index + 1 :]):
                yield "earlier", turn.text
            else:
                yield "question", turn.text

    def _find_gaps(self, shipped: Shipped, tools: Tools, patterns: Sequence[str]) -> None:
        """Render a conversation for each pattern, and record the gaps that are not known yet."""
        if self.default_system:  # every chat then has a system prompt
            patterns = ["S" + pattern.removeprefix("S") for pattern in patterns]
        for turns in map(conversation, patterns):
            text = rendered(shipped, turns, tools)
            if self.listing and tools:
                text = text.replace(self.listing.render(tools), TOOLS_MARK)
            parts = list(self._parts(turns))
            around_parts = "".join(f"(.*?){re.escape(part)}" for _, part in parts) + "(.*)"
            if not (found := re.fullmatch(around_parts, text, re.DOTALL)):
                continue
            previous: Kind = "start"
            for (kind, part), before in zip([*parts, _END], found.groups(), strict=True):
                if previous not in self.gaps.setdefault(kind, {}):
                    self.gaps[kind][previous] = Gap(
                        before,
                        trims_start=_ignores_padding(shipped, turns, tools, part, f"\t{part}"),
                        trims_end=_ignores_padding(shipped, turns, tools, part, f"{part}\t"),
                    )
                previous = kind

    def _default_system(self, shipped: Shipped) -> str:
        """The system prompt that the template inserts when a chat has none."""
        turns = conversation("SQ")
        before, mark, after = rendered(shipped, turns).partition(turns[0].text)
        alone = rendered(shipped, turns[1:])
        found = mark and re.fullmatch(f"{re.escape(before)}(.+){re.escape(after)}", alone, re.DOTALL)
        if not found:
            return ""
        longer = conversation("QAQ")
        is_same = rendered(shipped, [Turn("system", found[1]), *longer]) == rendered(shipped, longer)
        return found[1] if is_same else ""


def shared_start(first: str, second: str) -> str:
    same = takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    return "".join(character for character, _ in same)


def _ignores_padding(shipped: Shipped, turns: Sequence[Turn], tools: Tools, text: str, padded: str) -> bool:
    """Whether the prompt stays the same when the turn that says `text` says `padded` instead."""
    if not text or all(turn.text != text for turn in turns):
        return False
    changed = [turn._replace(text=padded) if turn.text == text else turn for turn in turns]
    return rendered(shipped, changed, tools) == rendered(shipped, turns, tools)
