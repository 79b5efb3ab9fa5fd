"""A model's chat template: what it can show, and the text that it makes of each answer and its prompt.

Templates agree on little beyond `role` and `content`. Nothing here knows one by name: each is asked, with a
few made-up conversations, how it takes reasoning and calls, and how it ends an answer.
"""

import datetime
import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import takewhile
from typing import Any, Literal, NamedTuple

from jinja2 import TemplateError
from jinja2.runtime import LoopContext

from gptlab.data.chat.conversations import END_THINK, THINK, Call, Conversation, Turn, Unsupported

PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}:{{ '\\n' }}{{ message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{{ '\\n' }}{% endif %}"
)
# For a template that has no place for a system prompt, as Gemma 2's has none. Its makers advise this.
SYSTEM_AS_USER = (
    "{%- if messages and messages[0]['role'] == 'system' %}"
    "{%- if messages | length > 1 and messages[1]['role'] == 'user' %}"
    "{%- set joined = messages[0]['content'] ~ '\\n\\n' ~ messages[1]['content'] %}"
    "{%- set messages = [{'role': 'user', 'content': joined}] + messages[2:] %}"
    "{%- else %}{%- set messages = [{'role': 'user', 'content': messages[0]['content']}] + messages[1:] %}"
    "{%- endif %}{%- endif %}\n"
)
# What is added to make a prompt think, or not, by default. Training leaves it out, and goes by each answer.
_DEFAULT_MODE = re.compile(r"\{#- mode #\}.*?\{#- end of mode #\}\n?", re.DOTALL)
_OF_DICTS, _OF_LOOPS = frozenset(dir(dict)), frozenset(("first", "last", "index", "index0"))
_SWITCHES = (("enable_thinking", True, False), ("reasoning_effort", "high", "none"))

_SYSTEM, _ASKED, _AGAIN = Turn("system", "Xsystem"), Turn("user", "Xquestion"), Turn("user", "Xagain")
_ANSWER = Turn("assistant", "Xanswer")
_CALL = Call("Xfunction", {"key": "Xvalue"}, "call_1")
_CALLING, _RESULT = Turn("assistant", "", calls=(_CALL,)), Turn("tool", "Xresult", answers=_CALL)
_PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "A key"}},
    "required": ["key"],
}
_TOOLS = [
    {
        "type": "function",
        "function": {"name": _CALL.name, "description": "Xpurpose", "parameters": _PARAMETERS},
    }
]
_THOUGHT, _MARK = "Xthought", "Xmark7Qz"

Tools = list[dict[str, Any]] | None


class Mode(NamedTuple):
    """How a template is set to think, or not to."""

    variables: dict[str, Any]
    unopened: str = ""  # the end of its generation prompt that answers do not begin with, such as <think>


class Ending(NamedTuple):
    """How the text of a last answer is made to end with its stop token."""

    stop: str | None  # None if the template has no token there
    cut: str = ""  # what the template puts after it, which is never generated
    added: str = ""  # the start of the next turn, if that is what ends an answer


@dataclass(frozen=True)
class Dialect:
    """The form in which a template takes messages."""

    parts: bool = False  # content as a list of parts
    # In a field of any answer or only of one `with calls`, or `inline` in a think block. None shows none.
    reasoning: Literal["field", "with calls", "inline"] | None = None
    calls: bool = False
    arguments_as_json: bool = False
    short_ids: bool = False  # Mistral's have nine letters and digits
    no_text: str | None = ""  # the content of a turn that only calls
    text_with_calls: bool = True
    text_with_both: bool = True  # beside calls and reasoning


