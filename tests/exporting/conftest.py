import json

import pytest

from gptlab import export
from gptlab.exporting import agreement, programs
from tests.hf.conftest import bases, pairs, run_finetune, short_verdict  # noqa: F401


@pytest.fixture
def run_export(tmp_path, capsys):
    """What the command reports, or its error."""

    def run(folder, *words, status=0):
        capsys.readouterr()
        exit_status = export.main([f"run={folder}", f"to={tmp_path / 'export'}", *words, "json=true"])
        printed = capsys.readouterr()
        assert exit_status == status, printed.err
        return printed.err if status else json.loads(printed.out) | {"printed": printed.err}

    return run


@pytest.fixture(autouse=True)
def without_ollama(monkeypatch, request):
    """Starting it takes seconds, so only the tests that ask for `with_ollama` have it checked."""
    if "with_ollama" not in request.fixturenames:
        find = programs.find
        monkeypatch.setattr(programs, "find", lambda name: None if name == "ollama" else find(name))


@pytest.fixture(autouse=True)
def short_answers(monkeypatch, short_verdict):  # noqa: F811
    """A random model never ends an answer, and the check asks for each of its tokens."""
    monkeypatch.setattr(agreement, "_ANSWER_TOKENS", 12)


@pytest.fixture
def with_ollama():
    if not programs.find("ollama"):
        pytest.skip("needs Ollama on PATH")
