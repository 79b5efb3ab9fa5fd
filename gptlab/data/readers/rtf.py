"""Rich Text Format. striprtf reads it, once what it would wrongly show or lose has been dealt with."""

import re
from dataclasses import dataclass, replace

from gptlab.data.readers import COMMENTS, DELETED_TEXT, HIDDEN_TEXT, OBJECTS, Tally
from gptlab.data.readers.libraries import library
from gptlab.data.readers.pages import raised

_TOKEN = re.compile(
    r"\\(?P<word>[a-zA-Z]+)(?P<number>-?\d+)? ?|\\'[0-9a-fA-F]{2}|\\.|[{}]|[^\\{}]+", re.DOTALL
)
# The control words that stand for text, and do not format it.
_CHARACTERS = {
    *("u", "tab", "line", "bullet", "emdash", "endash", "emspace", "enspace", "qmspace"),
    *("lquote", "rquote", "ldblquote", "rdblquote"),
}
_AFTER_THE_TEXT = ("footnote", "shptxt")  # shptxt is a text box
_COUNTED = {"annotation": COMMENTS, "moMath": OBJECTS, "object": OBJECTS}
# A field's instruction, a picture, and copies of a text box and of a nested table for older programs.
_DROPPED = ("fldinst", "pict", "shprslt", "nonesttables", "stylesheet", "listtable")


@dataclass
class _Group:
    output: list[str]  # where the group's tokens go
    hidden: bool = False
    deleted: bool = False
    superscript: bool = False
    unread: bool = False  # whether its tokens are thrown away, as those of a picture are

    def why_left_out(self) -> str | None:
        if self.deleted:
            return DELETED_TEXT
        return HIDDEN_TEXT if self.hidden else None


def rtf_text(rtf: str, name: str, tally: Tally) -> str:
    text = library("striprtf.striprtf").rtf_to_text(_as_shown(rtf, name, tally), errors="replace")
    # RTF writes a character beyond U+FFFF as its two halves.
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _is_text(token: str, control_word: str | None) -> bool:
    if control_word:
        return control_word in _CHARACTERS
    return token.strip("\n") not in ("", r"\*")


def _as_shown(rtf: str, name: str, tally: Tally) -> str:
    """The RTF without hidden and deleted text, and with footnotes and text boxes as its last paragraphs."""
    body, asides, notes = list[str](), list[list[str]](), 0
    groups = [_Group(body)]
    last_reason = None  # why the last text was left out, so that a run of such text counts once
    for token in _TOKEN.finditer(rtf):
        group, text, word, is_on = groups[-1], token[0], token["word"], token["number"] != "0"
        if text == "{":
            groups.append(replace(group))
        elif text == "}":
            if len(groups) <= 2:
                break
            groups.pop()
            if group.output is not groups[-1].output:  # its opening brace went to the outer group's
                groups[-1].output.append(text)
                continue
        elif word in _AFTER_THE_TEXT and not group.unread:
            group.output, group.superscript = [], False
            asides.append(group.output)
            continue
        elif word in _COUNTED or word in _DROPPED:
            if word in _COUNTED and not group.unread:
                tally.skip(_COUNTED[word], name)
            group.output, group.unread = [], True
        elif word == "v":
            group.hidden = is_on
        elif word == "deleted":
            group.deleted = is_on
        elif word in ("super", "sub", "nosupersub"):
            group.superscript = word == "super"
        elif word == "plain":
            group.hidden = group.deleted = group.superscript = False
        elif word == "chftn" and not (group.hidden or group.deleted):  # a note's number, before it and in it
            if group.output is body:
                notes += 1
            text = f"[{notes}]"
        elif word in ("cell", "nestcell"):
            text = "{ | }"
        elif not group.unread and _is_text(text, word):
            reason = group.why_left_out()
            if reason and reason != last_reason:
                tally.skip(reason, name)
            last_reason = reason
            if reason:
                continue
            if group.superscript and raised(text) != text:
                text = f"{{{raised(text)}}}"
        group.output.append(text)
    return "".join(body) + "".join(rf"\par{{{''.join(aside)}}}" for aside in asides) + "}"
