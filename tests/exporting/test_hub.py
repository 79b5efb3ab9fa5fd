"""`push=`, through the real client, to a local mock of the Hub."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import pytest


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        name, repositories = (
            self.path.removeprefix("/api/models/").partition("?")[0],
            self.server.repositories,
        )
        if self.headers["Authorization"] != "Bearer hf_good":
            self.reply({"error": "Invalid token"}, 401)
        elif self.path == "/api/whoami-v2":
            self.reply({"name": "me"})
        elif name in repositories:
            self.reply({"id": name, "private": repositories[name]["private"]})
        else:
            self.reply({"error": "Not found"}, 404)

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        first, *lines = map(json.loads, body.splitlines())
        if self.path == "/api/repos/create":
            name = f"{first['organization']}/{first['name']}"
            private = first.get("private") or first.get("visibility") == "private"
            self.server.repositories.setdefault(name, {"private": private, "files": {}})
            self.reply({"url": f"{self.server.url}/{name}"})
        elif "/preupload/" in self.path:
            self.reply(
                {"files": [own | {"uploadMode": "regular", "shouldIgnore": False} for own in first["files"]]}
            )
        elif "/commit/" in self.path and self.server.refuses:
            self.reply({"error": "Storage is full"}, 403)
        elif "/commit/" in self.path:
            name = self.path.removeprefix("/api/models/").partition("/commit/")[0]
            files = {own["value"]["path"]: base64.b64decode(own["value"]["content"]) for own in lines}
            self.server.repositories[name]["files"] |= files
            self.reply({"commitUrl": f"{self.server.url}/{name}/commit/0", "commitOid": "0"})
        else:
            self.reply({})

    def reply(self, content, status=200):
        self.send_response(status)
        self.send_header("X-Error-Code", "RepoNotFound" * (status == 404))
        self.send_header("Content-Length", len(body := json.dumps(content).encode()))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url, server.repositories, server.refuses = f"http://127.0.0.1:{server.server_port}", {}, False
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "hf_good")
        yield server
        server.shutdown()


def test_any_export_is_uploaded_whole_with_its_card_and_privately(hub, run_finetune, run_export, tmp_path):
    run = run_finetune()["run"]
    for form in ("hf", "adapter", "gguf", "gguf_adapter", "ollama"):
        result = run_export(run, f"format={form}", f"to={tmp_path / form}", f"push=me/{form}", "check=false")
        stored, to = hub.repositories[f"me/{form}"], Path(result["to"])
        card = stored["files"].pop("README.md").decode()
        written = {own.name: own.read_bytes() for own in (to.iterdir() if to.is_dir() else [to])}
        assert stored["files"] == {name: own for name, own in written.items() if name != "README.md"}
        assert stored["private"] and result["url"] == f"{hub.url}/me/{form}"
        assert "fine-tuned (lora)" in card and str(tmp_path.parent) not in card


def test_a_public_repository_takes_an_upload_only_when_that_is_asked_for(
    hub, trained_run, run_export, tmp_path
):
    run_export(trained_run, "push=me/open", "public=true")
    assert not hub.repositories["me/open"]["private"]
    assert "exists and is public" in run_export(
        trained_run, "push=me/open", f"to={tmp_path / 'again'}", status=2
    )


def test_a_wrong_token_costs_no_work_and_a_failed_upload_loses_none(
    hub, trained_run, run_export, tmp_path, monkeypatch
):
    monkeypatch.setenv("HF_TOKEN", "hf_bad")
    assert "hf auth login" in run_export(trained_run, "push=me/a", status=2) and not list(tmp_path.iterdir())
    monkeypatch.setenv("HF_TOKEN", "hf_good")
    hub.refuses = True
    assert f"hf upload me/a {tmp_path / 'export'} --private" in run_export(trained_run, "push=me/a", status=2)
    assert (tmp_path / "export/model.safetensors").exists()
