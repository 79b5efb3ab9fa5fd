"""A Modelfile with which Ollama prompts and samples as `generate` does.

From 0.30, Ollama may prefer the GGUF file's own Jinja template to the Modelfile's. Both prompt alike.
"""

import logging
import re

from gptlab.data.chat.conversations import THINK, Turn
from gptlab.errors import UserError
from gptlab.exporting.frame import Frame, conversation, example_tool, rendered
from gptlab.exporting.go_template import go_template
from gptlab.exporting.ollama_gemma4 import renderer_lines
from gptlab.exporting.shipped import Shipped, Tools

log = logging.getLogger(__name__)

MODELFILE = "Modelfile"


def modelfile(model_file: str, shipped: Shipped, context: int, arch: str | None = None) -> str:
    """`arch` is the model's architecture in llama.cpp."""
    lines = [f"FROM ./{model_file}"]
    if arch == "gemma4":
        lines += _gemma4_lines(shipped)
    elif shipped.plain:
        lines.append('TEMPLATE """{{ .Prompt }}"""')
    else:
        lines += _template_lines(shipped)
    stops = shipped.chat.tokenizer.convert_ids_to_tokens(shipped.chat.stop_ids)
    lines += [f'PARAMETER stop """{token}"""' for token in stops if _is_quotable(token)]
    settings = {
        "temperature": shipped.temperature,
        # Ollama's OpenAI endpoint puts a temperature of 1 in place of this one, but keeps the top_k.
        "top_k": 0 if shipped.temperature else 1,
        "top_p": 1.0,
        "min_p": 0.0,
        "repeat_penalty": 1.0,  # Ollama's default would change even a greedy answer
        "num_ctx": context,
    }
    return "\n".join([*lines, *(f"PARAMETER {name} {value}" for name, value in settings.items()), ""])


def model_name(name: str) -> str:
    """The name, in the characters that Ollama allows."""
    return re.sub(r"[^a-z0-9._-]+", "-", name.lower()).strip("._-")[:80] or "model"


def _gemma4_lines(shipped: Shipped) -> list[str]:
    system = shipped.system_prompts[0] if shipped.system_prompts else ""
    if not _is_quotable(system):
        return renderer_lines(shipped, "")
    return [*renderer_lines(shipped, system), f'SYSTEM """{system}"""']


def _template_lines(shipped: Shipped) -> list[str]:
    chat, frame = shipped.chat, Frame.of(shipped)
    if not _reproduces(shipped, frame, "Q", "SQ", "QAQ", "SQAQAQ"):
        raise UserError(
            "This run's chat template cannot be put in Ollama's form, so Ollama would not prompt the model "
            "as training did. Use format=gguf, and serve that with llama-server."
        )
    with_tools = _tools_frame(shipped, frame) if chat.template.shows_tools else None
    system = frame.default_system
    template = go_template(
        frame,
        with_tools,
        start_token=shipped.start_token,
        default_system="" if _is_quotable(system) else system,
        thinks=THINK in chat.template.source,
    )
    lines = [f'TEMPLATE """{template}"""']
    if _is_quotable(system):
        lines.append(f'SYSTEM """{system}"""')
    return lines


def _tools_frame(shipped: Shipped, frame: Frame) -> Frame | None:
    """The frame for chats with tools, or None if no frame reproduces the template.

    Without one, Ollama 0.30 uses the GGUF file's Jinja template, and an older Ollama refuses tools.
    """
    tools = [example_tool(name) for name in ("find", "count", "list")]
    with_tools = frame.with_tools(shipped)
    if with_tools and _reproduces(shipped, with_tools, "Q", "SQ", "QCRCR", "SQCR", "QCRAQ", tools=tools):
        return with_tools
    log.warning("With this chat template, tools need Ollama 0.30 or later, or llama-server.")
    return None


def _reproduces(shipped: Shipped, frame: Frame, *patterns: str, tools: Tools = None) -> bool:
    """Whether the frame gives the same prompts as the template, on texts that it was not derived from."""

    def reworded(turn: Turn) -> Turn:
        return turn._replace(text=turn.text and f'Is "{turn.text}" < b?\n\n- it\'s so.')

    chats = [list(map(reworded, conversation(pattern, "y"))) for pattern in patterns]
    return all(frame.prompt(turns, tools) == rendered(shipped, turns, tools) != "" for turns in chats)


def _is_quotable(text: str) -> bool:
    """Whether the text survives a Modelfile's triple quotes, which drop unprintable characters."""
    return (
        bool(text)
        and '"""' not in text
        and not text.endswith('"')
        and re.sub("[\n\t]", "", text).isprintable()
    )
