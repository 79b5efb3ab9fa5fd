import os
import subprocess
import sys

import pytest

from gptlab.errors import UserError
from gptlab.staging import staged
from tests.support import ROOT


def names(folder):
    return {path.name for path in folder.iterdir()}


def write(target, **options):
    with staged(target, folder=True, **options) as partial:
        (partial / "a").write_bytes(b"new")


def test_a_killed_writers_scratch_is_cleared_and_a_live_ones_or_a_users_is_not(tmp_path):
    script = (
        "import sys, pathlib; from gptlab.staging import staged\n"
        "with staged(pathlib.Path(sys.argv[1]), folder=True, label='export'): print(flush=True); input()"
    )
    command = [sys.executable, "-c", script, str(tmp_path / "killed")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=ROOT) as writer:
        writer.stdout.readline()
        (scratch,) = names(tmp_path)
        (tmp_path / ".export-notes/content").mkdir(parents=True)
        write(tmp_path / "first")
        assert names(tmp_path) == {scratch, ".export-notes", "first"}
        writer.kill()
    write(tmp_path / "second")
    assert names(tmp_path) == {".export-notes", "first", "second"}


@pytest.mark.parametrize("folder", [True, False])
def test_a_name_that_is_taken_meanwhile_is_not_replaced(tmp_path, folder):
    with pytest.raises(UserError, match="never overwrites"), staged(tmp_path / "a", folder=folder) as partial:
        partial.touch()
        (tmp_path / "a").write_bytes(b"mine")
    assert (tmp_path / "a").read_bytes() == b"mine" and names(tmp_path) == {"a"}


def test_only_the_files_that_the_caller_knows_as_its_own_are_replaced(tmp_path):
    for name in "ab":
        (tmp_path / name).write_bytes(b"old")
    for ours in (None, lambda _: False):
        with pytest.raises(UserError, match="never overwrites"):
            write(tmp_path, ours=ours)
    assert (tmp_path / "a").read_bytes() == b"old"
    write(tmp_path, ours=lambda _: True)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"a": b"new", "b": b"old"}


@pytest.mark.skipif(sys.platform == "win32", reason="needs modes")
@pytest.mark.parametrize("umask", [0o022, 0o027])
def test_all_that_is_written_follows_the_umask(tmp_path, umask):
    before = os.umask(umask)
    try:
        with staged(tmp_path / "out", folder=True) as partial:
            (partial / "a").touch(0o600)
    finally:
        os.umask(before)
    modes = [(tmp_path / name).stat().st_mode & 0o777 for name in ("out", "out/a")]
    assert modes == [0o777 & ~umask, 0o666 & ~umask]


def test_a_fault_that_is_not_the_disks_is_not_blamed_on_it(tmp_path):
    with pytest.raises(ZeroDivisionError), staged(tmp_path / "a"):
        divmod(1, 0)
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=r"\. Give another place"):
        write(tmp_path / "file/a")
    assert names(tmp_path) == {"file"}
