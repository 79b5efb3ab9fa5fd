"""How an export is prompted and sampled: as `generate` does it, whichever program serves it."""

import datetime
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gptlab.data.chat.conversations import Turn
from gptlab.data.chat.tokenizer import Chat

Tools = list[dict[str, Any]] | None  # JSON schemas, as OpenAI's API takes them

# For a model that continues text, which llama-server would otherwise give ChatML.
_UNWRAPPED = "{% for message in messages %}{{ message['content'] }}{% endfor %}"
_NO_THINKING = "{%- set enable_thinking = force_thinking is defined and force_thinking %}\n"
_NO_DATE = "{%- set date_string = left_undefined %}\n"  # llama.cpp sets it to today
_DEFAULT_SYSTEM = re.compile(r"\{%- set messages = \[(?=\{\"role\": \"system\")")  # see Chat.with_defaults
_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_ESCAPE = re.compile(r"\\(?:u(00[01][0-9a-f])|.)")


@dataclass(frozen=True)
class Shipped:
    """The chat template and the sampling settings that an export ships with."""

    chat: Chat
    plain: bool  # the model continues text, so a prompt gets no template
    temperature: float

    @property
    def start_token(self) -> str:
        """The token that the tokenizer puts before a text, or an empty string."""
        return self.chat.tokenizer.bos_token if self.chat.start_ids() else ""

    @cached_property
    def system_prompts(self) -> list[str]:
        """The default system prompts that this run, or a run before it, wrote into the template."""
        if self.plain:
            return []
        source, prompts = self.chat.tokenizer.chat_template or "", []
        for found in _DEFAULT_SYSTEM.finditer(source):
            content = json.JSONDecoder(strict=False).raw_decode(source, found.end())[0]["content"]
            prompts.append(content if isinstance(content, str) else content[0]["text"])
        return list(dict.fromkeys(prompts))

    @cached_property
    def template(self) -> str | None:
        """The run's template, with the date used in training in place of calls to the clock."""
        if self.plain:
            return None
        source = self.chat.tokenizer.chat_template
        if not self.chat.date:
            return source
        day = datetime.datetime.fromisoformat(self.chat.date)
        return _TODAY.sub(lambda call: json.dumps(day.strftime(call[2]), ensure_ascii=False), source)

    @cached_property
    def gguf_template(self) -> str:
        """The template, adapted to llama.cpp's Jinja engine, which Ollama may use too."""
        if self.template is None:
            return _UNWRAPPED
        # That engine has no \u escapes, but accepts a raw control character.
        source = _ESCAPE.sub(lambda found: chr(int(found[1], 16)) if found[1] else found[0], self.template)
        if "date_string" in source:
            source = _NO_DATE + source
        # Both servers turn thinking on unasked, which overrules a template's default.
        return _NO_THINKING + source if self._changed_by_thinking() else source

    def _changed_by_thinking(self) -> bool:
        turns = [Turn("user", "a")]
        return self.prompt(turns, enable_thinking=True) != self.prompt(turns)

    def prompt(self, turns: Sequence[Turn], tools: Tools = None, **variables: Any) -> str:
        """Render the shipped template with transformers."""
        return self.chat.tokenizer.apply_chat_template(
            self.chat.template.messages(turns),
            tools=tools,
            chat_template=self.template,
            add_generation_prompt=True,
            tokenize=False,
            **variables,
        )

    @property
    def generation_settings(self) -> dict[str, Any]:
        """The keys of transformers' generation config, which by default samples from only 50 tokens."""
        if not self.temperature:
            return {"do_sample": False}
        return {"do_sample": True, "temperature": self.temperature, "top_k": 0, "top_p": 1.0}
