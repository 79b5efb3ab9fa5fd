"""Find out what a chat template can show, how it thinks and how it ends an answer.

Templates agree on little beyond `role` and `content`. Nothing here knows one by name: each is given a few
made-up conversations, whose texts are markers that can be found again in what it renders.
"""

import os.path
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from jinja2 import TemplateError

from gptlab.data.chat.conversations import THINK, Call, Tools, Turn
from gptlab.data.chat.rendering import DEFAULT_MODE, Dialect, Mode, Renderer, message_of

_THOUGHT, _ARGUMENT, _TOOL_DESCRIPTION = "Xthought", "Xvalue", "Xpurpose"
_SYSTEM = Turn("system", "Xsystem")
_QUESTION, _OTHER_QUESTION = Turn("user", "Xquestion"), Turn("user", "Xagain")
_ANSWER, _OTHER_ANSWER = Turn("assistant", "Xanswer"), Turn("assistant", "Xfirst")
_CALL = Call("Xfunction", {"key": _ARGUMENT}, "call_1")
_CALLING, _RESULT = Turn("assistant", "", calls=(_CALL,)), Turn("tool", "Xresult", answers=_CALL)
_PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "A key"}},
    "required": ["key"],
}
_FUNCTION = {"name": _CALL.name, "description": _TOOL_DESCRIPTION, "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _FUNCTION}]


class Switch(NamedTuple):
    """The modes that turn a template's thinking on and off."""

    on: Mode
    off: Mode


_ENABLE_THINKING = Switch(Mode({"enable_thinking": True}), Mode({"enable_thinking": False}))
_REASONING_EFFORT = Switch(Mode({"reasoning_effort": "high"}), Mode({"reasoning_effort": "none"}))


class Ending(NamedTuple):
    """How the text of a last answer is made to end with its stop token."""

    stop: str | None  # None if the template has no token there
    cut: str = ""  # what the template puts after the stop token, which is never generated
    added: str = ""  # the start of the next turn, if that is what ends an answer


class Frame(NamedTuple):
    """The text that a template puts round a turn's text."""

    before: str
    after: str


def shared_start(prompt: str, whole: str) -> str:
    """What both begin with. It ends before a tag that they only begin alike, as <think> and <tool_call>."""
    shared = os.path.commonprefix([prompt, whole])  # noqa: RUF071, since these are no paths
    return shared if shared == prompt else re.sub(r"[<\[][^<>\[\]\s]*$", "", shared)


def _after(marker: str, text: str) -> str:
    return text.rpartition(marker)[2]


def _before(marker: str, text: str) -> str:
    return text.partition(marker)[0]


class ProbedTemplate(Renderer):
    def _probe(
        self,
        *turns: Turn,
        dialect: Dialect | None = None,
        tools: Tools | None = None,
        mode: Mode = DEFAULT_MODE,
        prompt: bool = False,
    ) -> str:
        """The rendered turns, or "" if the template refuses them."""
        messages = [message_of(turn, dialect or self.dialect) for turn in turns]
        try:
            return self.render(messages, tools, mode, prompt=prompt)
        except TemplateError:
            return ""

    def _probe_prompt(self, mode: Mode = DEFAULT_MODE) -> str:
        """The prompt of one question."""
        return self._probe(_QUESTION, mode=mode, prompt=True)

    # What it can show

    @cached_property
    def dialect(self) -> Dialect:
        takes_strings = _QUESTION.text in self._probe(_QUESTION, dialect=Dialect(), prompt=True)
        dialect = self._with_reasoning(self._with_calls(Dialect(parts=not takes_strings)))

        def shows_text_and_call(turn: Turn) -> bool:
            text = self._probe_reply(dialect, turn._replace(text=_ANSWER.text))
            return _ANSWER.text in text and _ARGUMENT in text

        return replace(
            dialect,
            text_with_calls=shows_text_and_call(_CALLING),
            text_with_both=shows_text_and_call(_CALLING._replace(reasoning=_THOUGHT)),
        )

    def _probe_reply(self, dialect: Dialect, *reply: Turn, mode: Mode = DEFAULT_MODE) -> str:
        tools = _TOOLS if dialect.calls else None
        return self._probe(_QUESTION, *reply, dialect=dialect, tools=tools, mode=mode)

    def _with_calls(self, dialect: Dialect) -> Dialect:
        """The first form of calls in which the template shows both a call and its result, if any."""
        forms = (
            replace(dialect, calls=True, arguments_as_json=as_json, no_text=no_text, short_ids=short_ids)
            for as_json in (False, True)
            for no_text in ("", None)
            for short_ids in (False, True)
        )
        for form in forms:
            shows_result = _RESULT.text in self._probe_reply(form, _CALLING, _RESULT)
            if shows_result and _ARGUMENT in self._probe_reply(form, _CALLING):
                return form
        return dialect

    def _with_reasoning(self, dialect: Dialect) -> Dialect:
        def shows_field(turn: Turn) -> bool:
            modes = (DEFAULT_MODE, _ENABLE_THINKING.on)
            turn = turn._replace(reasoning=_THOUGHT)
            return any(_THOUGHT in self._probe_reply(dialect, turn, mode=mode) for mode in modes)

        if shows_field(_ANSWER):
            return replace(dialect, reasoning="field")
        if shows_field(_CALLING):
            return replace(dialect, reasoning="with calls")
        inline = _ANSWER._replace(reasoning=_THOUGHT).thought_inline()
        if THINK in self.bare and _THOUGHT in self._probe_reply(dialect, inline):
            return replace(dialect, reasoning="inline")
        return dialect

    @property
    def renders_turns(self) -> bool:
        text = self._probe(_QUESTION, _ANSWER)
        return _QUESTION.text in text and _ANSWER.text in text

    @property
    def shows_system(self) -> bool:
        return _SYSTEM.text in self._probe(_SYSTEM, _QUESTION, prompt=True)

    @cached_property
    def shows_tools(self) -> bool:
        return _TOOL_DESCRIPTION in self._probe(_QUESTION, tools=_TOOLS, prompt=True)

    # What it puts round a turn

    @cached_property
    def opening(self) -> str:
        """What stands between a question and its answer."""
        return _after(_QUESTION.text, self._probe_prompt(self.direct))

    @cached_property
    def answer_frame(self) -> Frame | None:
        """What stands round a plain answer. None if that varies, or if an answer changes its prompt."""
        frames = set()
        for history in ([], [_SYSTEM], [_SYSTEM, _OTHER_QUESTION, _OTHER_ANSWER]):
            prompt = self._probe(*history, _QUESTION, mode=self.direct, prompt=True)
            whole = self._probe(*history, _QUESTION, _ANSWER, mode=self.direct)
            if not (self.opening and prompt.endswith(self.opening) and whole.startswith(prompt)):
                return None
            before, _, after = whole.removeprefix(prompt).partition(_ANSWER.text)
            frames.add(Frame(before, after))
        return frames.pop() if len(frames) == 1 else None

    @cached_property
    def question_frame(self) -> Frame:
        """What stands just before any question, and just after it."""
        before_first = self._probe_prompt().rpartition(_QUESTION.text)[0]
        second_prompt = self._probe(_OTHER_QUESTION, _ANSWER, _QUESTION, prompt=True)
        before_second = second_prompt.rpartition(_QUESTION.text)[0]
        shared_end = shared_start(before_first[::-1], before_second[::-1])[::-1]
        thinking_opening = _after(_QUESTION.text, self._probe_prompt(self.thinking))
        return Frame(shared_end.lstrip(), shared_start(self.opening, thinking_opening).rstrip())

    # Thinking

    @cached_property
    def _switch(self) -> Switch:
        """A variable counts as a switch if it changes the prompt, and the default is one of its settings."""
        default = self._probe_prompt()
        on, off = map(self._probe_prompt, _ENABLE_THINKING)
        if on and off and on != off and default in (on, off):
            return _ENABLE_THINKING
        on, off = map(self._probe_prompt, _REASONING_EFFORT)
        if on and off and on != off and default == off:  # where the default is some effort, none is no option
            return _REASONING_EFFORT
        return Switch(DEFAULT_MODE, DEFAULT_MODE)

    @cached_property
    def thinking(self) -> Mode:
        """The mode for answers with reasoning."""
        is_default = self._probe_prompt(self._switch.on) == self._probe_prompt()
        return DEFAULT_MODE if is_default else self._switch.on

    @cached_property
    def direct(self) -> Mode:
        """The mode for answers with no reasoning. Its prompt is what the template puts before one."""
        for mode in self._direct_candidates():
            prompt, whole = self._probe_prompt(mode), self._probe(_QUESTION, _ANSWER, mode=mode)
            prompt_ids = self._ids(prompt)
            if self._ids(whole)[: len(prompt_ids)] == prompt_ids:
                return mode
        # The prompt always opens a think block, which a plain answer lacks. So the prompt is cut before it.
        opening = _after(_QUESTION.text, prompt)
        kept = shared_start(opening, _after(_QUESTION.text, whole))
        return mode._replace(cut_from_prompt=opening.removeprefix(kept))

    def _direct_candidates(self) -> list[Mode]:
        off = self._switch.off
        default_prompt, off_prompt = self._probe_prompt(), self._probe_prompt(off)
        if default_prompt == off_prompt:
            return [DEFAULT_MODE]
        # Thinking that the prompt announces, at its start or its end, is turned off even where it would fit.
        at_start = _before(_QUESTION.text, default_prompt) != _before(_QUESTION.text, off_prompt)
        at_end = THINK in _after(_QUESTION.text, default_prompt)
        return [off] if at_start or at_end else [DEFAULT_MODE, off]

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False)["input_ids"]

    # How answers end

    @cached_property
    def special(self) -> re.Pattern[str]:
        """Matches the added and special tokens, at which a tokenizer cuts a text before all else."""
        added = {
            *map(str, self._tokenizer.added_tokens_decoder.values()),
            *self._tokenizer.all_special_tokens,
        }
        tokens = sorted(filter(str.strip, added), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, tokens)) or "(?!)")

    def end_of_turn(self, trained_ends: Sequence[str] = ()) -> str | None:
        """The token after which the model has no more to say, whether or not the conversation goes on."""
        after_last = _after(_ANSWER.text, self._probe(_QUESTION, _ANSWER))
        continued = self._probe(_QUESTION, _ANSWER, _OTHER_QUESTION)
        after_inner = _before(_OTHER_QUESTION.text, _after(_ANSWER.text, continued))
        if not after_last.strip():  # GLM closes no turn, and stops by opening the next
            first = self.special.match(after_inner.lstrip())
            return first[0] if first and first[0] != self._tokenizer.bos_token else None
        matches = list(self.special.finditer(after_last))
        after_both = [match for match in matches if after_inner.startswith(after_last[: match.end()])]
        tokens = _first_adjacent(after_both or matches[:1])
        trained = [token for token in tokens if token in trained_ends]
        # Of tokens that follow each other, the last may open the next turn already.
        chat_start = _before(_QUESTION.text, self._probe(_QUESTION))
        closing = [token for token in tokens if token not in chat_start]
        return next(iter(trained or closing[-1:] or tokens), None)

    @cached_property
    def ending(self) -> Ending:
        stop, after = self._tokenizer.eos_token, _after(_ANSWER.text, self._probe(_QUESTION, _ANSWER))
        if stop in after:
            return Ending(stop, cut=after.partition(stop)[2])
        if self.end_of_turn() == stop:
            return Ending(stop, cut=after, added=stop)
        return Ending(None)

    @cached_property
    def call_ending(self) -> Ending:
        """A call may end with a token of its own, which tells the program that runs the model to act."""
        if not self.dialect.calls:
            return self.ending
        stop = self._tokenizer.eos_token
        after_call = _after(_ARGUMENT, self._probe(_QUESTION, _CALLING, tools=_TOOLS))
        if stop in after_call:
            return Ending(stop, cut=after_call.partition(stop)[2])
        if self.ending.added:
            with_result = _after(_ARGUMENT, self._probe(_QUESTION, _CALLING, _RESULT, tools=_TOOLS))
            if following := self.special.match(with_result.removeprefix(after_call).lstrip()):
                return Ending(following[0], added=following[0])
        for match in self.special.finditer(after_call):
            rest = after_call[match.end() :]
            if self.ending.stop and not rest.strip():
                return Ending(match[0], cut=rest)
        return Ending(None)


def _first_adjacent(matches: Sequence[re.Match[str]]) -> list[str]:
    """The texts of the first match and of those that follow it with nothing between."""
    adjacent: list[re.Match[str]] = []
    for match in matches:
        if adjacent and match.start() != adjacent[-1].end():
            break
        adjacent.append(match)
    return [match[0] for match in adjacent]
