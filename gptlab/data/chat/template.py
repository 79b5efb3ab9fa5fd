"""A model's chat template: the text that it makes of each answer and of that answer's prompt."""

import re
from collections.abc import Sequence

from jinja2 import TemplateError

from gptlab.data.chat.conversations import END_THINK, THINK, Conversation, Tools, Turn, Unsupported
from gptlab.data.chat.probing import ProbedTemplate, shared_start
from gptlab.data.chat.rendering import MODE_END, MODE_START, Mode, TemplateMessage, literal, message_of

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
_MARK = "Xmark7Qz"


class Template(ProbedTemplate):
    def messages(self, turns: Sequence[Turn]) -> list[TemplateMessage]:
        dialect = self.dialect
        return [message_of(turn, dialect) for turn in turns]

    def prompt(self, turns: Sequence[Turn], tools: Tools | None = None) -> str:
        """What stock tools make of these turns, with the defaults that the template was saved with."""
        return self.render_as_saved(self.messages(turns), tools)

    def question_in(self, prompt: str) -> str:
        """A prompt's last user turn, without the template round it."""
        before, after = self.question_frame
        if after:
            prompt = prompt.rpartition(after)[0] or prompt
        if before:
            prompt = prompt.rpartition(before)[2]
        return self.special.sub(" ", prompt).strip()

    def adapted(self, conversation: Conversation) -> tuple[Conversation, bool]:
        """The conversation as this template takes it, and whether text beside a call had to be left out."""
        if not conversation.tools and all(turn.is_plain for turn in conversation.turns):
            return conversation, False
        turns, lost_text = [], False
        for turn in conversation.turns:
            if turn.role == "assistant" and not turn.is_plain:
                turn = self._with_reasoning_placed(turn)
                if turn.calls and turn.text.strip() and not self._shows_text_beside_calls(turn):
                    turn, lost_text = turn._replace(text=""), True
            turns.append(turn)
        hidden = []
        if conversation.tools and not self.shows_tools:
            hidden.append("tools")
        if not self.dialect.calls and any(turn.calls for turn in turns):
            hidden.append("tool_calls")
        if not self.dialect.reasoning and any(turn.reasoning for turn in turns):
            hidden.append("reasoning")
        if hidden:
            raise _cannot_show(*hidden)
        return Conversation(turns, conversation.tools), lost_text

    def _with_reasoning_placed(self, answer: Turn) -> Turn:
        place = self.dialect.reasoning
        if place == "field" or (place == "with calls" and answer.calls):
            return answer.thought_apart()
        return answer.thought_inline() if place == "inline" else answer

    def _shows_text_beside_calls(self, answer: Turn) -> bool:
        if THINK in answer.text:  # such a text is never dropped; `_check_shown` refuses it if it is hidden
            return True
        return self.dialect.text_with_both if answer.reasoning else self.dialect.text_with_calls

    def exchange(
        self, turns: Sequence[Turn], messages: list[TemplateMessage], tools: Tools | None
    ) -> tuple[str, str]:
        """The prompt exactly as generation would give it, and the last turn with its stop token."""
        prompt, answer = self._split_at_answer(turns, messages, tools)
        _check_shown(turns, prompt, answer)
        ending = self.call_ending if turns[-1].calls else self.ending
        answer = answer.removesuffix(ending.cut) + ending.added
        stop = ending.stop or self._tokenizer.eos_token
        if not answer.endswith(stop):
            answer = answer.rstrip().removesuffix(stop) + stop
        return prompt, answer

    def _split_at_answer(
        self, turns: Sequence[Turn], messages: list[TemplateMessage], tools: Tools | None
    ) -> tuple[str, str]:
        last = turns[-1]
        mode = self.thinking if last.has_reasoning else self.direct
        whole = self.render(messages, tools, mode, prompt=False)
        # The usual case needs no second rendering: a plain answer stands where the made-up ones did.
        is_usual = not tools and last.is_plain and last.text and turns[-2].role == "user"
        if is_usual and (frame := self.answer_frame):
            answer = frame.before + last.text + frame.after
            if whole.endswith(self.opening + answer):
                return whole.removesuffix(answer), answer
        prompt = self.render(messages[:-1], tools, mode, prompt=True)
        if whole.startswith(prompt):
            return prompt, whole.removeprefix(prompt)
        return self._realigned(prompt, turns[-2], messages, tools, mode)

    def _realigned(
        self, prompt: str, question: Turn, messages: list[TemplateMessage], tools: Tools | None, mode: Mode
    ) -> tuple[str, str]:
        """Some templates rewrite the history once an answer follows it. A mark shows where it ends."""
        marked = [*messages[:-2], message_of(question._replace(text=question.text + _MARK), self.dialect)]
        _, in_prompt, opening = self.render(marked, tools, mode, prompt=True).rpartition(_MARK)
        _, in_whole, rest = self.render([*marked, messages[-1]], tools, mode, prompt=False).rpartition(_MARK)
        if not (in_prompt and in_whole):
            raise TemplateError(f"it leaves out a {question.role} turn")
        shared = shared_start(opening, rest)
        return prompt.removesuffix(opening.removeprefix(shared)), rest.removeprefix(shared)

    def with_defaults(self, system: str | None, *, thinking: bool) -> str:
        """The source of a template that prompts as training did, unless it is told otherwise."""
        source, mode = self.bare, self.thinking if thinking else self.direct
        if system is not None:
            message = literal(message_of(Turn("system", system), self.dialect))
            source = (
                "{%- if messages and messages[0]['role'] not in ['system', 'developer'] %}"
                f"{{%- set messages = [{message}] + messages %}}{{%- endif %}}\n{source}"
            )
        defaults = "".join(
            f"{{%- if {name} is not defined %}}{{%- set {name} = {literal(value)} %}}{{%- endif %}}"
            for name, value in mode.variables.items()
        )
        if not (cut := mode.cut_from_prompt):
            return _marked_as_mode(defaults) + source
        # The template's whole output is captured, so that its end can be cut.
        cutting = (
            f"{{% endset %}}{{{{- rendered[:-{len(cut)}] if add_generation_prompt and "
            f"rendered.endswith({literal(cut)}) else rendered }}}}"
        )
        capturing = _marked_as_mode(defaults + "{%- set rendered %}")
        return capturing + source.removesuffix("\n") + _marked_as_mode(cutting)


