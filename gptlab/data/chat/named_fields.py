"""The fields that the config names, such as `finetune.answer_field=a,b`, matched to a table's columns."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from gptlab.config.schema import FinetuningConfig
from gptlab.data.chat.turns import MEDIA_FIELDS, REASONING_FIELDS
from gptlab.data.readers.fields import fold

# The other fields that one word of `finetune.drop` covers.
_DROPPED_WITH = {"images": MEDIA_FIELDS, "reasoning": REASONING_FIELDS, "tools": ("functions",)}
_DROP_ALIASES = {
    **dict.fromkeys(REASONING_FIELDS, "reasoning"),
    "function_call": "tool_calls",
    "functions": "tools",
}


@dataclass(frozen=True)
class NamedFields:
    """Each name is spelled as the user typed it. A key that was not given is empty."""

    messages: str | None = None
    prompt: tuple[str, ...] = ()
    answer: tuple[str, ...] = ()
    rejected: str | None = None
    label: str | None = None
    text: tuple[str, ...] = ()

    @classmethod
    def of(cls, keys: FinetuningConfig, text_field: str, exists: Callable[[str], bool]) -> "NamedFields":
        """`exists` says whether the table has a field of a given name."""
        return cls(
            messages=keys.messages_field,
            prompt=split_names(keys.prompt_field, exists),
            answer=tuple(dict.fromkeys(split_names(keys.answer_field, exists))),
            rejected=keys.rejected_field,
            label=keys.label_field,
            text=() if text_field == "auto" else split_names(text_field, exists),
        )

    @property
    def names_an_example(self) -> bool:
        """Whether the user has said where the prompt, the answer or the chat is."""
        return bool(self.messages or self.prompt or self.answer)

    def in_json_answer(self, name: str) -> bool:
        """Whether the field is one of several that are learned as one JSON object."""
        return len(self.answer) > 1 and fold(name) in map(fold, self.answer)


def split_names(value: str | None, exists: Callable[[str], bool]) -> tuple[str, ...]:
    """The names in `a,b,c` or `[a,b,c]`. A comma stays inside a name if a field has that whole name."""
    if not value:
        return ()
    if value.startswith("[") and value.endswith("]") and not any(map(exists, [value, *value.split(",")])):
        value = ",".join(part.strip("'") for part in re.split(r"(?<='),\s*|,\s*(?=')", value[1:-1]))
    parts = value.split(",")
    names = []
    while parts:
        count = len(parts)
        while count > 1 and not exists(",".join(parts[:count])):
            count -= 1
        names.append(",".join(parts[:count]).strip())
        parts = parts[count:]
    return tuple(filter(None, names))


def possible_names(*values: str | None) -> list[str]:
    """Every name that `split_names` could find in these values, for use before the columns are known."""
    names = []
    for value in filter(None, values):
        parts = value.split(",")
        for start in range(len(parts)):
            for end in range(start + 1, len(parts) + 1):
                name = ",".join(parts[start:end])
                names += [name, name.strip("[]' ")]
    return list(filter(None, names))


def dropped_fields(drop: str | None) -> frozenset[str]:
    """The folded names that `finetune.drop` stands for."""
    given = re.split("[,;]", drop or "")
    names = {fold(spelling) for name in given for spelling in (name, name.strip("[]'"))} - {""}
    names |= {_DROP_ALIASES[name] for name in names & _DROP_ALIASES.keys()}
    return frozenset(names.union(*(_DROPPED_WITH.get(name, ()) for name in names)))
