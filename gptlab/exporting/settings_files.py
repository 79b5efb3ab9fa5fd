"""The small files beside an export's weights: the run's template and sampling, and no local path."""

import json
import re
from pathlib import Path, PureWindowsPath
from typing import Any

from gptlab.exporting.shipped import Shipped
from gptlab.files import write_text
from gptlab.hf.base import Base

TEMPLATE_FILE = "chat_template.jinja"
_PLACE_KEY = re.compile(r"(^|_)(path|file|dir|folder)s?$")
_CACHED_SNAPSHOT = re.compile(r"/models--([^/]+?)--([^/]+)/snapshots/([0-9a-f]{40})$")


def write_settings(folder: Path, shipped: Shipped) -> None:
    """Over what transformers and peft saved there."""
    if shipped.template:
        write_text(folder / TEMPLATE_FILE, shipped.template)
    else:
        (folder / TEMPLATE_FILE).unlink(missing_ok=True)
    for path in folder.glob("*config.json"):
        settings = _without_places(json.loads(path.read_bytes()))
        if path.name == "generation_config.json":  # the base's sampling was never the run's
            kept = (key for key in settings if key.endswith(("_token_id", "_version")))
            settings = {key: settings[key] for key in kept} | shipped.generation_settings
        _write(path, settings)
        if settings.get("gptlab_characters"):
            _refuse_unknown_characters(folder / "tokenizer.json")


def _refuse_unknown_characters(path: Path) -> None:
    """With no unknown token, `tokenizers` drops them silently. With one that it lacks, it raises an error."""
    tokenizer = json.loads(path.read_bytes())
    tokenizer["model"]["unk_token"] = "a character that this model never saw"
    _write(path, tokenizer)


def name_base(folder: Path, base: Base) -> None:
    """In an adapter's config. A local base is not named, since elsewhere its name may be another's."""
    name, revision = hub_name(base) or (None, None)
    path = folder / "adapter_config.json"
    _write(path, json.loads(path.read_bytes()) | {"base_model_name_or_path": name, "revision": revision})


def hub_name(base: Base) -> tuple[str, str | None] | None:
    """With its revision. None for a folder, unless that is in the Hub's own cache."""
    if cached := _CACHED_SNAPSHOT.search(Path(base.place).as_posix()):
        return f"{cached[1]}/{cached[2]}", cached[3]
    return None if Path(base.place).is_absolute() else (base.place, base.revision)


def _without_places(value: Any) -> Any:
    """Libraries note where they loaded a file from, and a base's own files may have such notes too."""
    if isinstance(value, list):
        return [_without_places(item) for item in value]
    if isinstance(value, dict):
        return {key: _without_places(item) for key, item in value.items() if not _is_place(key, item)}
    return value


def _is_place(key: str, value: Any) -> bool:
    # A Windows path takes both kinds of slash.
    return isinstance(value, str) and bool(_PLACE_KEY.search(key)) and len(PureWindowsPath(value).parts) > 1


def _write(path: Path, settings: dict[str, Any]) -> None:
    write_text(path, json.dumps(settings, indent=2) + "\n")
