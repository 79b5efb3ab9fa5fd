"""Failures that end a command with one message and no traceback."""

import difflib
import re
from collections.abc import Iterable

# Characters that a terminal acts on: C0 and C1 controls other than tab and line ends, and the marks
# that reorder a line. Lone surrogates, which come from undecodable file names, cannot be encoded at all.
_CONTROLS = re.compile(
    r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]|\r(?!\n)"
)

_NETWORK_ERRORS = {"ConnectionError", "TimeoutError", "TransportError", "gaierror", "LocalEntryNotFoundError"}


class GptlabError(Exception):
    """A failure whose cause is known. Its message gives the cause, then the remedy."""

    exit_status = 1

    def __str__(self) -> str:
        return printable(super().__str__())

    def plain(self) -> "GptlabError":
        """This error as one of this module's classes, which can be pickled and sent to another process."""
        kind = next(kind for kind in (UserError, PeerFailed, GptlabError) if isinstance(self, kind))
        return kind(str(self))


class UserError(GptlabError):
    """A mistake in the command, the config or the data."""

    exit_status = 2


class Interrupted(GptlabError):
    """A signal stopped the work, and what could be saved was saved."""

    def __init__(self, message: str, signal_number: int, result: dict[str, object] | None = None) -> None:
        """`result` is what the command has to show so far, which `json=true` prints."""
        super().__init__(message)
        self.exit_status, self.result = 128 + signal_number, result

    def plain(self) -> GptlabError:
        return self

    def __reduce__(self) -> tuple[type, tuple[str, int]]:
        return Interrupted, (str(self), self.exit_status - 128)


class PeerFailed(GptlabError):
    """Another process of the same run failed, so this one cannot go on."""

    REMEDY = "resume= goes on from the last checkpoint."


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that names the known word nearest to a mistyped one, if any."""
    known = list(known)
    same_ending = [name for name in known if name.endswith("." + word)]  # a key without its section
    close = same_ending or difflib.get_close_matches(word, known, n=1, cutoff=0.7)
    return f" Did you mean {' or '.join(close)}?" if close else ""


def printable(text: str) -> str:
    r"""The text with its control characters spelled out, so that an escape shows as `\x1b`."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(error: BaseException) -> str:
    """A library's message as a clause for one of ours."""
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__


def is_network_error(error: BaseException | None) -> bool:
    """Whether an unreachable server caused the error.

    Classes are matched by name, since HTTP libraries have no common base class.
    """
    if error is None:
        return False
    names = {kind.__name__ for kind in type(error).__mro__}
    return bool(names & _NETWORK_ERRORS) or is_network_error(error.__cause__ or error.__context__)
