"""Failures that end a command with one message and no traceback."""

import difflib
from collections.abc import Iterable


class GptlabError(Exception):
    """A failure whose cause is known. Its message gives the cause, then the remedy."""

    exit_status = 1


class UserError(GptlabError):
    """A mistake in the command, the config or the data."""

    exit_status = 2


class Interrupted(GptlabError):
    """A signal stopped the work, and what could be saved was saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that names the known word nearest to a mistyped one, if any."""
    known = list(known)
    same_ending = [name for name in known if name.endswith("." + word)]  # a key without its section
    close = same_ending or difflib.get_close_matches(word, known, n=1, cutoff=0.7)
    return f" Did you mean {' or '.join(close)}?" if close else ""


def one_line(error: BaseException) -> str:
    """A library's message as a clause for one of ours."""
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__
