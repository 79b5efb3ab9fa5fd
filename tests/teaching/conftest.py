import pytest

from tests.hf.conftest import ask, short_verdict  # noqa: F401
from tests.teaching.support import MockServer


@pytest.fixture(autouse=True)
def _cache_of_its_own(tmp_path, monkeypatch, short_verdict):  # noqa: F811
    """A teacher's work is cached, and these tests count it."""
    monkeypatch.setenv("GPTLAB_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("GPTLAB_TEACHER_KEY", raising=False)
    monkeypatch.setattr("gptlab.teaching.server.BACKOFF_SECONDS", 0)


@pytest.fixture
def server():
    with MockServer() as mock:
        yield mock
