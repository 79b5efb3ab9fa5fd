"""Run llama.cpp's programs: `llama-quantize` and `llama-server`."""

import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gptlab.errors import GptlabError, UserError
from gptlab.exporting import programs

_INSTALL = {"darwin": "brew install llama.cpp", "win32": "winget install llama.cpp"}
HOW_TO_GET = f"Get it with `{_INSTALL.get(sys.platform, 'conda install -c conda-forge llama.cpp')}`"


def quantizer(gguf_type: str) -> str:
    if not (program := programs.find("llama-quantize")):
        raise UserError(
            f"quantize={gguf_type} is made by llama.cpp, and its llama-quantize is not on PATH. "
            f"{HOW_TO_GET}, or use quantize=q8_0, which needs nothing more."
        )
    return program


def quantize(source: Path, target: Path, gguf_type: str, needed_release: str | None) -> None:
    if shutil.disk_usage(target.parent).free < source.stat().st_size // 2:
        raise OSError("Not enough free space")
    try:
        programs.run([quantizer(gguf_type), source, target, gguf_type])
    except programs.ProgramFailed as cause:
        remedy = programs.try_newer("llama.cpp", needed_release)
        raise GptlabError(f"llama-quantize failed: {cause}. {remedy}, or quantize=q8_0.") from cause


def server_options(context: int) -> list[str]:
    """The options of the command that an export prints. The check serves the file with the same ones."""
    return ["-c", str(context), "--jinja"]


def sampling_options(temperature: float) -> list[str]:
    """Sample by temperature alone, for a GGUF file that gptlab did not write, such as a base."""
    return ["--temp", f"{temperature:g}", "--top-k", "0", "--top-p", "1", "--min-p", "0"]


class Server(programs.Client):
    def tokens(self, text: str, *, start: bool) -> list[int]:
        """With `start`, the ids begin with the start token, if the file asks for one."""
        return self.ask("/tokenize", content=text, add_special=start, parse_special=True)["tokens"]

    def likeliest(self, ids: list[int], count: int, end_token: int) -> dict[int, float]:
        """The next token's log-probabilities, the best first.

        The server is made to write the end token, since it fails on a token that is half a character.
        """
        settings = {"temperature": 0, "logit_bias": [[end_token, 1e4]], "cache_prompt": True}
        reply = self.ask("/completion", prompt=ids, n_predict=1, n_probs=count, **settings)
        top_logprobs = reply["completion_probabilities"][0]["top_logprobs"]
        return {token["id"]: token["logprob"] for token in top_logprobs}


@contextmanager
def serving(path: Path, *options: str, slots: int = 1) -> Iterator[Server]:
    """Start a server that listens on loopback only, and that requires a random key."""
    port, key = programs.free_port(), secrets.token_hex()
    command = [programs.find("llama-server"), "-m", path, *options, "-np", str(slots), "--no-warmup"]
    command += ["--host", programs.HOST, "--port", str(port)]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    server = Server(port, key)
    with programs.started(command, environment | {"LLAMA_API_KEY": key}, server, "/health"):
        yield server
