"""How rows say that one answer is better than another, or that an answer is good or bad."""

import re
from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile
from typing import Any

from gptlab.data.chat.conversations import Conversation, Turn, Unsupported
from gptlab.data.chat.records import Record, as_flag, as_json, as_number
from gptlab.data.chat.turns import role_of
from gptlab.data.readers.fields import fold, is_blank

_ENDINGS = ("", "_response", "_answer", "_completion", "_messages", "_output", "_reply", "_text")
_BETTER_AND_WORSE = (
    *(("chosen", "rejected"), ("preferred", "non_preferred"), ("preferred", "dispreferred")),
    *(("preferred", "rejected"), ("accepted", "rejected"), ("good", "bad"), ("better", "worse")),
)
PAIR_FIELDS = (
    *((better + end, worse + end) for better, worse in _BETTER_AND_WORSE for end in _ENDINGS),
    *((f"{start}_chosen", f"{start}_rejected") for start in ("response", "answer", "text")),
)
# Those that mean a preference even without their other half.
SURELY_OF_A_PAIR = re.compile(
    r"(chosen|rejected)(_(response|answer|completion|messages))?|non_preferred_output"
)
LABEL_FIELDS = ("label", "kto_tag")
_WORDS = {
    **dict.fromkeys(("good", "+1", "chosen", "desirable", "thumbs_up", "👍"), True),
    **dict.fromkeys(("bad", "-1", "rejected", "undesirable", "thumbs_down", "👎"), False),
}
# In a field that nobody has called a rating, these may as well be a sentiment or a direction.
_LOOSE_WORDS = {
    **dict.fromkeys(("positive", "up", "like", "liked", "correct", "right", "accepted", "y"), True),
    **dict.fromkeys(("negative", "down", "dislike", "disliked", "incorrect", "wrong", "n"), False),
    **dict.fromkeys(("approved", "pass", "passed", "success", "helpful"), True),
    **dict.fromkeys(("fail", "failed", "failure", "unhelpful"), False),
}
_SPEAKER = re.compile(r"(?:\A\s*|\n\s*\n)(Human|User|Assistant|System): ?")


def pair_fields(has: Callable[[str], Any]) -> tuple[str, str] | None:
    return next((names for names in PAIR_FIELDS if all(map(has, names))), None)


def rating(value: Any, *, named: bool) -> bool | None:
    """Good, bad, or neither. `named` says that the user has called its field a rating."""
    if (flag := as_flag(value)) is not None:
        return flag
    word = fold(str(value)).removesuffix(".0")
    return _WORDS.get(word, _LOOSE_WORDS.get(word) if named else None)


class Labels:
    """Of one table. A label counts only in one that has a bad answer, and then all must be good or bad."""

    def __init__(self, named: str | None) -> None:
        self._named, self._name = named and fold(named), ""
        self._first: dict[str, str] = {}  # the first label that is good, bad, blank or other, with its place
        self._unclear: dict[str, None] = {}  # the first numbers, or yes and no, which may as well be classes
        self._restated = True  # whether each answer begins with its label, as "No, ..." beside false

    @property
    def has_bad(self) -> bool:
        return "bad" in self._first

    @property
    def first_blank(self) -> str | None:
        return self._first.get("blank")

    def is_bad(self, row: Record, place: str, answer: str) -> bool:
        if self._named and (row.has(self._named) or "." in self._named):
            name, label = self._named, row.get(self._named)
        elif not self._named and (unread := [n for n in LABEL_FIELDS if row.has(n) and not row.was_read(n)]):
            name, label = unread[0], row.peek(unread[0])
        else:
            return False
        self._name, good = name, rating(label, named=bool(self._named))
        if is_blank(label):
            self._first.setdefault("blank", place)
            return False
        self._first.setdefault(
            {True: "good", False: "bad", None: "other"}[good], f"{as_json(label)} in {place}"
        )
        word = fold(str(label)).removesuffix(".0")
        if word not in ("true", "false") and as_number(label) is not None and len(self._unclear) < 4:
            self._unclear[word] = None
        if good is not None:
            row.take(name)
            self._restated = self._restated and as_flag(re.split(r"\W", answer.strip()[:10])[0]) is good
        if "other" in self._first and (self._named or self.has_bad):
            beside = f", though {self._first['bad']} would mark a bad answer" if self.has_bad else ""
            raise Unsupported(
                f"the {name} {self._first['other']} is neither good nor bad{beside}. Write true or false; if "
                f"{name} is no rating, give finetune.drop={name}",
                name,
            )
        return good is False

    def doubt(self) -> str | None:
        """Why the labels so far may not say which answers are bad, with the ways to go on."""
        name, values = self._name, ", ".join(self._unclear) or "true, false"
        if self._named:
            return None
        if self.has_bad and name == "label" and (self._unclear or (self._restated and "good" in self._first)):
            return (
                f"the field label ({values}) may rate the answers, or be a class that they state. If it "
                "tells good answers from bad ones, give finetune.label_field=label. To learn every answer, "
                "give finetune.drop=label"
            )
        if len(self._unclear) > 1 and not self.has_bad:
            return (
                f"the field {name} ({values}) may be a score, so that bad answers would be learned as good. "
                f"Remove the rows that should not be learned. To learn every answer, give "
                f"finetune.drop={name}"
            )
        if self._first.keys() >= {"good", "bad", "blank"}:
            return (
                f"some answers are good, some bad, and some have no {name}, as in {self.first_blank}. Rate "
                f"them or remove them. To count them as good, give finetune.label_field={name}"
            )
        return None


def transcript_turns(text: str) -> list[Turn] | None:
    """Of a chat that is one text with "Human:" and "Assistant:", as in Anthropic's hh-rlhf."""
    opening, *parts = _SPEAKER.split(text)
    if opening or "Assistant" not in parts[2::2]:
        return None
    roles: list[Any] = [role_of({"role": speaker}) for speaker in parts[::2]]
    return [Turn(role, said.strip()) for role, said in zip(roles, parts[1::2], strict=True)]


def split_after_prompt(
    chosen: Conversation, rejected: Conversation
) -> tuple[Conversation, Conversation | None]:
    """All that the two begin with becomes their prompt. With no rejected answer, the chosen stands alone."""
    pairs = zip(chosen.turns, rejected.turns, strict=False)
    alike = len(list(takewhile(lambda pair: pair[0][:4] == pair[1][:4], pairs)))
    if alike == len(chosen.turns) == len(rejected.turns):  # equal pairs are counted once they are tokens
        alike = max(chosen.answers(), default=alike)
    if any(turn.role != "assistant" for side in (chosen, rejected) for turn in side.turns[alike : alike + 1]):
        raise ValueError("its chosen and its rejected chat part at a turn that is no answer")
    chosen, rejected = (after_context(side, alike) for side in (chosen, rejected))
    return chosen, rejected if rejected.answers() else None


def after_context(conversation: Conversation, count: int) -> Conversation:
    """With no answer learned among its first `count` turns."""
    context = (turn._replace(learned=turn.role != "assistant") for turn in conversation.turns[:count])
    return replace(conversation, turns=[*context, *conversation.turns[count:]])
