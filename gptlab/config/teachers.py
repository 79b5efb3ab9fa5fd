"""The keys that name a teacher, checked before anything is read or sent."""

import re
from urllib.parse import urlsplit

from gptlab.config.schema import FinetuningConfig
from gptlab.errors import UserError
from gptlab.files import user_path
from gptlab.urls import is_url

KEY_VARIABLE = "GPTLAB_TEACHER_KEY"


def check_teacher(keys: FinetuningConfig) -> None:
    teacher = keys.teacher or ""
    if re.match(r"[\w.-]+:\d+(/|$)", teacher) and not user_path(teacher).exists():
        raise UserError(f"A server's URL begins with its protocol. Give finetune.teacher=http://{teacher}.")
    if not is_url(teacher):
        if keys.teacher_model:
            raise UserError(
                "finetune.teacher_model names a model on a server. Give the server's URL as "
                "finetune.teacher, or give the model itself as that."
            )
        return
    if "@" in teacher or "?" in teacher:  # the URL is not repeated, since it may hold a key
        raise UserError(f"The teacher's URL may have no login and no query. Put a key in {KEY_VARIABLE}.")
    if not (re.match("(?i)https?://", teacher) and _host(teacher)):
        raise UserError(
            f"finetune.teacher={teacher} is no server's URL. Give one like http://localhost:11434/v1."
        )
    if keys.teacher_quantize:
        raise UserError(
            "finetune.teacher_quantize is for a teacher that gptlab loads, and not a server. Drop it."
        )


def _host(url: str) -> str | None:
    try:
        return urlsplit(url).hostname
    except ValueError:
        return None


def is_on_this_machine(url: str) -> bool:
    """By the whole text, since parsers disagree on the host of an odd URL."""
    return bool(re.fullmatch(r"(?i)https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?(/[\w./-]*)?", url))
