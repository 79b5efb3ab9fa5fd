"""The user's own folders, by the platform's conventions."""

import os
import sys
from pathlib import Path


def cache_root() -> Path:
    return _place("GPTLAB_CACHE", "gptlab/Cache", "Library/Caches", "XDG_CACHE_HOME", ".cache")


def user_conf_dir() -> Path:
    """Config files here can be named like those in `conf/`."""
    return _place(
        "GPTLAB_CONFIG", "gptlab/Config", "Library/Application Support", "XDG_CONFIG_HOME", ".config"
    )


def _place(variable: str, windows: str, mac: str, xdg_variable: str, xdg_default: str) -> Path:
    if chosen := os.environ.get(variable):
        return Path(chosen).expanduser()
    if sys.platform == "win32":
        return Path(os.environ.get("LOCALAPPDATA") or Path.home() / "AppData/Local") / windows
    if sys.platform == "darwin":
        return Path.home() / mac / "gptlab"
    return Path(os.environ.get(xdg_variable) or Path.home() / xdg_default) / "gptlab"
