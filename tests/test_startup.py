import subprocess
import sys

import pytest

from tests.support import ROOT, TINY

CODE = """
import gc, sys
from gptlab.startup import import_lightning
sys.argv[0] = {program!r}
import_lightning()
print("lightning" in sys.modules, "transformers" in sys.modules, "scipy" in sys.modules, gc.isenabled())
from torchmetrics import MeanMetric
print(MeanMetric()(3.0).item())
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "expected"), [("bin/gptlab", "True False False True"), ("mine.py", "False False False True")]
)
def test_only_gptlabs_own_process_puts_off_what_torchmetrics_would_import(program, expected):
    done = subprocess.run([sys.executable, "-c", CODE.format(program=program)], cwd=ROOT, capture_output=True)
    assert done.stdout.decode().split() == [*expected.split(), "3.0"], done.stderr


@pytest.mark.slow
def test_diagnose_leaves_out_what_a_run_does_since_a_cpus_plan_counts_the_imports(text_file):
    words = [*TINY, f"data.path={text_file}", "measure=false"]
    command = [sys.executable, "-X", "importtime", "-m", "gptlab.diagnose", *words]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8", check=True)
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert "lightning" in imported and not imported & {"transformers", "scipy"}
