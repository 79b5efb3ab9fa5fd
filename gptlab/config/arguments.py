"""From the shell's words to overrides that Hydra reads as they were meant."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from hydra._internal.utils import get_args_parser
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString

from gptlab.config.options import keys, unknown_key
from gptlab.errors import UserError

# Hydra's own names for the output folder, accepted for those who know them.
_OUT_KEYS = ("out", "hydra.run.dir", "hydra.sweep.dir")


@dataclass(frozen=True)
class Arguments:
    flags: tuple[str, ...]
    overrides: tuple[str, ...]
    multirun: bool
    runs: bool  # false when something is only printed, as for --cfg
    help: bool
    out: str | None
    json: bool


def read_arguments(words: Sequence[str], schema: type, groups: Sequence[str]) -> Arguments:
    parsed = get_args_parser().parse_intermixed_args(words)
    fields = dict(keys(schema))
    multirun = parsed.multirun or "hydra.mode=MULTIRUN" in parsed.overrides
    stock = "optim._target_" in map(key_name, parsed.overrides)
    overrides, out = [], None
    for word in parsed.overrides:
        key, equals, value = word.partition("=")
        name = key_name(key)
        if name == "optim._target_":  # Hydra's plus would refuse to replace a file's
            key = key.lstrip("+")
        if parsed.shell_completion or key.startswith("~"):
            overrides.append(word)
        elif not equals:
            raise UserError(f"Cannot read `{word}`. Write key=value, in quotes if the value has spaces.")
        elif name in _OUT_KEYS and "out" in fields:
            out = value if value not in ("", "null") else None
            overrides.append(f"out={quote(out)}" if out else "out=null")
        elif name in fields and fields[name].metadata["rule"].verbatim:
            nullable = type(None) in get_args(fields[name].type)
            is_list = fields[name].metadata["rule"].names and re.fullmatch(r"\[[^]]*\]", value)
            choices = value.split(",") if multirun and not is_list else [value]
            quoted = (choice if choice == "null" and nullable else quote(choice) for choice in choices)
            overrides.append(f"{key}={','.join(quoted)}")
        elif name.startswith("optim.") and (key.startswith("+") or stock):
            # A stock optimizer's arguments are kept in a section of their own, unless gptlab has the key.
            own = name in fields or name.startswith("optim.arguments.")
            overrides.append(f"++{name if own else name.replace('.', '.arguments.', 1)}={value}")
        elif "." in name and getattr(fields.get(name.partition(".")[0]), "type", None) is dict:
            overrides.append(f"++{name}={value}")  # the user names these keys, so none needs Hydra's plus
        elif name in fields or name in groups or re.match(r"hydra[./]", name) or key.startswith("+"):
            overrides.append(word)
        else:
            raise unknown_key(name, [*fields, *groups])
    prints = parsed.help or parsed.hydra_help or parsed.cfg or parsed.info or parsed.shell_completion
    return Arguments(
        flags=tuple(word for word in words if word not in parsed.overrides),
        overrides=tuple(overrides),
        multirun=multirun,
        runs=not prints,
        help=bool(parsed.help),
        out=out,
        json=any(word.lower() == "json=true" for word in parsed.overrides),
    )


def key_name(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def quote(text: str | Path) -> str:
    """Protect a value from OmegaConf's `${…}` and then from Hydra's grammar."""
    literal = re.sub(r"(\\*)\$\{", lambda found: found[1] * 2 + "\\${", str(text))
    return QuotedString(literal, Quote.single).with_quotes()


def unquote(override: str) -> str:
    """An override as a person would read it."""
    parsed = OverridesParser.create().parse_override(override).value()
    return f"{override.partition('=')[0]}={parsed}" if isinstance(parsed, str) else override
