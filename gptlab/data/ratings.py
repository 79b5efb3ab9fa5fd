"""How rows say that one answer is better than another, or that an answer is good or bad."""

import re
from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile
from typing import Any

from gptlab.data.conversations import Conversation, Turn
from gptlab.data.readers.fields import fold
from gptlab.data.turns import as_flag, role_of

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


def transcript_turns(text: str) -> list[Turn] | None:
    """Of a chat that is one text with "Human:" and "Assistant:", as in Anthropic's hh-rlhf."""
    opening, *parts = _SPEAKER.split(text)
    if opening or "Assistant" not in parts[2::2]:
        return None
    roles: list[Any] = [role_of({"role": speaker}) for speaker in parts[::2]]
    return [Turn(role, said.strip()) for role, said in zip(roles, parts[1::2], strict=True)]


def parted(chosen: Conversation, rejected: Conversation) -> tuple[Conversation, Conversation | None]:
    """All that the two begin with becomes their prompt. With no rejected answer, the chosen stands alone."""
    pairs = zip(chosen.turns, rejected.turns, strict=False)
    alike = len(list(takewhile(lambda own: own[0][:4] == own[1][:4], pairs)))
    if alike == len(chosen.turns) == len(rejected.turns):  # equal pairs are counted once they are tokens
        alike = max(chosen.answers(), default=alike)
    if any(turn.role != "assistant" for own in (chosen, rejected) for turn in own.turns[alike : alike + 1]):
        raise ValueError("its chosen and its rejected chat part at a turn that is no answer")
    chosen, rejected = (after_context(own, alike) for own in (chosen, rejected))
    return chosen, rejected if rejected.answers() else None


def after_context(conversation: Conversation, count: int) -> Conversation:
    """With no answer learned among its first `count` turns."""
    context = (turn._replace(learned=turn.role != "assistant") for turn in conversation.turns[:count])
    return replace(conversation, turns=[*context, *conversation.turns[count:]])
