import json

import pytest

from gptlab import export
from tests.hf.conftest import bases, pairs, run_finetune  # noqa: F401


@pytest.fixture
def run_export(tmp_path, capsys):
    """What the command reports, or its error."""

    def run(folder, *words, status=0):
        capsys.readouterr()
        assert export.main([f"run={folder}", f"to={tmp_path / 'export'}", *words, "json=true"]) == status
        printed = capsys.readouterr()
        return printed.err if status else json.loads(printed.out) | {"printed": printed.err}

    return run
