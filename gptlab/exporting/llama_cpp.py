"""llama.cpp's own programs: its quantizer, and its server, through which a file is run."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from gptlab.errors import GptlabError, UserError

_INSTALL = {"darwin": "brew install llama.cpp", "win32": "winget install llama.cpp"}
HOW_TO_GET = f"Get it with `{_INSTALL.get(sys.platform, 'conda install -c conda-forge llama.cpp')}`"
_START_SECONDS, _REQUEST_SECONDS = 600, 1800


def find(program: str) -> str | None:
    """On PATH, or beside this Python, where conda puts it even if its environment is not active."""
    return shutil.which(program) or shutil.which(program, path=Path(sys.executable).parent)


def quantizer(kind: str) -> str:
    if not (program := find("llama-quantize")):
        raise UserError(
            f"quantize={kind} is made by llama.cpp, and its llama-quantize is not on PATH. {HOW_TO_GET}, or "
            "use quantize=q8_0, which needs nothing more."
        )
    return program


def quantize(source: Path, target: Path, kind: str) -> None:
    if shutil.disk_usage(target.parent).free < source.stat().st_size // 2:
        raise OSError("Not enough free space")
    done = subprocess.run(
        [quantizer(kind), source, target, kind], stdin=subprocess.DEVNULL, capture_output=True
    )
    if done.returncode:
        raise GptlabError(
            f"llama-quantize failed: {_cause(done.stderr + done.stdout)}. Try a newer llama.cpp, or "
            "quantize=q8_0."
        )


class Server:
    def __init__(self, port: int, key: str) -> None:
        self._address, self._key = f"http://127.0.0.1:{port}", key
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(self, path: str, **body: Any) -> Any:
        headers = {"Authorization": f"Bearer {self._key}", "Content-Type": "application/json"}
        request = urllib.request.Request(
            self._address + path, json.dumps(body).encode() if body else None, headers
        )
        with self._opener.open(request, timeout=_REQUEST_SECONDS) as response:
            return json.loads(response.read().decode("utf-8", errors="replace"))

    def tokens(self, text: str, *, start: bool) -> list[int]:
        """With `start`, after the start token if the file asks for one."""
        return self.ask("/tokenize", content=text, add_special=start, parse_special=True)["tokens"]

    def likeliest(self, ids: list[int], count: int, end_token: int) -> dict[int, float]:
        """The next token's log-probabilities, the best first.

        The server is made to write the end token, since it fails on a token that is half a character.
        """
        settings = {"temperature": 0, "logit_bias": [[end_token, 1e4]], "cache_prompt": True}
        reply = self.ask("/completion", prompt=ids, n_predict=1, n_probs=count, **settings)
        return {own["id"]: own["logprob"] for own in reply["completion_probabilities"][0]["top_logprobs"]}


@contextmanager
def serving(path: Path, context: int, *words: str) -> Iterator[Server]:
    """Only this machine can reach it, and only with a key that nobody else has."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    server = Server(port, key := secrets.token_hex())
    command = [str(find("llama-server")), "-m", str(path), "-c", str(context), "-np", "1", "--no-warmup"]
    command += ["--jinja", "--host", "127.0.0.1", "--port", str(port), *words]
    environment = {name: own for name, own in os.environ.items() if not name.startswith("LLAMA_ARG_")}
    with (
        tempfile.TemporaryFile() as output,
        subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=environment | {"LLAMA_API_KEY": key},
        ) as process,
    ):
        try:
            if not _has_started(server, process):
                output.seek(0)
                raise GptlabError(
                    f"llama-server could not load the file: {_cause(output.read())}. Try a newer "
                    "llama.cpp, or write the file unchecked with check=false."
                )
            yield server
        finally:
            process.kill()


def _has_started(server: Server, process: subprocess.Popen[bytes]) -> bool:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError):
            return bool(server.ask("/health"))
        time.sleep(0.05)
    return False


def _cause(output: bytes) -> str:
    lines = output.decode("utf-8", errors="replace").strip().splitlines() or ["it gave no reason"]
    errors = [line for line in lines if any(word in line.lower() for word in ("error", "failed", "assert"))]
    return (errors[0] if errors else lines[-1]).strip().rstrip(".")[:300]
