"""A private Ollama with a separate port and model store, so that the user's Ollama is never touched."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gptlab.exporting import programs


class Server(programs.Client):
    def __init__(self, home: str) -> None:
        port = programs.free_port()
        super().__init__(port)
        self.program = programs.find("ollama")
        self.environment = {
            name: value for name, value in os.environ.items() if not name.startswith("OLLAMA_")
        }
        self.environment |= dict.fromkeys(("HOME", "USERPROFILE"), home)  # Ollama writes a key pair there
        self.environment |= {
            "OLLAMA_HOST": f"{programs.HOST}:{port}",
            "OLLAMA_MODELS": str(Path(home, "models")),
            "OLLAMA_NO_CLOUD": "1",  # or it would ask ollama.com for news
        }

    def create(self, name: str, modelfile: Path) -> None:
        programs.run([self.program, "create", name, "-f", modelfile], self.environment)


@contextmanager
def serving(parent: Path) -> Iterator[Server]:
    """Start Ollama. It copies each model into its store, which is a temporary folder in `parent`."""
    with tempfile.TemporaryDirectory(
        prefix="ollama-", dir=parent.absolute(), ignore_cleanup_errors=True
    ) as home:
        server = Server(home)
        with programs.started([server.program, "serve"], server.environment, server, "/api/version"):
            yield server
