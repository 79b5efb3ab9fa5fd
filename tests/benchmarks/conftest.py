import pytest


@pytest.fixture(autouse=True)
def _forked_contestants(request):
    """What a suite times is never asserted. For true peaks of memory, a test puts `FRESH_POPEN` back."""
    if request.node.get_closest_marker("slow"):
        request.getfixturevalue("forked_children")
