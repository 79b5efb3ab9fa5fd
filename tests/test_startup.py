import subprocess
import sys

import pytest

from tests.support import ROOT

CODE = """
import gc, sys
from gptlab.startup import import_lightning
sys.argv[0] = {program!r}
import_lightning(lean=True)
print("lightning" in sys.modules, "transformers" in sys.modules, "matplotlib" in sys.modules, gc.isenabled())
"""


@pytest.mark.parametrize(
    ("program", "expected"), [("bin/gptlab", "True False False True"), ("mine.py", "False False False True")]
)
def test_only_gptlabs_own_process_leaves_out_what_torchmetrics_would_import(program, expected):
    done = subprocess.run([sys.executable, "-c", CODE.format(program=program)], cwd=ROOT, capture_output=True)
    assert done.stdout.decode().strip() == expected, done.stderr
