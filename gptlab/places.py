"""The user's cache and config folders, by the platform's conventions."""

import os
import sys
from pathlib import Path

import platformdirs


def cache_root() -> Path:
    """Where prepared tokens and downloads are kept, such as `~/.cache/gptlab`."""
    usual = platformdirs.user_cache_path("gptlab", appauthor=False)
    return _place("GPTLAB_CACHE", usual, windows="Cache", mac="Caches")


def user_conf_dir() -> Path:
    """Config files here, such as in `~/.config/gptlab`, can be named like those in `conf/`."""
    usual = platformdirs.user_config_path("gptlab", appauthor=False)
    if sys.platform == "win32":
        usual /= "Config"
    return _place("GPTLAB_CONFIG", usual, windows="Config", mac="Application Support")


def _place(variable: str, usual: Path, *, windows: str, mac: str) -> Path:
    if chosen := os.environ.get(variable):
        return Path(chosen).expanduser()
    # platformdirs ignores LOCALAPPDATA, and follows XDG_* on macOS. Either would move a user's folders.
    if sys.platform == "win32" and (local := os.environ.get("LOCALAPPDATA")):
        return Path(local, "gptlab", windows)
    return Path.home() / "Library" / mac / "gptlab" if sys.platform == "darwin" else usual
