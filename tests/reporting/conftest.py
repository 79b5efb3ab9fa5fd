import pytest


@pytest.fixture
def quick_plots(monkeypatch):
    """Drawing takes most of a report's time."""
    for chart in ("line_chart", "bar_charts"):
        monkeypatch.setattr(f"gptlab.reporting.curves.{chart}", lambda *_, **__: b"png")
