"""A Modelfile with which Ollama prompts and samples as `generate` does.

From 0.30, Ollama may prefer the GGUF file's own Jinja template to the Modelfile's. Both prompt alike.
"""

import logging
import re

from gptlab.data.chat.conversations import THINK, Turn
from gptlab.errors import UserError
from gptlab.exporting.frame import Frame, conversation, example_tool, rendered
from gptlab.exporting.go_template import go_template
from gptlab.exporting.shipped import Shipped, Tools

log = logging.getLogger(__name__)


def modelfile(model_file: str, shipped: Shipped, context: int) -> str:
    lines = [f"FROM ./{model_file}"]
    lines += ['TEMPLATE """{{ .Prompt }}"""'] if shipped.plain else _template_lines(shipped)
    stops = shipped.chat.tokenizer.convert_ids_to_tokens(shipped.chat.stop_ids)
    lines += [f'PARAMETER stop """{token}"""' for token in stops if _fits(token)]
    settings = {
        "temperature": shipped.temperature,
        # Ollama's OpenAI endpoint puts a temperature of 1 in place of this one, but keeps the top_k.
        "top_k": 0 if shipped.temperature else 1,
        "top_p": 1.0,
        "min_p": 0.0,
        "repeat_penalty": 1.0,  # Ollama's own would change even a greedy answer
        "num_ctx": context,
    }
    return "\n".join([*lines, *(f"PARAMETER {name} {value}" for name, value in settings.items()), ""])


def model_name(name: str) -> str:
    return re.sub(r"[^a-z0-9._-]+", "-", name.lower()).strip("._-")[:80] or "model"


def _template_lines(shipped: Shipped) -> list[str]:
    chat, frame = shipped.chat, Frame.of(shipped)
    if not _follows(shipped, frame, "Q", "SQ", "QAQ", "SQAQAQ"):
        raise UserError(
            "This run's chat template cannot be put in Ollama's form, so Ollama would not prompt the model "
            "as training did. Use format=gguf, and serve that with llama-server."
        )
    with_tools = _tools_frame(shipped, frame) if chat.template.shows_tools else None
    system = frame.default_system
    template = go_template(
        frame,
        with_tools,
        start_token=chat.tokenizer.bos_token if chat.start_ids() else "",
        default_system="" if _fits(system) else system,
        thinks=THINK in chat.template.source,
    )
    lines = [f'TEMPLATE """{template}"""']
    if _fits(system):
        lines.append(f'SYSTEM """{system}"""')
    return lines


def _tools_frame(shipped: Shipped, frame: Frame) -> Frame | None:
    """Where there is none, an Ollama that runs Jinja takes the file's template, and an older one refuses."""
    tools, with_tools = [example_tool(name) for name in ("find", "count", "list")], frame.with_tools(shipped)
    if with_tools and _follows(shipped, with_tools, "Q", "SQ", "QCRCR", "SQCR", "QCRAQ", tools=tools):
        return with_tools
    log.warning("With this chat template, tools need Ollama 0.30 or later, or llama-server.")
    return None


def _follows(shipped: Shipped, frame: Frame, *patterns: str, tools: Tools = None) -> bool:
    """Whether the frame gives the template's own prompts, for other texts than it was found with."""

    def reworded(turn: Turn) -> Turn:
        return turn._replace(text=turn.text and f'Is "{turn.text}" < b?\n\n- it\'s so.')

    chats = [list(map(reworded, conversation(pattern, "y"))) for pattern in patterns]
    return all(frame.prompt(turns, tools) == rendered(shipped, turns, tools) != "" for turns in chats)


def _fits(text: str) -> bool:
    """Whether it can stand in a Modelfile's triple quotes, which have no escapes and drop unseen signs."""
    return (
        bool(text)
        and '"""' not in text
        and not text.endswith('"')
        and re.sub("[\n\t]", "", text).isprintable()
    )
