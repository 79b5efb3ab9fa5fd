"""From an answer's tokens to its text, as they come."""

from collections.abc import Callable, Sequence

_CONTEXT_TOKENS = 8  # some tokenizers drop the space before the first word that they decode
_LONGEST_CHARACTER = 4  # in tokens, as in bytes


class TextStream:
    """Turns tokens into text as they come: whole characters only, and nothing of a stop string."""

    def __init__(
        self, decode: Callable[[list[int]], str], prompt_ids: Sequence[int], stops: Sequence[str]
    ) -> None:
        self._decode, self._stops = decode, stops
        self._settled, self._pending = list(prompt_ids[-_CONTEXT_TOKENS:]), list[int]()
        self._shown = 0
        self.text = ""
        self.stopped_by: str | None = None

    def add(self, token: int) -> str:
        """Returns the text that can now be shown."""
        self._pending.append(token)
        new = self._pending_text()
        if new.endswith("\ufffd") and len(self._pending) < 4 * _LONGEST_CHARACTER:
            return ""
        self._take(new)
        if self.stopped_by is not None:
            return self._show(len(self.text))
        started = (n for stop in self._stops for n in range(1, len(stop)) if self.text.endswith(stop[:n]))
        return self._show(len(self.text) - max(started, default=0))

    def finish(self, last_tokens: Sequence[int] = ()) -> str:
        """The text that is left to show. Any `last_tokens` are decoded in one call, which is quicker."""
        self._pending += last_tokens
        if self._pending:
            self._take(self._pending_text())
        return self._show(len(self.text))

    def _pending_text(self) -> str:
        before, whole = self._decode(self._settled), self._decode(self._settled + self._pending)
        return whole[len(before) :] if whole.startswith(before) else self._decode(self._pending)

    def _take(self, new: str) -> None:
        self._settled, self._pending = (self._settled + self._pending)[-_CONTEXT_TOKENS:], []
        self.text += new
        found = [(at, stop) for stop in self._stops if (at := self.text.find(stop, self._shown)) >= 0]
        if found:
            at, self.stopped_by = min(found)
            self.text = self.text[:at]

    def _show(self, end: int) -> str:
        start, self._shown = self._shown, max(self._shown, end)
        return self.text[start : self._shown]
