"""A Modelfile with which Ollama prompts as training did.

Ollama reads Go templates, not Jinja. So the chat template is asked what it puts between the turns, and that
frame is written as a Go template. Where the frame does not give the template's own text, a warning says so.
"""

import logging
import re
from collections.abc import Sequence
from typing import NamedTuple

from jinja2 import TemplateError

from gptlab.config.schema import GenerateConfig
from gptlab.data.chat import Chat

log = logging.getLogger(__name__)

_SYSTEM, _FIRST, _ANSWER, _LAST = "Xsystem", "Xfirst", "Xanswer", "Xlast"
# Go's templates have no function that trims.
_FROM_START = "{{ range len . }}{{ if and $t (le (index $t 0) 32) }}{{ $t = slice $t 1 }}{{ end }}{{ end }}"
_FROM_END = (
    "{{ $end := 0 }}{{ $seen := false }}{{ range $at := len $t }}{{ if $seen }}{{ $end = $at }}{{ end }}"
    "{{ $seen = gt (index $t $at) 32 }}{{ end }}{{ if not $seen }}{{ $t = slice $t 0 $end }}{{ end }}"
)
_TRIMS = {
    name: f'{{{{- define "{name}" }}}}{{{{ $t := . }}}}{steps}{{{{ $t }}}}{{{{ end }}}}\n'
    for name, steps in {
        "trim": _FROM_START + _FROM_END,
        "trim_start": _FROM_START,
        "trim_end": _FROM_END,
    }.items()
}


class _Slot(NamedTuple):
    """A turn's text, and what stands before it."""

    before: str
    trims_start: bool
    trims_end: bool

    def filled(self, text: str) -> str:
        text = text.lstrip() if self.trims_start else text
        return self.before + (text.rstrip() if self.trims_end else text)


class Frame(NamedTuple):
    first: _Slot  # the first question, where there is no system prompt
    system: _Slot
    after_system: _Slot  # the question that follows it
    answer: _Slot
    later: _Slot  # any further question
    end: str  # after the last question
    system_is_last: bool  # Mistral puts it before the last question, not the first
    default_system: str

    @classmethod
    def of(cls, chat: Chat) -> "Frame":
        def slot(after: str, mark: str, texts: list[str], system: str | None = None) -> _Slot:
            def shown(padded: str) -> str:
                own = [text.replace(mark, padded) for text in texts]
                return _rendered(chat, own, system and system.replace(mark, padded))

            before = shown(mark).partition(mark)[0]
            start, end = shown(f"\t{mark}"), shown(f"{mark}\t")
            return _Slot(
                before.rpartition(after)[2] if after else before, start == shown(mark), end == shown(mark)
            )

        three, alone = [_FIRST, _ANSWER, _LAST], _rendered(chat, [_FIRST])
        system, after_system = slot("", _SYSTEM, [_FIRST], _SYSTEM), slot(_SYSTEM, _FIRST, [_FIRST], _SYSTEM)
        first = slot("", _FIRST, [_FIRST])
        usual = re.fullmatch(
            f"{re.escape(system.before)}(.+){re.escape(after_system.before)}", first.before, re.DOTALL
        )
        default = usual[1] if usual and _rendered(chat, three, usual[1]) == _rendered(chat, three) else ""
        with_system = _rendered(chat, three, _SYSTEM)
        is_last = with_system.find(_SYSTEM) > with_system.find(_ANSWER) >= 0
        if is_last:
            first, system = slot("", _FIRST, three, _SYSTEM), slot(_ANSWER, _SYSTEM, three, _SYSTEM)
        later = slot(_ANSWER, _LAST, [*three, "a", "b"])
        answer, end = slot(_FIRST, _ANSWER, three), alone.partition(_FIRST)[2]
        return cls(first, system, after_system, answer, later, end, is_last, default)

    def prompt(self, texts: Sequence[str], system: str | None = None) -> str:
        """What the Go template makes of questions and answers in turn."""
        system, parts = system or self.default_system, []
        for number, text in enumerate(texts):
            slot = self.answer if number % 2 else self.later if number else self.first
            if system and number == (len(texts) - 1 if self.system_is_last else 0):
                before = slot.before if self.system_is_last else self.system.before
                parts.append(self.system._replace(before=before).filled(system))
                slot = self.after_system
            parts.append(slot.filled(text))
        return "".join(parts) + self.end

    def go_template(self, start_token: str, default_system: str) -> str:
        """Without `start_token`, which Ollama adds by itself."""

        def text(slot: _Slot, value: str) -> str:
            if not (slot.trims_start or slot.trims_end):
                return f"{{{{ {value} }}}}"
            name = (
                "trim"
                if slot.trims_start and slot.trims_end
                else "trim_start"
                if slot.trims_start
                else "trim_end"
            )
            return f'{{{{ template "{name}" {value} }}}}'

        def before(slot: _Slot, *, opens: bool = False) -> str:
            return _printed(slot.before.removeprefix(start_token * opens))

        opening = (
            "{{ if $begun }}"
            + before(self.later)
            + "{{ else }}"
            + before(self.first, opens=True)
            + "{{ end }}"
        )
        system_here = "(eq (len (slice $.Messages $at)) 1)" if self.system_is_last else "(not $begun)"
        lines = [
            f"{{{{- $system := or .System {_literal(default_system)} }}}}",
            "{{- $begun := false }}{{ $asked := false }}",
            "{{- range $at, $message := .Messages }}",
            '{{- if eq .Role "assistant" }}{{ $asked = false }}'
            + before(self.answer)
            + text(self.answer, ".Content"),
            '{{- else if ne .Role "system" }}',
            f"  {{{{- if and $system {system_here} }}}}"
            + (opening if self.system_is_last else before(self.system, opens=True))
            + text(self.system, "$system")
            + before(self.after_system)
            + text(self.after_system, ".Content"),
            "  {{- else if $begun }}" + before(self.later) + text(self.later, ".Content"),
            "  {{- else }}" + before(self.first, opens=True) + text(self.first, ".Content"),
            "  {{- end }}{{ $begun = true }}{{ $asked = true }}",
            "{{- end }}",
            "{{- end }}",
            "{{- if $asked }}" + _printed(self.end) + "{{ end }}",
        ]
        body = "\n".join(lines)
        return "".join(_TRIMS[name] for name in _TRIMS if f'template "{name}"' in body) + body


