"""How rows say that one answer is better than another, or that an answer is good or bad."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gptlab.data.chat.conversations import Conversation, Role, Turn, Unsupported, as_context
from gptlab.data.chat.records import Record, as_flag, as_json, as_number, as_word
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
# These names mean a preference pair even where its other half is absent.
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
_TRANSCRIPT_ROLES: dict[str, Role] = {
    "Human": "user",
    "User": "user",
    "Assistant": "assistant",
    "System": "system",
}
_MOST_UNCLEAR = 4
_SPEAKER = re.compile(r"(?:\A\s*|\n\s*\n)(Human|User|Assistant|System): ?")


def pair_fields(has: Callable[[str], bool]) -> tuple[str, str] | None:
    return next((names for names in PAIR_FIELDS if all(map(has, names))), None)


def rating(value: Any, *, named: bool) -> bool | None:
    """True for good, False for bad, None for neither. `named` says that the user named its field."""
    if (flag := as_flag(value)) is not None:
        return flag
    word = as_word(value)
    return _WORDS.get(word, _LOOSE_WORDS.get(word) if named else None)


class Labels:
    """The labels of one table. They count only if some answer is bad, and then all must be good or bad."""

    def __init__(self, named_field: str | None) -> None:
        self._named_field = named_field and fold(named_field)
        self._field = ""  # where the last label was found
        # The first label of each kind, with its place, for messages.
        self._first_good = self._first_bad = self._first_other = ""
        self.first_blank = ""
        self._unclear: dict[str, None] = {}  # the first numbers, or yes and no, which may as well be classes
        self._restated = True  # whether each answer begins with its label, as "No, ..." beside false

    @property
    def has_bad(self) -> bool:
        return bool(self._first_bad)

    def is_bad(self, row: Record, place: str, answer: str) -> bool:
        """Whether the row's label calls its answer bad."""
        if not (field := self._label_field(row)):
            return False
        self._field = field
        label = row.get(field) if self._named_field else row.peek(field)
        if is_blank(label):
            self.first_blank = self.first_blank or place
            return False
        good, described = rating(label, named=bool(self._named_field)), f"{as_json(label)} in {place}"
        if good is None:
            self._first_other = self._first_other or described
        elif good:
            self._first_good = self._first_good or described
        else:
            self._first_bad = self._first_bad or described
        word = as_word(label)
        if (
            word not in ("true", "false")
            and as_number(label) is not None
            and len(self._unclear) < _MOST_UNCLEAR
        ):
            self._unclear[word] = None
        if good is not None:
            row.take(field)
            first_word = re.split(r"\W", answer.strip()[:10])[0]
            self._restated = self._restated and as_flag(first_word) is good
        if self._first_other and (self._named_field or self.has_bad):
            beside = f", though {self._first_bad} would mark a bad answer" if self.has_bad else ""
            raise Unsupported(
                f"the {field} {self._first_other} is neither good nor bad{beside}. Write true or false; if "
                f"{field} is no rating, give finetune.drop={field}",
                field,
            )
        return good is False

    def _label_field(self, row: Record) -> str | None:
        if named := self._named_field:
            return named if row.has(named) or "." in named else None
        return next((name for name in LABEL_FIELDS if row.has(name) and not row.was_read(name)), None)

    def doubt(self) -> str | None:
        """Why the labels so far may not say which answers are bad, with the ways to go on."""
        if self._named_field:
            return None
        field, values = self._field, ", ".join(self._unclear) or "true, false"
        if self.has_bad and field == "label" and (self._unclear or (self._restated and self._first_good)):
            return (
                f"the field label ({values}) may rate the answers, or be a class that they state. If it "
                "tells good answers from bad ones, give finetune.label_field=label. To learn every answer, "
                "give finetune.drop=label"
            )
        if len(self._unclear) > 1 and not self.has_bad:
            return (
                f"the field {field} ({values}) may be a score, so that bad answers would be learned as good. "
                f"Remove the rows that should not be learned. To learn every answer, give "
                f"finetune.drop={field}"
            )
        if self._first_good and self._first_bad and self.first_blank:
            return (
                f"some answers are good, some bad, and some have no {field}, as in {self.first_blank}. Rate "
                f"them or remove them. To count them as good, give finetune.label_field={field}"
            )
        return None


def transcript_turns(text: str) -> list[Turn] | None:
    """The turns of a chat that is one text with "Human:" and "Assistant:", as in Anthropic's hh-rlhf."""
    opening, *parts = _SPEAKER.split(text)
    speakers, texts = parts[::2], parts[1::2]
    if opening or "Assistant" not in speakers[1:]:
        return None
    return [
        Turn(_TRANSCRIPT_ROLES[speaker], text.strip()) for speaker, text in zip(speakers, texts, strict=True)
    ]


def split_after_prompt(
    chosen: Conversation, rejected: Conversation
) -> tuple[Conversation, Conversation | None]:
    """Make all that both chats begin with their prompt. The rejected one is None if it then has no answer."""
    shared = 0
    for chosen_turn, rejected_turn in zip(chosen.turns, rejected.turns, strict=False):
        if not _say_the_same(chosen_turn, rejected_turn):
            break
        shared += 1
    if shared == len(chosen.turns) == len(rejected.turns):  # equal pairs are counted once they are tokens
        shared = max(chosen.answers(), default=shared)
    for side in (chosen, rejected):
        if shared < len(side.turns) and side.turns[shared].role != "assistant":
            raise ValueError("its chosen and its rejected chat part at a turn that is no answer")
    chosen, rejected = after_context(chosen, shared), after_context(rejected, shared)
    return chosen, rejected if rejected.answers() else None


def _say_the_same(first: Turn, second: Turn) -> bool:
    return first._replace(answers=second.answers, learned=second.learned) == second


def after_context(conversation: Conversation, count: int) -> Conversation:
    """The conversation with no answer learned among its first `count` turns."""
    turns = conversation.turns
    return replace(conversation, turns=as_context(turns[:count]) + turns[count:])
