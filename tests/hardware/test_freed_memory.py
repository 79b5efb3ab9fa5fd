import json
import platform
import subprocess
import sys

import pytest

# In a process of its own, since the settings and the heap belong to the whole process.
STEP = """
from gptlab.hardware.facts import keep_freed_memory, resident_bytes
start = resident_bytes()
keep_freed_memory(all_of_it=True)
activations = [bytearray(2**23) for _ in range(80)]
del activations
between_steps = resident_bytes() - start
keep_freed_memory()
print([between_steps >> 20, (resident_bytes() - start) >> 20])
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="a setting of glibc's")
def test_a_large_step_s_memory_is_kept_between_steps_and_returned_after_the_run():
    between_steps, after = json.loads(subprocess.check_output([sys.executable, "-c", STEP]))
    assert between_steps > 600 and after < 40
