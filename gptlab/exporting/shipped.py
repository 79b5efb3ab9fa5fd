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
_DEFAULT_SYSTEM = re.compile(r"\{%- set messages = \[(?=\{\"role\": \"system\")")  # of `with_defaults`
_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_ESCAPE = re.compile(r"\\(?:u(00[01][0-9a-f])|.)")


@dataclass(frozen=True)
class Shipped:
    chat: Chat
    plain: bool  # it continues text, so a prompt is not wrapped
    temperature: float

    @cached_property
    def system_prompts(self) -> list[str]:
        """Those that came into the template from the rows of this run, or of a run that it was tuned from."""
        source, prompts = self.chat.tokenizer.chat_template or "", []
        for found in () if self.plain else _DEFAULT_SYSTEM.finditer(source):
            content = json.JSONDecoder(strict=False).raw_decode(source, found.end())[0]["content"]
            prompts.append(content if isinstance(content, str) else content[0]["text"])
        return list(dict.fromkeys(prompts))

    @cached_property
    def template(self) -> str | None:
        """The run's, with the date that the run was told in place of the server's clock."""
        if self.plain:
            return None
        source = self.chat.tokenizer.chat_template
        if not self.chat.date:
            return source
        day = datetime.datetime.fromisoformat(self.chat.date)
        return _TODAY.sub(lambda call: json.dumps(day.strftime(call[2]), ensure_ascii=False), source)

    @cached_property
    def gguf_template(self) -> str:
        """For llama.cpp's own Jinja, which Ollama may use too."""
        if self.template is None:
            return _UNWRAPPED
        # It knows no \u escapes, and takes a control character as it stands.
        source = _ESCAPE.sub(lambda found: chr(int(found[1], 16)) if found[1] else found[0], self.template)
        if "date_string" in source:
            source = _NO_DATE + source
        # Both servers turn thinking on unasked, which overrules a template's default.
        return _NO_THINKING + source if self._changed_by_thinking() else source

    def _changed_by_thinking(self) -> bool:
        turns = [Turn("user", "a")]
        return self.prompt(turns, enable_thinking=True) != self.prompt(turns)

    def prompt(self, turns: Sequence[Turn], tools: Tools = None, **variables: Any) -> str:
        """As transformers renders the shipped template."""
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
        """For transformers, whose own default is to draw from only 50 tokens."""
        if not self.temperature:
            return {"do_sample": False}
        return {"do_sample": True, "temperature": self.temperature, "top_k": 0, "top_p": 1.0}
