"""A job file's YAML, read so that each value can be handed to Hydra as it was written."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from gptlab.config.overrides import quote
from gptlab.errors import UserError, one_line

_LARGEST_BYTES = 2**20
NUMBER = re.compile(r"[-+]?\d[\d_]*(\.\d*)?(?P<exponent>[eE][-+]?\d+)?")


@dataclass(frozen=True)
class Scalar:
    """A number, date or flag, with its text: as a path or a prompt, `007` and `no` stay as written."""

    text: str
    value: object


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != "tag:yaml.org,2002:merge":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"{key.value} is there twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
                key.tag = "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)

    def construct_with_text(self, node: yaml.ScalarNode) -> Scalar:
        if node.tag.endswith(":bool"):
            return Scalar(node.value, self.construct_yaml_bool(node))
        if not NUMBER.fullmatch(node.value.replace(".", "0.", 1)):  # a date, or YAML's 1:30 for 90
            return Scalar(node.value, node.value)
        if node.tag.endswith(":int"):
            return Scalar(node.value, int(node.value.replace("_", "")))  # YAML would read 010 as 8
        return Scalar(node.value, self.construct_yaml_float(node))


for _tag in ("bool", "int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.construct_with_text)


def load_yaml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read the job file {path}: {error.strerror}. Check its name.") from error
    try:
        values = yaml.load(content, _Loader) if len(content) <= _LARGEST_BYTES else None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{line}: {error.problem}. Correct the YAML there.") from error
    except (yaml.YAMLError, ValueError, KeyError) as error:
        raise UserError(f"Cannot read {path}: {one_line(error)}. Save it as YAML, in UTF-8.") from error
    if not isinstance(values, dict):
        raise UserError(
            f"{path} is not a job file. Write a key on each line, as in `data.path: train.csv`, or if this "
            f"file is the data, give data.path={path}."
        )
    return values


def as_written(value: Any) -> str:
    return value.text if isinstance(value, Scalar) else str(value)


def plain(value: Any) -> Any:
    """The value with no `Scalar` in it."""
    if isinstance(value, list):
        return list(map(plain, value))
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, Scalar):
        return value.value
    return None if value is None else str(value)


def hydra_literal(value: Any, interpolated: bool) -> str:
    """Any YAML value in Hydra's grammar."""
    if isinstance(value, list):
        return f"[{','.join(hydra_literal(item, interpolated) for item in value)}]"
    if isinstance(value, dict):
        escaped = (re.sub(r"([\\()\[\]{}:=, \t])", r"\\\1", key) for key in value)
        items = (
            f"{key}:{hydra_literal(item, interpolated)}"
            for key, item in zip(escaped, value.values(), strict=True)
        )
        return f"{{{','.join(items)}}}"
    value = plain(value)
    if not isinstance(value, str):
        return json.dumps(value)
    number = NUMBER.fullmatch(value)
    if number and number["exponent"]:  # YAML takes 1e-4 for text, and Hydra for a number
        return value
    return quote(value, interpolated=interpolated)