class Template:
    """`date` is the day that it is told it is, so that a run's tokens do not change overnight."""

    def __init__(self, source: str, tokenizer: Any, date: str | None = None) -> None:
        self.source, self._tokenizer = source, tokenizer
        self.bare = _DEFAULT_MODE.sub("", source)
        self._as_saved, self._bare = map(_compiled, (source, self.bare))
        today = datetime.datetime.fromisoformat(date) if date else datetime.datetime.now()
        self._variables = {**self._bare.globals, **tokenizer.special_tokens_map}
        self._variables |= {"documents": None, "strftime_now": today.strftime}

    # Rendering

    def prompt(self, turns: Sequence[Turn], tools: Tools = None) -> str:
        """What stock tools make of these turns, with the defaults that the template was saved with."""
        messages = [self._message(turn, self.dialect) for turn in turns]
        return self._as_saved.render(
            self._variables, messages=messages, tools=tools, add_generation_prompt=True
        )

    def render(self, messages: Sequence[dict[str, Any]], tools: Tools, mode: Mode, *, prompt: bool) -> str:
        try:
            given = {"messages": messages, "tools": tools, "add_generation_prompt": prompt, **mode.variables}
            # Jinja's own `render` copies its globals one by one, which takes as long as a short template.
            context = self._bare.new_context(self._variables | given, shared=True)
            text = "".join(self._bare.root_render_func(context))
        except (TypeError, ValueError, LookupError, AttributeError) as error:  # it met what it did not expect
            raise TemplateError(str(error)) from error
        return text.removesuffix(mode.unopened) if prompt else text

    def adapted(self, conversation: Conversation) -> tuple[Conversation, bool]:
        """In the form that this template takes, and whether text beside a call had to be left out."""
        if not conversation.tools and all(turn.is_plain for turn in conversation.turns):
            return conversation, False
        dialect, turns, lost = self.dialect, [], False
        for turn in conversation.turns:
            if turn.role == "assistant" and not turn.is_plain:
                if dialect.reasoning == "field" or (dialect.reasoning == "with calls" and turn.calls):
                    turn = turn.thought_apart()
                elif dialect.reasoning == "inline":
                    turn = turn.thought_inline()
                fits = dialect.text_with_both if turn.reasoning else dialect.text_with_calls
                if turn.calls and turn.text.strip() and not fits and THINK not in turn.text:
                    turn, lost = turn._replace(text=""), True
            turns.append(turn)
        hidden = [
            *["tools"] * bool(conversation.tools and not self.shows_tools),
            *["tool_calls"] * (not dialect.calls and any(turn.calls for turn in turns)),
            *["reasoning"] * (not dialect.reasoning and any(turn.reasoning for turn in turns)),
        ]
        if hidden:
            raise _cannot_show(*hidden)
        return Conversation(turns, conversation.tools), lost

    def messages(self, turns: Sequence[Turn]) -> list[dict[str, Any]]:
        dialect = self.dialect
        return [self._message(turn, dialect) for turn in turns]

    def exchange(
        self, turns: Sequence[Turn], messages: list[dict[str, Any]], tools: Tools
    ) -> tuple[str, str]:
        """The very prompt that generation would give, and the last turn with its stop token."""
        turn = turns[-1]
        mode = self.thinking if thinks(turn) else self.direct
        answer = self.render(messages, tools, mode, prompt=False)
        # The usual case needs no second rendering: a plain answer stands where the made-up ones did.
        frame = self._frame if not tools and turn.is_plain and turns[-2].role == "user" else None
        if frame and turn.text and answer.endswith(self.opening + (own := frame[0] + turn.text + frame[1])):
            prompt, answer = answer[: -len(own)], own
        elif answer.startswith(prompt := self.render(messages[:-1], tools, mode, prompt=True)):
            answer = answer[len(prompt) :]
        else:
            prompt, answer = self._realigned(prompt, turns, messages, tools, mode)
        _check_shown(turns, prompt, answer)
        stop, cut, added = self.call_ending if turn.calls else self.ending
        answer, stop = answer.removesuffix(cut) + added, stop or self._tokenizer.eos_token
        return prompt, answer if answer.endswith(stop) else answer.rstrip().removesuffix(stop) + stop

    def _realigned(
        self, prompt: str, turns: Sequence[Turn], messages: list[dict[str, Any]], tools: Tools, mode: Mode
    ) -> tuple[str, str]:
        """Some templates write the history anew once an answer follows it. A mark shows where it ends."""
        marked = [
            *messages[:-2],
            self._message(turns[-2]._replace(text=turns[-2].text + _MARK), self.dialect),
        ]
        _, found, opening = self.render(marked, tools, mode, prompt=True).rpartition(_MARK)
        _, also, rest = self.render([*marked, messages[-1]], tools, mode, prompt=False).rpartition(_MARK)
        if not (found and also):
            raise TemplateError(f"it leaves out a {turns[-2].role} turn")
        shared = self._shared_start(opening, rest)
        return prompt.removesuffix(opening[len(shared) :]), rest[len(shared) :]

    def _shared_start(self, prompt: str, whole: str) -> str:
        """It ends before a tag that the two only begin alike, as <think> and <tool_call> do."""
        shared = "".join(
            own for own, _ in takewhile(lambda pair: pair[0] == pair[1], zip(prompt, whole, strict=False))
        )
        return shared if shared == prompt else re.sub(r"[<\[][^<>\[\]\s]*$", "", shared)

    def _message(self, turn: Turn, dialect: Dialect) -> dict[str, Any]:
        content: Any = [{"type": "text", "text": turn.text}] if dialect.parts else turn.text
        message: dict[str, Any] = {"role": turn.role, "content": content}
        if turn.reasoning:
            message |= dict.fromkeys(("reasoning_content", "thinking", "reasoning"), turn.reasoning)
        if turn.calls:
            message["content"] = content if turn.text else dialect.no_text
            message["tool_calls"] = [
                {
                    "id": _call_id(call, dialect),
                    "type": "function",
                    "function": {
                        "name": call.name,
                        "arguments": _json(call.arguments) if dialect.arguments_as_json else call.arguments,
                    },
                }
                for call in turn.calls
            ]
        if turn.answers:
            message |= {"name": turn.answers.name, "tool_call_id": _call_id(turn.answers, dialect)}
        return message

    # What it can show

    def _try(
        self,
        *turns: Turn,
        dialect: Dialect | None = None,
        tools: Tools = None,
        mode: Mode | None = None,
        prompt: bool = False,
    ) -> str:
        """Empty if the template refuses them."""
        messages = [self._message(turn, dialect or self.dialect) for turn in turns]
        try:
            return self.render(messages, tools, mode or Mode({}), prompt=prompt)
        except TemplateError:
            return ""

    @cached_property
    def dialect(self) -> Dialect:
        found = Dialect(parts=_ASKED.text not in self._try(_ASKED, dialect=Dialect(), prompt=True))
        forms = [
            replace(found, calls=True, arguments_as_json=as_json, no_text=no_text, short_ids=short)
            for as_json in (False, True)
            for no_text in ("", None)
            for short in (False, True)
        ]

        def shown(*turns: Turn, dialect: Dialect, mode: Mode | None = None) -> str:
            return self._try(_ASKED, *turns, dialect=dialect, tools=_TOOLS * dialect.calls or None, mode=mode)

        answered = (own for own in forms if _RESULT.text in shown(_CALLING, _RESULT, dialect=own))
        found = next((own for own in answered if "Xvalue" in shown(_CALLING, dialect=own)), found)
        modes = [Mode({}), Mode({"enable_thinking": True})]
        thoughts = [turn._replace(reasoning=_THOUGHT) for turn in (_ANSWER, _CALLING)]
        fields = [
            any(_THOUGHT in shown(turn, dialect=found, mode=mode) for mode in modes) for turn in thoughts
        ]
        if any(fields):
            found = replace(found, reasoning="field" if fields[0] else "with calls")
        elif THINK in self.bare and _THOUGHT in shown(thoughts[0].thought_inline(), dialect=found):
            found = replace(found, reasoning="inline")
        alone, both = (
            all(
                word in shown(turn._replace(text=_ANSWER.text), dialect=found)
                for word in (_ANSWER.text, "Xvalue")
            )
            for turn in (_CALLING, thoughts[1])
        )
        return replace(found, text_with_calls=alone, text_with_both=both)

    @property
    def renders_turns(self) -> bool:
        return all(turn.text in self._try(_ASKED, _ANSWER) for turn in (_ASKED, _ANSWER))

    @property
    def shows_system(self) -> bool:
        return _SYSTEM.text in self._try(_SYSTEM, _ASKED, prompt=True)

    @cached_property
    def shows_tools(self) -> bool:
        return "Xpurpose" in self._try(_ASKED, tools=_TOOLS, prompt=True)

    @cached_property
    def opening(self) -> str:
        """What stands between a question and its answer."""
        return self._try(_ASKED, mode=self.direct, prompt=True).rpartition(_ASKED.text)[2]

    @cached_property
    def _frame(self) -> tuple[str, str] | None:
        """What it puts before and after a plain answer's text, if that is all that it adds to the prompt."""
        frames = set()
        for turns in (
            [_ASKED],
            [_SYSTEM, _ASKED],
            [_SYSTEM, _AGAIN, _ANSWER._replace(text="Xfirst"), _ASKED],
        ):
            prompt = self._try(*turns, mode=self.direct, prompt=True)
            whole = self._try(*turns, _ANSWER, mode=self.direct)
            if not (self.opening and prompt.endswith(self.opening) and whole.startswith(prompt)):
                return None
            frames.add(whole[len(prompt) :].partition(_ANSWER.text)[::2])
        return frames.pop() if len(frames) == 1 else None

    def question_in(self, prompt: str) -> str:
        """A prompt's last user turn, without the template round it."""
        start, end = self._question_marks
        tail = (prompt.rpartition(end)[0] if end else "") or prompt
        return self.special.sub(" ", tail.rpartition(start)[2] if start else tail).strip()

    @cached_property
    def _question_marks(self) -> tuple[str, str]:
        """What stands just before any question, and just after it."""
        first, later = (
            self._try(*turns, _ASKED, prompt=True).rpartition(_ASKED.text)[0][::-1]
            for turns in ([], [_AGAIN, _ANSWER])
        )
        thinking = self._try(_ASKED, mode=self.thinking, prompt=True).rpartition(_ASKED.text)[2]
        start = self._shared_start(first, later)[::-1].lstrip()
        return start, self._shared_start(self.opening, thinking).rstrip()

    # Thinking

    @cached_property
    def _switch(self) -> tuple[Mode, Mode]:
        """On and off. It counts as one if it changes the text, and the default is one of its positions."""
        usual = self._try(_ASKED, prompt=True)
        for name, *values in _SWITCHES:
            on, off = (Mode({name: value}) for value in values)
            texts = {self._try(_ASKED, mode=own, prompt=True) for own in (on, off)}
            if len(texts - {""}) == 2 and usual in texts and (name == "enable_thinking" or self._same(off)):
                return on, off
        return Mode({}), Mode({})

    def _same(self, mode: Mode, until: str = _MARK) -> bool:
        ours, usual = (self._try(_ASKED, mode=own, prompt=True).partition(until)[0] for own in (mode, None))
        return ours == usual

    @cached_property
    def thinking(self) -> Mode:
        """For answers with reasoning."""
        on, _ = self._switch
        return Mode({}) if self._same(on) else on

    @cached_property
    def direct(self) -> Mode:
        """For answers with none. Their prompt must be what the template itself puts before such an answer."""
        _, off = self._switch
        # Thinking that the prompt announces, at its start or its end, is turned off even where it would fit.
        opens = THINK in self._try(_ASKED, prompt=True).rpartition(_ASKED.text)[2]
        modes = (
            [Mode({})]
            if self._same(off)
            else [off]
            if opens or not self._same(off, _ASKED.text)
            else [Mode({}), off]
        )
        for mode in modes:
            prompt, whole = self._try(_ASKED, mode=mode, prompt=True), self._try(_ASKED, _ANSWER, mode=mode)
            first, second = (self._ids(own) for own in (prompt, whole))
            if second[: len(first)] == first:
                return mode
        prompt, whole = (own.rpartition(_ASKED.text)[2] for own in (prompt, whole))
        return mode._replace(unopened=prompt[len(self._shared_start(prompt, whole)) :])

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False)["input_ids"]

    # How answers end

    def end_of_turn(self, trained_ends: Sequence[str] = ()) -> str | None:
        """The token after which the model has no more to say, whether or not the conversation goes on."""
        last, inner = (
            self._try(_ASKED, _ANSWER, *more).rpartition(_ANSWER.text)[2].partition(_AGAIN.text)[0]
            for more in ((), (_AGAIN,))
        )
        if not last.strip():  # GLM closes no turn, and stops by opening the next
            first = self.special.match(inner.lstrip())
            return first[0] if first and first[0] != self._tokenizer.bos_token else None
        found = list(self.special.finditer(last))
        always = [own for own in found if inner.startswith(last[: own.end()])] or found[:1]
        run = [
            own[0]
            for n, own in enumerate(always)
            if own.start() - always[0].start() == sum(len(o[0]) for o in always[:n])
        ]
        known = [token for token in run if token in trained_ends]
        # Of tokens that follow each other, the last may open the next turn already.
        closing = [token for token in run if token not in self._try(_ASKED).partition(_ASKED.text)[0]]
        return next(iter(known or closing[-1:] or run), None)

    @cached_property
    def special(self) -> re.Pattern[str]:
        """Finds the tokens that a tokenizer cuts a text at, before it looks at the rest."""
        added = {
            *map(str, self._tokenizer.added_tokens_decoder.values()),
            *self._tokenizer.all_special_tokens,
        }
        tokens = sorted(filter(str.strip, added), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, tokens)) or "(?!)")

    @cached_property
    def ending(self) -> Ending:
        stop, after = self._tokenizer.eos_token, self._try(_ASKED, _ANSWER).rpartition(_ANSWER.text)[2]
        if stop in after:
            return Ending(stop, after.partition(stop)[2])
        return Ending(stop, after, stop) if self.end_of_turn() == stop else Ending(None)

    @cached_property
    def call_ending(self) -> Ending:
        """A call may end with a token of its own, which tells the program that runs the model to act."""
        if not self.dialect.calls:
            return self.ending
        last, inner = (
            self._try(_ASKED, _CALLING, *more, tools=_TOOLS).rpartition("Xvalue")[2]
            for more in ((), (_RESULT,))
        )
        stop = self._tokenizer.eos_token
        if stop in last:
            return Ending(stop, last.partition(stop)[2])
        if self.ending.added and (following := self.special.match(inner.removeprefix(last).lstrip())):
            return Ending(following[0], added=following[0])
        found = [own for own in self.special.finditer(last) if not last[own.end() :].strip()]
        return Ending(found[0][0], last[found[0].end() :]) if found and self.ending.stop else Ending(None)

    # Saving

    def with_defaults(self, system: str | None, *, thinking: bool) -> str:
        """The source of a template that prompts as training did, unless it is told otherwise."""
        source, mode = self.bare, self.thinking if thinking else self.direct
        if system is not None:
            message = _json(self._message(Turn("system", system), self.dialect))
            source = (
                "{%- if messages and messages[0]['role'] not in ['system', 'developer'] %}"
                f"{{%- set messages = [{message}] + messages %}}{{%- endif %}}\n{source}"
            )
        before = "".join(
            f"{{%- if {name} is not defined %}}{{%- set {name} = {_json(value)} %}}{{%- endif %}}"
            for name, value in mode.variables.items()
        )
        after = ""
        if end := mode.unopened:
            before += "{%- set rendered %}"
            after = (
                f"{{% endset %}}{{{{- rendered[:-{len(end)}] if add_generation_prompt and "
                f"rendered.endswith({_json(end)}) else rendered }}}}"
            )
        before, after = (own and f"{{#- mode #}}{own}{{#- end of mode #}}\n" for own in (before, after))
        return before + (source.removesuffix("\n") if after else source) + after


