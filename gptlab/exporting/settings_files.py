"""The small files beside an export's weights: the run's template and sampling, and no local path."""

import json
import re
from pathlib import Path, PureWindowsPath
from typing import Any

from gptlab.exporting.shipped import Shipped
from gptlab.files import write_text
from gptlab.hf.base import Base
from gptlab.hf.base_places import hub_name

TEMPLATE_FILE = "chat_template.jinja"
_PATH_KEY = re.compile(r"(^|_)(path|file|dir|folder)s?$")


def write_settings(folder: Path, shipped: Shipped) -> None:
    """Rewrite the files that transformers and peft have saved in `folder`."""
    if shipped.template:
        write_text(folder / TEMPLATE_FILE, shipped.template)
    else:
        (folder / TEMPLATE_FILE).unlink(missing_ok=True)
    for path in folder.glob("*config.json"):
        settings = _without_paths(json.loads(path.read_bytes()))
        if path.name == "generation_config.json":  # the run never sampled with the base's settings
            kept = (key for key in settings if key.endswith(("_token_id", "_version")))
            settings = {key: settings[key] for key in kept} | shipped.generation_settings
        _write(path, settings)
        if settings.get("gptlab_characters"):
            _refuse_unknown_characters(folder / "tokenizer.json")


def _refuse_unknown_characters(path: Path) -> None:
    """Name an unknown token that is not in the vocabulary, so that `tokenizers` raises an error.

    With no unknown token, it would silently drop the characters that it does not know.
    """
    tokenizer = json.loads(path.read_bytes())
    tokenizer["model"]["unk_token"] = "a character that this model never saw"
    _write(path, tokenizer)


def name_base(folder: Path, base: Base) -> None:
    """Name the base in an adapter's config, unless it is a local folder, which other machines lack."""
    name, revision = hub_name(base) or (None, None)
    path = folder / "adapter_config.json"
    _write(path, json.loads(path.read_bytes()) | {"base_model_name_or_path": name, "revision": revision})


def _without_paths(value: Any) -> Any:
    """Drop the keys that hold a local path. Libraries record where they loaded a file from."""
    if isinstance(value, list):
        return [_without_paths(item) for item in value]
    if isinstance(value, dict):
        return {key: _without_paths(item) for key, item in value.items() if not _is_path(key, item)}
    return value


def _is_path(key: str, value: Any) -> bool:
    # A Windows path takes both kinds of slash.
    return isinstance(value, str) and bool(_PATH_KEY.search(key)) and len(PureWindowsPath(value).parts) > 1


def _write(path: Path, settings: dict[str, Any]) -> None:
    write_text(path, json.dumps(settings, indent=2) + "\n")