def _marked_as_mode(source: str) -> str:
    return f"{MODE_START}{source}{MODE_END}\n" if source else ""


def _cannot_show(*fields: str) -> Unsupported:
    named = " and ".join(fields).replace("reasoning", "reasoning (reasoning_content, or a think block)")
    return Unsupported(
        f"the chat template cannot show its {named}. Use a base or a finetune.template that can, or leave "
        f"that out on purpose with finetune.drop={','.join(fields)}",
        ",".join(fields),
    )


def _check_shown(turns: Sequence[Turn], prompt: str, answer: str) -> None:
    """A template may show a part in one place and not in another: only the first of two calls, say."""
    last = turns[-1]
    if last.has_reasoning:
        prompt_closes_thinking = prompt[-20:].rstrip().endswith(END_THINK)
        if prompt_closes_thinking or not _shows(answer, last.thought_apart().reasoning):
            raise _cannot_show("reasoning")
    names = [call.name for call in last.calls]
    if any(answer.count(name) < names.count(name) for name in names):
        raise _cannot_show("tool_calls")
    if not _shows(answer, last.text):
        raise TemplateError("it leaves out a part of the answer")
    for turn in reversed(turns[:-1]):
        if turn.role == "assistant":
            break
        if _shows(prompt, turn.text):
            continue
        if turn.role == "tool":
            raise _cannot_show("tool_calls")
        raise TemplateError(f"it leaves out a {turn.role} turn")


def _shows(rendered: str, text: str) -> bool:
    """Templates trim, quote and escape, so if the text itself is not there, its first words will do."""
    is_there = rendered.rfind(text) >= 0  # searched from the end, where the latest turns are
    return is_there or all(word in rendered for word in re.findall(r"[^\W_]+", text[:200]))
