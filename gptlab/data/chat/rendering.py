"""Run a Jinja chat template on turns, in the sandbox that transformers runs it in."""

import datetime
import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import jinja2

from gptlab.data.chat.conversations import Call, Tools, Turn

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# These comments enclose what gptlab adds to a saved template, to turn thinking on or off by default.
MODE_START, MODE_END = "{#- mode #}", "{#- end of mode #}"
_DEFAULT_MODE = re.compile(rf"{re.escape(MODE_START)}.*?{re.escape(MODE_END)}\n?", re.DOTALL)

TemplateMessage = dict[str, Any]  # a turn, in the form that a template takes


class Mode(NamedTuple):
    """How a template is set to think, or not to."""

    variables: dict[str, Any]
    cut_from_prompt: str = ""  # an end of the generation prompt that answers lack, such as <think>


DEFAULT_MODE = Mode({})


@dataclass(frozen=True)
class Dialect:
    """The form in which a template takes messages."""

    parts: bool = False  # whether content is a list of parts, and not a string
    # Where reasoning goes: in a `field` of any answer, in a field only of an answer `with calls`, or `inline`
    # in a think block. None means that the template shows no reasoning.
    reasoning: Literal["field", "with calls", "inline"] | None = None
    calls: bool = False  # whether it shows tool calls
    arguments_as_json: bool = False  # whether a call's arguments are a string, and not an object
    short_ids: bool = False  # Mistral's call ids have nine letters and digits
    no_text: str | None = ""  # the content of a turn that only calls a tool
    text_with_calls: bool = True  # whether it shows an answer's text beside its calls
    text_with_both: bool = True  # whether it shows that text beside calls and reasoning


class Renderer:
    """The template is told that today is `date`, so that a run's tokens do not change overnight."""

    def __init__(self, source: str, tokenizer: "PreTrainedTokenizerBase", date: str | None = None) -> None:
        # The public `apply_chat_template` compiles with this too, but cannot be given a date, and is slower.
        from transformers.utils.chat_template_utils import _compile_jinja_template

        self.source, self._tokenizer = source, tokenizer
        self.bare = _DEFAULT_MODE.sub("", source)  # for training, which sets the mode by each answer
        self._saved_template: jinja2.Template = _compile_jinja_template(source)
        self._bare_template: jinja2.Template = _compile_jinja_template(self.bare)
        today = datetime.datetime.fromisoformat(date) if date else datetime.datetime.now()
        self._variables = {**self._bare_template.globals, **tokenizer.special_tokens_map}
        self._variables |= {"documents": None, "strftime_now": today.strftime}

    def render_as_saved(self, messages: Sequence[TemplateMessage], tools: Tools | None = None) -> str:
        """The prompt that stock tools make of these messages, with the saved template's defaults."""
        return self._saved_template.render(
            self._variables, messages=messages, tools=tools, add_generation_prompt=True
        )

    def render(
        self, messages: Sequence[TemplateMessage], tools: Tools | None, mode: Mode, *, prompt: bool
    ) -> str:
        """With `prompt`, the text ends where the next answer is to begin."""
        given = {"messages": messages, "tools": tools, "add_generation_prompt": prompt, **mode.variables}
        try:
            # Jinja's `render` copies its globals one by one, which takes as long as a short template does.
            context = self._bare_template.new_context(self._variables | given, shared=True)
            text = "".join(self._bare_template.root_render_func(context))
        except (TypeError, ValueError, LookupError, AttributeError) as error:  # input that it did not expect
            raise jinja2.TemplateError(str(error)) from error
        return text.removesuffix(mode.cut_from_prompt) if prompt else text


def message_of(turn: Turn, dialect: Dialect) -> TemplateMessage:
    content = [{"type": "text", "text": turn.text}] if dialect.parts else turn.text
    message: TemplateMessage = {"role": turn.role, "content": content}
    if turn.reasoning:
        message |= dict.fromkeys(("reasoning_content", "thinking", "reasoning"), turn.reasoning)
    if turn.calls:
        message["content"] = content if turn.text else dialect.no_text
        message["tool_calls"] = [_tool_call(call, dialect) for call in turn.calls]
    if turn.answers:
        message |= {"name": turn.answers.name, "tool_call_id": _call_id(turn.answers, dialect)}
    return message


def literal(value: object) -> str:
    """The value as JSON, which Jinja reads as the same value. So a user's text stays text in a template."""
    return json.dumps(value, ensure_ascii=False, default=str)


def _tool_call(call: Call, dialect: Dialect) -> dict[str, Any]:
    arguments = literal(call.arguments) if dialect.arguments_as_json else call.arguments
    function = {"name": call.name, "arguments": arguments}
    return {"id": _call_id(call, dialect), "type": "function", "function": function}


def _call_id(call: Call, dialect: Dialect) -> str:
    if not dialect.short_ids or re.fullmatch("[A-Za-z0-9]{9}", call.id):
        return call.id
    return hashlib.sha256(call.id.encode()).hexdigest()[:9]
