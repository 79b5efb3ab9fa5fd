"""`push=`, through the real client, to a local mock of the Hub."""

import base64
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import pytest

from gptlab.exporting.hub import MANIFEST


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
        elif "/tree/" in name:
            files = repositories[name.partition("/tree/")[0]]["files"]
            self.reply([{"type": "file", "path": path, "size": 1, "oid": "0"} for path in files])
        elif "/resolve/main/" in name:
            repository, _, path = name[1:].partition("/resolve/main/")
            self.reply(repositories[repository]["files"][path])
        elif name in repositories:
            self.reply({"id": name, "private": repositories[name]["private"]})
        else:
            self.reply({"error": "Not found"}, 404)

    do_HEAD = do_GET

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
                {
                    "files": [
                        file | {"uploadMode": "regular", "shouldIgnore": False} for file in first["files"]
                    ]
                }
            )
        elif "/commit/" in self.path and self.server.refuses:
            self.reply({"error": "Storage is full"}, 403)
        elif "/commit/" in self.path:
            name = self.path.removeprefix("/api/models/").partition("/commit/")[0]
            files = self.server.repositories[name]["files"]
            for line in lines:
                if line["key"] == "deletedFile":
                    del files[line["value"]["path"]]
                else:
                    files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            self.server.commits += 1
            self.reply({"commitUrl": f"{self.server.url}/{name}/commit/0", "commitOid": "0"})
        else:
            self.reply({})

    def reply(self, content, status=200):
        self.send_response(status)
        if status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", "0" * 40)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url, server.repositories, server.refuses = f"http://127.0.0.1:{server.server_port}", {}, False
        server.commits = 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
        downloads = server.url + "/{repo_id}/resolve/{revision}/{filename}"  # fixed when it was imported
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", downloads)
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
        written = {name: ((to if to.is_dir() else to.parent) / name).read_bytes() for name in result["files"]}
        assert json.loads(stored["files"].pop(MANIFEST))["files"] == sorted({*written, "README.md"})
        assert stored["files"] == {name: data for name, data in written.items() if name != "README.md"}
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


@pytest.mark.parametrize("with_manifest", [True, False])
def test_a_second_upload_removes_the_earlier_export_and_keeps_the_users_files(
    hub, run_finetune, run_export, tmp_path, with_manifest
):
    def push(form, to):
        return run_export(run, f"format={form}", f"to={tmp_path / to}", "push=me/a", "check=false")["files"]

    run, users = run_finetune()["run"], {"LICENSE": b"Mine", "mine.gguf": b"GGUF", "docs/config.json": b"{}"}
    push("adapter", "a")
    files = hub.repositories["me/a"]["files"]
    files |= users
    if not with_manifest:
        del files[MANIFEST]
    assert {*push("hf", "b"), *users, MANIFEST} == files.keys() and hub.commits == 2
    assert files["README.md"] == (tmp_path / "b/README.md").read_bytes()
    users["README.md"] = files["README.md"] = files["README.md"] + b"My notes."
    if not with_manifest:
        del files[MANIFEST]
    for name in ("c", "d"):
        assert {*push("gguf", name), *users, MANIFEST, "MODEL_CARD.md"} == files.keys()
    assert users.items() <= files.items()


@pytest.mark.parametrize("name", ["config.json", "adapter_config.json"])
def test_an_upload_never_replaces_a_model_of_the_users(hub, trained_run, run_export, tmp_path, name):
    hub.repositories["me/a"] = {"private": True, "files": {name: b"{}"}}
    assert "another name in push=" in run_export(trained_run, "push=me/a", status=2) and not hub.commits
    assert run_export(trained_run, "push=me/b", f"to={tmp_path / 'again'}")["url"] == f"{hub.url}/me/b"


def test_a_shared_system_prompt_is_shown_before_a_public_upload(hub, run_finetune, run_export):
    run = run_finetune("finetune.system=The code is 1234.")["run"]
    printed = run_export(run, "push=me/a", "public=true")["printed"]
    assert printed.index("| The code is 1234.") < printed.index("Uploading")
    assert b"The code is 1234." in hub.repositories["me/a"]["files"]["README.md"]
