"""What a chat template puts between the parts of a conversation, found by asking it with marked ones.

Ollama cannot run Jinja everywhere, but a table of those gaps is easily written in its own language.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, Literal, NamedTuple

from jinja2 import TemplateError

from gptlab.data.chat.conversations import Call, Turn
from gptlab.exporting.shipped import Shipped, Tools

# A `remark` is the text of an answer that also makes calls. A call is its `name`, then its `arguments`.
# `earlier` is any question but the last, where the template lists the tools before the last alone.
Kind = Literal[
    "start", "system", "question", "earlier", "answer", "remark", "name", "arguments", "result", "end"
]
TOOLS_MARK = "Xtools"  # in a gap, where the tools are listed
_CALL_ID = "call00001"


class Gap(NamedTuple):
    """What stands before a part, and whether the part loses its white space."""

    text: str
    trims_start: bool = False
    trims_end: bool = False


class Listing(NamedTuple):
    """How tools are written."""

    indent: int | None = None
    quote: str = '"'  # Python's own, where a template prints a tool without `tojson`
    separator: str = ""

    def of(self, tools: Sequence[dict[str, Any]]) -> str:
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
            turns.append(Turn({"S": "system", "Q": "user", "A": "assistant"}[letter], text))  # type: ignore[arg-type]
    return turns


def rendered(shipped: Shipped, turns: Sequence[Turn], tools: Tools = None) -> str:
    """Empty if the template refuses them."""
    with suppress(TemplateError, TypeError, LookupError):
        return shipped.prompt(turns, tools)
    return ""


@dataclass(frozen=True)
class Frame:
    gaps: dict[Kind, dict[Kind, Gap]]  # by the part, and the one before it. The first stands in for the rest
    system_is_last: bool = False  # Mistral puts it before the last question, not the first
    default_system: str = ""
    listing: Listing | None = None  # in a frame for chats with tools
    tools_are_last: bool = False
    quotes_results: bool = False

    @classmethod
    def of(cls, shipped: Shipped) -> "Frame":
        """For chats without tools."""
        system, _, answer, _ = turns = conversation("SQAQ")
        text = rendered(shipped, turns)
        frame = cls({}, system_is_last=text.find(system.text) > text.find(answer.text) >= 0)
        frame._ask(shipped, None, ["SQAQAQ"] if frame.system_is_last else [])
        frame._ask(shipped, None, ["Q", "SQ", "QAQAQ"])
        return replace(frame, default_system=frame._default_system(shipped))

    def with_tools(self, shipped: Shipped) -> "Frame | None":
        """None unless the template writes tools and the arguments of calls as JSON."""
        tools = [example_tool("Xone"), example_tool("Xtwo")]
        *turns, result = conversation("QAQCR")
        text = rendered(shipped, [*turns, result._replace(text='X"X')], tools)
        for listing in (Listing(), Listing(indent=4), Listing(indent=2), Listing(quote="'")):
            first, second = (re.escape(listing.of([tool])) for tool in tools)
            if found := re.search(f"{first}(.*?){second}", text, re.DOTALL):
                listing = listing._replace(separator=found[1])
                are_last, quotes = found.start() > text.find(turns[1].text), r'"X\"X"' in text
                frame = replace(
                    self, gaps={}, listing=listing, tools_are_last=are_last, quotes_results=quotes
                )
                frame._ask(
                    shipped, tools, ["Q", "SQ", "QAQAQ", "SQAQ", "QCRCR", "QCRAQ", "QTRTR", "QDRR", "QCRQ"]
                )
                return frame if "result" in frame.gaps else None
        return None

    def prompt(self, turns: Sequence[Turn], tools: Tools = None) -> str:
        """What the Go template makes of them."""
        if self.default_system and turns[0].role != "system":
            turns = [Turn("system", self.default_system), *turns]
        pieces, last = list[str](), "start"
        for kind, text in (*self._parts(turns), ("end", "")):
            if gaps := self.gaps.get(kind):
                gap = gaps.get(last, next(iter(gaps.values())))  # type: ignore[call-overload]
                before = (
                    gap.text.replace(TOOLS_MARK, self.listing.of(tools or [])) if self.listing else gap.text
                )
                text = text.lstrip() if gap.trims_start else text
                pieces += [before, text.rstrip() if gap.trims_end else text]
                last = kind
        return "".join(pieces)

    def _parts(self, turns: Sequence[Turn]) -> Iterator[tuple[Kind, str]]:
        if self.system_is_last and turns[0].role == "system":  # and left out after a tool's result
            turns = [*turns[1:-1], turns[0], turns[-1]] if turns[-1].role == "user" else turns[1:]
        for at, turn in enumerate(turns):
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
            elif self.tools_are_last and any(later.role == "user" for later in turns[at + 1 :]):
                yield "earlier", turn.text
            else:
                yield "question", turn.text

    def _ask(self, shipped: Shipped, tools: Tools, patterns: Sequence[str]) -> None:
        """Note each gap in those conversations that is not known yet."""
        if self.default_system:  # so no chat is without one
            patterns = ["S" + pattern.removeprefix("S") for pattern in patterns]
        for turns in map(conversation, patterns):
            text = whole = rendered(shipped, turns, tools)
            if self.listing and tools:
                text = text.replace(self.listing.of(tools), TOOLS_MARK)
            parts = list(self._parts(turns))
            found = re.fullmatch(
                "".join(f"(.*?){re.escape(part)}" for _, part in parts) + "(.*)", text, re.DOTALL
            )
            last: Kind = "start"
            for (kind, part), before in zip(
                [*parts, ("end", "")], found.groups() if found else (), strict=False
            ):
                if last not in self.gaps.setdefault(kind, {}):
                    is_a_text = any(turn.text == part for turn in turns if part)
                    start, end = (
                        is_a_text and rendered(shipped, _with_text(turns, part, padded), tools) == whole
                        for padded in (f"\t{part}", f"{part}\t")
                    )
                    self.gaps[kind][last] = Gap(before, start, end)
                last = kind

    def _default_system(self, shipped: Shipped) -> str:
        """The system prompt that gives the same text as none does."""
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
    return "".join(sign for sign, _ in same)


def _with_text(turns: Sequence[Turn], old: str, new: str) -> list[Turn]:
    return [turn._replace(text=new) if turn.text == old else turn for turn in turns]
