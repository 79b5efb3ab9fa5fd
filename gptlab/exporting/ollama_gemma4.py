"""Ollama prompts every Gemma 4 by code of its own, whatever template the Modelfile or the GGUF file has.

A Modelfile can only choose among the forms of that code, so the run's template must agree with one of them.
"""

from collections.abc import Sequence

from gptlab.data.chat.conversations import Turn
from gptlab.errors import UserError
from gptlab.exporting.frame import conversation, rendered
from gptlab.exporting.shipped import Shipped

# The form for larger models opens a direct answer with an empty thought, which no run is trained on.
_RENDERER = "gemma4-small"


def renderer_lines(shipped: Shipped, default_system: str) -> list[str]:
    """`default_system` is the system prompt that Ollama will give a chat that has none."""
    chats = [conversation(pattern) for pattern in ("Q", "SQ", "QAQ", "SQAQAQ")]
    trained = [] if shipped.plain else [rendered(shipped, turns) for turns in chats]
    for thinks in (False, True):
        if trained == [_prompt(turns, default_system, thinks=thinks) for turns in chats]:
            # Ollama turns thinking on unasked, unless the parser has none.
            return [f"RENDERER {_RENDERER}", f"PARSER {'gemma4' if thinks else 'gemma4-no-thinking'}"]
    raise UserError(
        "Ollama prompts every Gemma 4 in the template of Google's chat models, and this run was prompted "
        "otherwise. Use format=gguf, and serve that with llama-server."
    )


def _prompt(turns: Sequence[Turn], default_system: str, *, thinks: bool) -> str:
    system = next((turn.text for turn in turns if turn.role == "system"), default_system).strip()
    if thinks:
        system = f"<|think|>\n{system}"
    said = [("system", system)] if system else []
    said += [
        ("user" if turn.role == "user" else "model", turn.text) for turn in turns if turn.role != "system"
    ]
    return "<bos>" + "".join(f"<|turn>{role}\n{text}<turn|>\n" for role, text in said) + "<|turn>model\n"
