"""One typed conversation, which every layout of rows is read into and every chat template is given."""

import json
import shlex
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from gptlab.errors import UserError

Role = Literal["system", "user", "assistant", "tool"]
Message = dict[str, str]  # a role and its content, as they are typed in a chat
Tools = list[dict[str, Any]]  # JSON schemas, as OpenAI's API takes them

THINK, END_THINK = "<think>", "</think>"


class Unsupported(Exception):
    """A row means something that cannot be honoured. The message gives the cause and the remedy.

    Such a row is not broken, so `data.skip_bad_rows` does not pass over it.
    """

    def __init__(self, message: str, drop: str) -> None:
        super().__init__(message)
        self.drop = drop  # the value of `finetune.drop` that lets it pass

    def at(self, name: str, place: str) -> "Refusal":
        refusal = Refusal(f"{name}, {place}: {self}.")
        refusal.drop = self.drop
        return refusal


class Refusal(UserError):
    drop = ""

    def keeping(self, dropped: str | None) -> "Refusal":
        """With advice that adds to the `finetune.drop` that was given, since a second would replace it."""
        if not dropped:
            return self
        given = shlex.quote(dropped.strip("[],"))
        refusal = Refusal(str(self).replace("finetune.drop=", f"finetune.drop={given},"))
        refusal.drop = self.drop
        return refusal


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]
    id: str = ""


class Turn(NamedTuple):
    role: Role
    text: str
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    answers: Call | None = None  # of a tool's result: the call, if the row shows one
    learned: bool = True  # false for an answer with a weight of 0, which is only context

    @property
    def is_empty(self) -> bool:
        return not (self.calls or self.text.strip())

    @property
    def is_plain(self) -> bool:
        return not (self.reasoning or self.calls or THINK in self.text)

    @property
    def has_reasoning(self) -> bool:
        return bool(self.reasoning) or (THINK in self.text and bool(self.thought_apart().reasoning))

    def thought_apart(self) -> "Turn":
        """With a think block at the start of its text as its reasoning."""
        thought, closed, answer = self.text.partition(END_THINK)
        if not (closed and self.role == "assistant" and thought.lstrip().startswith(THINK)):
            return self
        thoughts = dict.fromkeys([self.reasoning, thought.lstrip().removeprefix(THINK).strip("\n")])
        return self._replace(text=answer.lstrip("\n"), reasoning="\n\n".join(filter(str.strip, thoughts)))

    def thought_inline(self) -> "Turn":
        """The reverse."""
        if not self.reasoning:
            return self
        text, reasoning = (apart := self.thought_apart()).text, apart.reasoning
        return self._replace(text=f"{THINK}\n{reasoning}\n{END_THINK}\n\n{text}", reasoning="")


@dataclass(frozen=True, slots=True)
class Conversation:
    turns: list[Turn]
    tools: Tools | None = None

    @property
    def system(self) -> str | None:
        return self.turns[0].text if self.turns and self.turns[0].role == "system" else None

    def answers(self) -> list[int]:
        """Where the turns stand that are learned. One that opens the conversation has no prompt to follow."""
        return [
            at
            for at, turn in enumerate(self.turns)
            if at and turn.role == "assistant" and turn.learned and not turn.is_empty
        ]

    def key(self) -> bytes:
        """What makes two conversations copies of each other."""
        turns = [
            {"role": turn.role, "content": turn.text} | ({"more": turn[2:]} if turn[2:] != _PLAIN else {})
            for turn in self.turns
        ]
        return _ENCODER.encode([turns, self.tools] if self.tools else turns).encode()

    def transcript(self) -> str:
        """As a text for pretraining, which has no template."""
        parts = [f"Tools:\n{json.dumps(self.tools, ensure_ascii=False)}"] if self.tools else []
        for turn in filter(lambda turn: not turn.is_empty, self.turns):
            calls = (f"{call.name}({json.dumps(call.arguments, ensure_ascii=False)})" for call in turn.calls)
            parts.append(
                "\n".join(filter(None, [f"{turn.role.title()}:", turn.thought_inline().text, *calls]))
            )
        return "\n\n".join(parts)


_PLAIN, _ENCODER = Turn("user", "")[2:], json.JSONEncoder(default=str, check_circular=False)


def as_context(turns: Iterable[Turn]) -> list[Turn]:
    """The same turns, with none of their answers learned."""
    return [turn._replace(learned=turn.role != "assistant") for turn in turns]


def without(turns: Iterable[Turn], dropped: Collection[str]) -> list[Turn]:
    """Leave out the `reasoning`, or the `tool_calls` with their results."""
    if "reasoning" in dropped:
        turns = (turn.thought_apart()._replace(reasoning="") for turn in turns)
    if "tool_calls" in dropped:
        said = (turn for turn in turns if turn.role != "tool" and (turn.text.strip() or not turn.calls))
        turns = (turn._replace(calls=()) for turn in said)
    return list(turns)


def merged(turns: Iterable[Turn]) -> list[Turn]:
    """Most templates refuse two turns in a row by one speaker. Each tool result also gets its call."""
    kept: list[Turn] = []
    waiting: list[Call] = []
    for turn in turns:
        if turn.role == "tool":
            turn = turn._replace(answers=_answered(turn.answers, waiting))
        elif turn.calls:
            calls = (
                call._replace(id=call.id or f"c{len(kept):04d}{len(waiting) + n:04d}")
                for n, call in enumerate(turn.calls)
            )
            turn = turn._replace(calls=tuple(calls))
            waiting += turn.calls
        elif turn.role == "user":
            waiting.clear()
        if kept and (last := kept[-1]).role == turn.role != "tool" and last.learned == turn.learned:
            pairs = ((last.text, turn.text), (last.reasoning, turn.reasoning))
            text, reasoning = ("\n\n".join(filter(None, pair)) for pair in pairs)
            turn = last._replace(text=text, reasoning=reasoning, calls=last.calls + turn.calls)
            kept.pop()
        kept.append(turn)
    return kept


def _answered(named: Call | None, waiting: list[Call]) -> Call | None:
    """The call with that id, else the first with that name, else the first. It waits no longer."""
    if not waiting:
        return named
    by_id = [call for call in waiting if named and call.id == named.id]
    by_name = [call for call in waiting if named and call.name == named.name]
    waiting.remove(call := (by_id or by_name or waiting)[0])
    return call
