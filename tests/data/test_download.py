import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from gptlab.config.compose import TRAIN, compose
from gptlab.data.text.prepare import prepare
from gptlab.errors import UserError
from tests.support import sample_text

CONTENT = sample_text(seed=9).encode()
SHA256 = hashlib.sha256(CONTENT).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        self.send_response(404 if self.path == "/missing" else 200)
        self.send_header("Content-Length", str(len(CONTENT)))
        self.end_headers()
        self.wfile.write(CONTENT[:100] if self.path == "/cut" else CONTENT)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("GPTLAB_CACHE", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def fetch(server, path, *words):
    url = f"data.url=http://127.0.0.1:{server.server_port}{path}"
    return prepare(compose(TRAIN, ["data=shakespeare", url, *words]).config.data)


def test_shakespeare_names_char_rnns_file_and_its_hash():
    data = compose(TRAIN, ["data=shakespeare"]).config.data
    assert data.url.endswith("/karpathy/char-rnn/master/data/tinyshakespeare/input.txt")
    assert data.sha256 == "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"


def test_a_download_is_made_once_and_again_if_its_copy_is_damaged(server, tmp_path):
    for _ in range(2):
        facts = fetch(server, "/input.txt", f"data.sha256={SHA256}").facts
    assert facts.train_tokens + facts.val_tokens == len(CONTENT.decode())
    assert server.requests == 1
    next((tmp_path / "downloads").iterdir()).write_bytes(b"damaged")
    assert fetch(server, "/input.txt", f"data.sha256={SHA256}").facts == facts


@pytest.mark.parametrize(
    ("path", "cause"), [("/other", SHA256), ("/missing", "Not Found"), ("/cut", "Incomplete")]
)
def test_a_bad_download_is_refused_and_not_kept(server, tmp_path, path, cause):
    with pytest.raises(UserError, match=f"{cause}.*data.path"):
        fetch(server, path)
    assert not list((tmp_path / "downloads").iterdir())


def test_a_path_replaces_the_download(server, text_file):
    assert fetch(server, "/input.txt", f"data.path={text_file}").facts.documents == 1
    assert server.requests == 0
