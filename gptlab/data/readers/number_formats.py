"""A cell's value as its format shows it: 0.5 may be 50%, and 7 may be 007. xlfmt does the formatting."""

import datetime
import re
from functools import lru_cache

from gptlab.data.readers.libraries import library

# Each computer shows these built-in formats in its language. The file does not say which its author saw.
LOCAL_FORMATS = {
    **dict.fromkeys((14, *range(27, 32), 36, *range(50, 59)), "yyyy-mm-dd"),
    **dict.fromkeys(range(32, 36), "hh:mm:ss"),
    22: "yyyy-mm-dd hh:mm",
}
_LITERAL = r'"[^"]*"|[\\_*].|\[[^]]*\]'
_LANGUAGE = re.compile(r"\[\$-([^]]*)\]")
_ENGLISH = re.compile(r"[0-9a-f]{0,2}09|f[48]00|x-sys.*|en\b.*", re.IGNORECASE)  # or the system's language


def shown(value: str | float | datetime.date, number_format: str, *, date1904: bool) -> str:
    """The value in its format, or plainly if xlfmt cannot show that format."""
    if isinstance(value, bool):
        return str(value).upper()
    # A spreadsheet keeps 15 digits. All are given, although a narrow column would round them.
    plain = f"{value:.15g}".upper() if isinstance(value, float) else str(value)
    if number_format.lower() in ("general", "@"):
        return plain
    if isinstance(value, int | float) and value < 0 and re.search(r"(?i)\[[<>=]|;.*general", number_format):
        return plain  # xlfmt loses or doubles the sign
    try:
        text = str(library("xlfmt").format_value(value, _adapted(number_format), date1904=date1904))
    except (ValueError, ArithmeticError):
        return plain
    if isinstance(value, str):
        return plain if text.strip() == plain.strip() else text
    if set(text) == {"#"}:  # as for a negative date
        return plain
    return re.sub(" +", " ", text).strip()  # formats pad numbers to line them up


@lru_cache(256)
def _adapted(number_format: str) -> str:
    """xlfmt knows only English dates, takes a language for a currency, and drops the dots of 31.12.2025."""
    codes = re.sub(f"{_LITERAL}|general|am/pm", "", number_format.lower())
    language = _LANGUAGE.search(number_format)
    if language and not _ENGLISH.fullmatch(language[1]) and re.search("mmm|ddd|aaa|[bg]|e(?![+-])", codes):
        return LOCAL_FORMATS[22 if "h" in codes else 14]
    number_format = _LANGUAGE.sub("", number_format)
    if re.search("[ymdhs]", codes):
        return re.sub(rf"({_LITERAL})|\.(?!0)", lambda found: found[1] or r"\.", number_format)
    return number_format
