"""How long work on data tells a view where it has got to."""

from collections.abc import Callable

# Called with what is being done, and the share of it that is done, if that is known.
Watcher = Callable[[str, float | None], None]


def unwatched(_stage: str, _share: float | None) -> None:
    """Show nothing."""
