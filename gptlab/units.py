"""Quantities as people read and write them."""

import re

GIB = 2**30
MIB = 2**20

_SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_PART = r"(\d+(?:\.\d+)?)\s*([smhd])\s*"


def parse_duration(value: str | float) -> float:
    """Seconds in `90s`, `20m`, `1h30m` or a bare number of seconds."""
    text = str(value).strip().lower()
    if re.fullmatch(r"\d+(\.\d+)?", text):
        return float(text)
    if not re.fullmatch(f"(?:{_DURATION_PART})+", text):
        raise ValueError(f"not a duration: {value!r}")
    return sum(float(number) * _SECONDS_IN[unit] for number, unit in re.findall(_DURATION_PART, text))


def format_duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.1f}s"
    minutes, whole_seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 72:
        return f"{seconds / 86400:,.0f} days"
    if hours:
        return f"{hours}h{minutes:02d}m"
    return f"{minutes}m{whole_seconds:02d}s" if minutes else f"{whole_seconds}s"


def format_count(count: float) -> str:
    """A count to three digits, as in `950`, `12.3k` and `1.1B`."""
    for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if count >= size * 0.9995:
            return f"{count / size:.3g}{suffix}" if count < size * 999.5 else f"{count / size:,.0f}{suffix}"
    return f"{count:.0f}"


def format_share(share: float) -> str:
    """A share in percent. Only exactly 0 or 1 reads as 0% or 100%."""
    return f"{min(0.99, max(0.01, share)) if 0 < share < 1 else share:.0%}"


def format_bytes(size_bytes: float) -> str:
    return f"{size_bytes / GIB:.1f} GiB" if size_bytes >= GIB else f"{size_bytes / MIB:.0f} MiB"


def format_number(count: int, noun: str) -> str:
    """A count with its noun, as in `1 row` and `1,200 rows`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_size(size_bytes: float) -> str:
    """Finer than `format_bytes`, for models that may be tiny."""
    return f"{size_bytes / MIB:.3g} MiB" if size_bytes < 999 * MIB else format_bytes(size_bytes)


def capitalized(text: str) -> str:
    """Unlike `str.capitalize`, it leaves the other letters alone, as in "KL from the base"."""
    return text[:1].upper() + text[1:]
