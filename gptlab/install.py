"""`python -m gptlab.install`, in a clone: install gptlab into `.venv`, with the right build of torch.

It imports only the standard library. In a virtual environment that is active, it installs there.
"""

import subprocess
import sys
import venv
from pathlib import Path

from gptlab.hardware import builds

ROOT = Path(__file__).parents[1]


def torch_words() -> list[str]:
    """pip's arguments for the torch build that suits this machine. Empty if pip's default suits it."""
    if sys.platform == "darwin" or not (driver := builds.find_driver()):
        return []
    build = builds.build_for(driver)
    if not build or not driver.runs(build):
        print(f"warning: the GPU will not be used: {builds.problem(None, driver)}.", file=sys.stderr)
    if not build or (build == builds.CUDA_13 and sys.platform == "linux"):
        return []
    print(f"Taking torch's {build.name} build, for the {driver.card} with driver {driver.version}.")
    return build.pip_words()


def main() -> int:
    if sys.version_info < (3, 11) or not (ROOT / "constraints.txt").exists():
        print("error: run this in a clone of gptlab, with Python 3.11 or newer.", file=sys.stderr)
        return 2
    python = Path(sys.executable)
    if sys.prefix == sys.base_prefix:
        python = ROOT / ".venv" / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
        if not python.exists():
            venv.create(ROOT / ".venv", with_pip=True)
    pip = [str(python), "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    # Compiling every file would double the time. Python caches the bytecode of those that it imports.
    if not sys.dont_write_bytecode:
        pip.append("--no-compile")
    pip += ["-c", "constraints.txt"]
    print("Installing; the first time takes a few minutes.", flush=True)
    if (words := torch_words()) and subprocess.call([*pip, "--retries", "2", *words], cwd=ROOT):
        retry = builds.command(python, "-m", "pip", "install", *words)
        print(
            "warning: that build could not be had, so the default index's is installed, which may not use "
            f"this GPU. Where PyTorch's own index is in reach, run `{retry}`.",
            file=sys.stderr,
        )
    return subprocess.call([*pip, "-e", ".[finetune,export]"], cwd=ROOT)


if __name__ == "__main__":
    sys.exit(main())