def modelfile(model_file: str, chat: Chat, context: int, *, plain: bool) -> str:
    lines = [f"FROM ./{model_file}"]
    if plain:
        lines.append('TEMPLATE """{{ .Prompt }}"""')
    else:
        frame = Frame.of(chat)
        if doubts := _doubts(chat, frame):
            log.warning(
                "Ollama's prompt may differ from training's with %s. llama-server uses the chat "
                "template itself.",
                ", and with ".join(doubts),
            )
        start_token, system = chat.tokenizer.bos_token if chat.start_ids() else "", frame.default_system
        lines.append(f'TEMPLATE """{frame.go_template(start_token, "" if _fits(system) else system)}"""')
        lines += [f'SYSTEM """{system}"""'] * _fits(system)
    stops = chat.tokenizer.convert_ids_to_tokens(chat.stop_ids)
    settings = {  # as `generate` samples. Ollama's own would penalise repetition, even in a greedy answer
        "temperature": GenerateConfig.temperature,
        "top_k": GenerateConfig.top_k or 0,
        "top_p": GenerateConfig.top_p,
        "min_p": GenerateConfig.min_p,
        "repeat_penalty": GenerateConfig.repetition_penalty,
        "num_ctx": context,
    }
    lines += [f'PARAMETER stop """{token}"""' for token in stops if _fits(token)]
    return "\n".join([*lines, *(f"PARAMETER {name} {value}" for name, value in settings.items()), ""])


def model_name(name: str) -> str:
    return re.sub(r"[^a-z0-9._-]+", "-", name.lower()).strip("._-")[:80] or "model"


def _rendered(chat: Chat, texts: Sequence[str], system: str | None = None) -> str:
    """Empty if the template refuses them."""
    turns = [{"role": "assistant" if n % 2 else "user", "content": own} for n, own in enumerate(texts)]
    try:
        return chat.render([{"role": "system", "content": system}, *turns] if system else turns)
    except TemplateError:
        return ""


def _doubts(chat: Chat, frame: Frame) -> list[str]:
    def differs(texts: list[str], *systems: str | None) -> bool:
        return any(
            frame.prompt(texts, own) != _rendered(chat, texts, own) for own in systems or (None, "Be brief.")
        )

    turns = ['Is "a" < b?', "Yes:\n\n- it's first.", "Why?", "By the alphabet.", "Thank you!"]
    if differs(turns[:1]):
        return ["any chat, since this template cannot be put in Ollama's form"]
    if differs(turns[:3]) or differs(turns):
        return ["a chat of several turns"]
    cases = {
        "a text that begins or ends with white space": differs(
            [f" {own}\n" for own in turns], None, " Be brief.\n"
        ),
        "reasoning in earlier answers": differs([turns[0], "<think>\nHm.\n</think>\n\nYes.", turns[2]]),
        "tools": chat.template.shows_tools,
    }
    return [case for case, applies in cases.items() if applies]


def _fits(text: str) -> bool:
    """Whether it can stand in a Modelfile's triple quotes, which have no escapes and drop unseen signs."""
    return (
        bool(text)
        and '"""' not in text
        and not text.endswith('"')
        and re.sub("[\n\t]", "", text).isprintable()
    )


def _literal(text: str) -> str:
    """A Go string. Neither the template nor the Modelfile round it can take a user's text for their own."""
    escapes = {"\n": r"\n", "\\": r"\\", '"': r"\x22"}
    escaped = (escapes.get(own) or (own if " " <= own <= "~" else rf"\U{ord(own):08x}") for own in text)
    return f'"{"".join(escaped)}"'


def _printed(text: str) -> str:
    return f"{{{{ {_literal(text)} }}}}" if text else ""
