import sys

import platformdirs
import pytest
from platformdirs import macos, unix, windows

from gptlab.places import cache_root, user_conf_dir

pytestmark = pytest.mark.skipif(
    sys.platform == "win32", reason="stands in for other systems with POSIX paths"
)
SYSTEMS = {"linux": unix.Unix, "darwin": macos.MacOS, "win32": windows.Windows}
XDG = {"XDG_CACHE_HOME": "a", "XDG_CONFIG_HOME": "b"}
MAC = "Library/Caches/gptlab", "Library/Application Support/gptlab"


@pytest.mark.parametrize(
    ("system", "variables", "expected"),
    [
        ("linux", {}, (".cache/gptlab", ".config/gptlab")),
        ("linux", XDG, ("a/gptlab", "b/gptlab")),
        ("darwin", {}, MAC),
        ("darwin", XDG, MAC),
        ("win32", XDG, ("AppData/Local/gptlab/Cache", "AppData/Local/gptlab/Config")),
        ("win32", {"LOCALAPPDATA": "a"}, ("a/gptlab/Cache", "a/gptlab/Config")),
        *((system, {**XDG, "GPTLAB_CACHE": "c", "GPTLAB_CONFIG": "d"}, ("c", "d")) for system in SYSTEMS),
    ],
)
def test_the_users_folders_stay_where_they_are(tmp_path, monkeypatch, system, variables, expected):
    for name in (*XDG, "GPTLAB_CACHE", "GPTLAB_CONFIG", "LOCALAPPDATA"):
        monkeypatch.delenv(name, raising=False)
    for name, folder in {"HOME": "", **variables}.items():
        monkeypatch.setenv(name, str(tmp_path / folder))
    with monkeypatch.context() as patch:
        patch.setattr(platformdirs, "PlatformDirs", SYSTEMS[system])
        patch.setattr(windows, "get_win_folder", lambda _: str(tmp_path / "AppData/Local"))
        patch.setattr(sys, "platform", system)
        found = cache_root(), user_conf_dir()
    assert found == tuple(tmp_path / folder for folder in expected)
