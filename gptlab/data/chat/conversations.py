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
_KEY_ENCODER = json.JSONEncoder(default=str, check_circular=False)


class Unsupported(Exception):
    """A row means something that cannot be honoured. The message gives the cause and the remedy.

    Such a row is not broken, so `data.skip_bad_rows` does not pass over it.
    """

    def __init__(self, message: str, drop: str) -> None:
        super().__init__(message)
        self.drop = drop  # the value of `finetune.drop` that lets it pass

    def at(self, name: str, place: str) -> "Refusal":
        return Refusal(f"{name}, {place}: {self}.", self.drop)


class Refusal(UserError):
    """Rows that are refused for what training on them would leave out or guess."""

    def __init__(self, message: str, drop: str = "") -> None:
        super().__init__(message)
        self.drop = drop  # the value of `finetune.drop` that lets them pass, if one does

    def keeping(self, dropped: str | None) -> "Refusal":
        """The refusal with the given `finetune.drop` added to its advice, since a second would replace it."""
        if not dropped:
            return self
        given = shlex.quote(dropped.strip("[],"))
        return Refusal(str(self).replace("finetune.drop=", f"finetune.drop={given},"), self.drop)


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]
    id: str = ""


class Turn(NamedTuple):
    role: Role
    text: str
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    answers: Call | None = None  # in a tool's result: the call that it answers, if the row shows one
    learned: bool = True  # false for an answer with a weight of 0, which is only context

    @property
    def is_empty(self) -> bool:
        return not (self.calls or self.text.strip())

    @property
    def is_plain(self) -> bool:
        """Whether the turn is only text, with no reasoning and no call."""
        return not (self.reasoning or self.calls or THINK in self.text)

    @property
    def has_reasoning(self) -> bool:
        return bool(self.reasoning) or (THINK in self.text and bool(self.thought_apart().reasoning))

    def thought_apart(self) -> "Turn":
        """The turn with a think block at the start of its text moved into `reasoning`."""
        thought, closed, answer = self.text.partition(END_THINK)
        if not (closed and self.role == "assistant" and thought.lstrip().startswith(THINK)):
            return self
        thoughts = dict.fromkeys([self.reasoning, thought.lstrip().removeprefix(THINK).strip("\n")])
        return self._replace(text=answer.lstrip("\n"), reasoning="\n\n".join(filter(str.strip, thoughts)))

    def thought_inline(self) -> "Turn":
        """The turn with its reasoning written as a think block at the start of its text."""
        if not self.reasoning:
            return self
        apart = self.thought_apart()
        return self._replace(text=f"{THINK}\n{apart.reasoning}\n{END_THINK}\n\n{apart.text}", reasoning="")


@dataclass(frozen=True, slots=True)
class Conversation:
    turns: list[Turn]
    tools: Tools | None = None

    @property
    def system(self) -> str | None:
        return self.turns[0].text if self.turns and self.turns[0].role == "system" else None

    def answers(self) -> list[int]:
        """The indices of the turns that are learned. An answer that opens the conversation is not."""
        return [
            index
            for index, turn in enumerate(self.turns)
            if index > 0 and turn.role == "assistant" and turn.learned and not turn.is_empty
        ]

    def key(self) -> bytes:
        """Copies have equal keys. The validation split is chosen by their hashes, so they must not change."""
        turns = list(map(_turn_key, self.turns))
        return _KEY_ENCODER.encode([turns, self.tools] if self.tools else turns).encode()

    def transcript(self) -> str:
        """The conversation as a text for pretraining, which has no template."""
        paragraphs = []
        if self.tools:
            paragraphs.append(f"Tools:\n{json.dumps(self.tools, ensure_ascii=False)}")
        for turn in self.turns:
            if turn.is_empty:
                continue
            calls = (f"{call.name}({json.dumps(call.arguments, ensure_ascii=False)})" for call in turn.calls)
            lines = [f"{turn.role.title()}:", turn.thought_inline().text, *calls]
            paragraphs.append("\n".join(filter(None, lines)))
        return "\n\n".join(paragraphs)


def _turn_key(turn: Turn) -> dict[str, Any]:
    key: dict[str, Any] = {"role": turn.role, "content": turn.text}
    if turn.reasoning or turn.calls or turn.answers or not turn.learned:
        key["more"] = (turn.reasoning, turn.calls, turn.answers, turn.learned)
    return key


def as_context(turns: Iterable[Turn]) -> list[Turn]:
    """The same turns, with none of their answers learned."""
    return [turn._replace(learned=turn.role != "assistant") for turn in turns]


def without(turns: Iterable[Turn], dropped: Collection[str]) -> list[Turn]:
    """Leave out the `reasoning`, or the `tool_calls` with their results, if `dropped` names them."""
    if "reasoning" in dropped:
        turns = (turn.thought_apart()._replace(reasoning="") for turn in turns)
    if "tool_calls" in dropped:
        spoken = (turn for turn in turns if turn.role != "tool" and (turn.text.strip() or not turn.calls))
        turns = (turn._replace(calls=()) for turn in spoken)
    return list(turns)


def merged(turns: Iterable[Turn]) -> list[Turn]:
    """Join two turns in a row by one speaker, which most templates refuse, and link results to calls."""
    kept: list[Turn] = []
    unanswered: list[Call] = []
    for turn in turns:
        if turn.role == "tool":
            turn = turn._replace(answers=_take_call(turn.answers, unanswered))
        elif turn.calls:
            calls = (
                call._replace(id=call.id or f"c{len(kept):04d}{number:04d}")
                for number, call in enumerate(turn.calls, len(unanswered))
            )
            turn = turn._replace(calls=tuple(calls))
            unanswered += turn.calls
        elif turn.role == "user":
            unanswered.clear()
        if kept and turn.role != "tool" and kept[-1].role == turn.role and kept[-1].learned == turn.learned:
            turn = _joined(kept.pop(), turn)
        kept.append(turn)
    return kept


def _joined(first: Turn, second: Turn) -> Turn:
    return first._replace(
        text="\n\n".join(filter(None, [first.text, second.text])),
        reasoning="\n\n".join(filter(None, [first.reasoning, second.reasoning])),
        calls=first.calls + second.calls,
    )


def _take_call(named: Call | None, unanswered: list[Call]) -> Call | None:
    """Remove and return the call that a result answers: by its id, else by its name, else the first."""
    if not unanswered:
        return named
    by_id = [call for call in unanswered if named and call.id == named.id]
    by_name = [call for call in unanswered if named and call.name == named.name]
    call = (by_id or by_name or unanswered)[0]
    unanswered.remove(call)
    return call