@lru_cache(16)
def _compiled(source: str) -> Any:
    """In transformers' sandbox. Its `apply_chat_template` cannot be given a date, and is far slower."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    sandbox = _compile_jinja_template("").environment.overlay()
    checked = sandbox.getattr

    def attribute(value: Any, name: str) -> Any:
        """Most of a template's time goes into asking whether `message.role` and `loop.last` are safe."""
        if type(value) is dict and name in value and name not in _OF_DICTS:
            return value[name]
        return (
            getattr(value, name) if type(value) is LoopContext and name in _OF_LOOPS else checked(value, name)
        )

    sandbox.getattr = attribute
    return sandbox.from_string(source)


def thinks(turn: Turn) -> bool:
    return bool(turn.reasoning) or (THINK in turn.text and bool(turn.thought_apart().reasoning))


def _json(value: Any) -> str:
    """Jinja reads this as the same value, so a user's text stays text."""
    return json.dumps(value, ensure_ascii=False, default=str)


def _call_id(call: Call, dialect: Dialect) -> str:
    if not dialect.short_ids or re.fullmatch("[A-Za-z0-9]{9}", call.id):
        return call.id
    return hashlib.sha256(call.id.encode()).hexdigest()[:9]


def _cannot_show(*fields: str) -> Unsupported:
    named = " and ".join(fields).replace("reasoning", "reasoning (reasoning_content, or a think block)")
    return Unsupported(
        f"the chat template cannot show its {named}. Use a base or a finetune.template that can, or leave "
        f"that out on purpose with finetune.drop={','.join(fields)}",
        ",".join(fields),
    )


def _check_shown(turns: Sequence[Turn], prompt: str, answer: str) -> None:
    """A template may show a part in one place and not in another: only the first of two calls, say."""
    turn, names = turns[-1], [call.name for call in turns[-1].calls]
    if thinks(turn):
        closed = prompt[-20:].rstrip().endswith(END_THINK)
        if closed or not _shows(answer, turn.thought_apart().reasoning):
            raise _cannot_show("reasoning")
    if names and any(answer.count(name) < names.count(name) for name in names):
        raise _cannot_show("tool_calls")
    if not _shows(answer, turn.text):
        raise TemplateError("it leaves out a part of the answer")
    for earlier in reversed(turns[:-1]):
        if earlier.role == "assistant":
            break
        if not _shows(prompt, earlier.text):
            raise (
                _cannot_show("tool_calls")
                if earlier.role == "tool"
                else TemplateError(f"it leaves out a {earlier.role} turn")
            )


def _shows(rendered: str, text: str) -> bool:
    """Templates trim, quote and escape, so failing the text itself, its first words will do."""
    return rendered.rfind(text) >= 0 or all(word in rendered for word in re.findall(r"[^\W_]+", text[:200]))
