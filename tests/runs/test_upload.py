import json
import shutil
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from moto.server import ThreadedMotoServer

from gptlab import finetune, train
from gptlab.benchmarks.faults import outcome
from gptlab.runs import remote
from gptlab.runs.folder import RunFolder
from gptlab.runs.index import CheckpointIndex
from gptlab.runs.remote import Remote, Uploader
from gptlab.urls import redact, scrub
from tests.hf.support import QUICK, write_pairs
from tests.support import ROOT, TINY, At, read_json, saved_steps, signal_at

KEY, SECRET, TOKEN = "dummy-key-id", "dummy/secret+value", "dummy-session-token"
SAVES = ("checkpoint.every_steps=2", "model.dropout=0.1")


@pytest.fixture(autouse=True)
def _quick_retries(monkeypatch):
    monkeypatch.setattr(remote, "FIRST_RETRY_SECONDS", 0.01)


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    """The URL of a bucket on loopback, with a `{}` for the folder."""
    import s3fs

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint, nowhere = (
        f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        tmp_path_factory.mktemp("aws") / "none",
    )
    environment = {
        **{
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_DEFAULT_REGION": "us-east-1",
        },
        **{"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy", "NO_PROXY": "127.0.0.1"},
        **{
            "AWS_CONFIG_FILE": str(nowhere),
            "AWS_SHARED_CREDENTIALS_FILE": str(nowhere),
            "no_proxy": "127.0.0.1",
        },
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        s3fs.S3FileSystem(endpoint_url=endpoint).mkdir("runs")
        yield f"s3://{KEY}:{SECRET}@runs/{{}}?endpoint_url={endpoint}&token={TOKEN}"
    server.stop()


@pytest.fixture
def outage(monkeypatch):
    """Every upload fails until this is set."""
    put, over = Remote.put, threading.Event()

    def failing(self, *arguments):
        if not over.is_set():
            raise ConnectionError("the network is down")
        put(self, *arguments)

    monkeypatch.setattr(Remote, "put", failing)
    return over


@pytest.fixture
def role(bucket, monkeypatch):
    """The mock answers as S3 does to a role without ListBucket. A test can take more rights away."""
    from aiobotocore.client import AioBaseClient
    from botocore.exceptions import ClientError

    call = AioBaseClient._make_api_call
    role = SimpleNamespace(denied={"ListObjectsV2"}, unreadable=set(), code="AccessDenied")

    async def checked(client, operation, arguments):
        code = "403" if operation == "HeadObject" else role.code  # the answer to a HEAD has no body
        refusal = ClientError({"Error": {"Code": code, "Message": code}}, operation)
        hidden = operation in ("HeadObject", "GetObject") and arguments["Key"] in role.unreadable
        if operation in role.denied or hidden or role.code != "AccessDenied":
            raise refusal
        try:
            return await call(client, operation, arguments)
        except ClientError as error:
            raise refusal if error.response["Error"]["Code"] in ("404", "NoSuchKey") else error from None

    monkeypatch.setattr(AioBaseClient, "_make_api_call", checked)
    return role


def stored_run(folder, kind="format-1", **record):
    """A run that needs no training, with these changes to its `run.json`."""
    run = RunFolder(shutil.copytree(ROOT / "tests/fixtures" / kind / "run", folder))
    (folder / "run.json").write_text(json.dumps(run.record().to_dict() | record), encoding="utf-8")
    return run


def send(run, target):
    uploader = Uploader(run, Remote(str(target), "checkpoint.upload"), CheckpointIndex(run.checkpoints))
    return uploader.finish()


def fetch(source, folder):
    folder.mkdir(exist_ok=True)
    store = Remote(str(source), "resume")
    store.download(RunFolder(folder), store.record(), store.entries())
    return RunFolder(folder)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def _leaks(folder, printed):
    everything = [path.read_bytes() for path in folder.rglob("*") if path.is_file()] + [printed.encode()]
    return [secret for secret in (KEY, SECRET, TOKEN) if any(secret.encode() in text for text in everything)]


@pytest.mark.slow
def test_a_run_goes_on_from_its_upload_on_a_new_machine(
    bucket, fit_with, run_train, tmp_path, monkeypatch, capsys
):
    url = bucket.format("a")
    assert fit_with(signal_at(3), *SAVES, f"checkpoint.upload={url}")["uploaded"]
    assert not _leaks(tmp_path, "")
    shutil.rmtree(tmp_path / "run")
    monkeypatch.setenv("GPTLAB_CACHE", str(tmp_path / "new cache"))
    assert train.main([f"resume={url}", f"out={tmp_path / 'new'}", "json=true"]) == 0
    assert outcome(RunFolder(tmp_path / "new")) == outcome(RunFolder(Path(run_train(*SAVES)["run"])))
    assert not _leaks(tmp_path, "".join(capsys.readouterr()))
    store, folder = Remote(url, "resume")._locate("checkpoints")
    assert [Path(name).name for name in store.ls(folder)] == [
        "index.json",
        "step-00000004.ckpt",
        "step-00000006.ckpt",
    ]


def test_a_job_script_finds_its_run_in_the_store(fit_with, tmp_path, text_file, capsys):
    words = [*TINY, f"data.path={text_file}", "resume=auto", f"checkpoint.upload={tmp_path / 'store'}"]
    fit_with(signal_at(3), *words)
    assert train.main([*words, f"out={tmp_path / 'new'}"]) == 0
    assert "resuming after step 3" in capsys.readouterr().out


def test_a_missing_run_or_bucket_is_one_message_without_credentials(bucket, run_train, tmp_path, capsys):
    assert train.main([f"resume={bucket.format('nothing')}", f"out={tmp_path / 'new'}"]) == 2
    run_train(f"checkpoint.upload={bucket.format('a').replace('@runs', '@absent')}")
    printed = "".join(capsys.readouterr())
    assert "There is no run at s3://runs/nothing" in printed and "Cannot upload to s3://absent/a" in printed
    assert not _leaks(tmp_path, printed) and not (tmp_path / "new").exists()


def test_an_outage_is_reported_once_and_made_up_for(fit_with, tmp_path, outage, caplog):
    def end_it(_):
        deadline = time.monotonic() + 60
        while "Cannot upload" not in caplog.text and time.monotonic() < deadline:
            time.sleep(0.01)
        outage.set()

    assert fit_with(At([6], end_it), *SAVES, f"checkpoint.upload={tmp_path / 'store'}")["uploaded"]
    assert caplog.text.count("the network is down") == 1 and "works again" in caplog.text
    assert saved_steps(tmp_path / "store") == [4, 6]


@pytest.mark.slow
def test_an_outage_to_the_end_costs_nothing_and_a_resume_uploads_the_rest(
    run_train, tmp_path, outage, capsys
):
    summary = run_train(*SAVES, f"checkpoint.upload={tmp_path / 'store'}")
    assert summary["status"] == "finished" and "is not up to date" in capsys.readouterr().err
    outage.set()
    assert train.main([f"resume={summary['run']}"]) == 0 and saved_steps(tmp_path / "store") == [4, 6]


def test_a_store_that_hangs_never_stalls_training(fit_with, tmp_path, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(Remote, "put", lambda *_: release.wait())
    monkeypatch.setattr(remote, "PATIENCE_SECONDS", 0)
    summary = fit_with(At([], None), *SAVES, f"checkpoint.upload={tmp_path / 'store'}")
    release.set()
    assert (summary["status"], summary["saved_step"], summary["uploaded"]) == ("finished", 6, False)


def test_another_runs_upload_is_never_overwritten(run_train, tmp_path, capsys):
    first, second = (run_train(f"checkpoint.upload={tmp_path / 'store'}", f"train.seed={n}") for n in (1, 2))
    assert read_json(tmp_path / "store/summary.json")["val_loss"] == first["val_loss"]
    (other,) = (tmp_path / "store").glob("*/summary.json")
    assert (
        read_json(other)["val_loss"] == second["val_loss"] and "holds another run" in capsys.readouterr().err
    )


@pytest.mark.slow
def test_a_fine_tune_of_a_run_goes_on_from_its_upload_alone(run_train, tmp_path, monkeypatch):
    source, store = run_train("data.tokenizer=bpe", "train.seq_len=128")["run"], tmp_path / "store"
    words = [*QUICK, f"base={source}", f"data.path={write_pairs(tmp_path / 'pairs.jsonl')}"]
    put, sent = Remote.put, []
    monkeypatch.setattr(
        Remote, "put", lambda self, name, content: sent.append(name) or put(self, name, content)
    )
    assert finetune.main([*words, f"out={tmp_path / 'tuned'}", f"checkpoint.upload={store}"]) == 0
    base = contents(tmp_path / "tuned/base")
    shutil.rmtree(source)
    shutil.rmtree(tmp_path / "tuned")
    monkeypatch.setenv("GPTLAB_CACHE", str(tmp_path / "new cache"))
    again = [f"resume=file://{store.as_posix()}", f"out={tmp_path / 'new'}", "train.max_steps=6"]
    assert finetune.main(again) == 0
    assert saved_steps(store)[-1] == 6 and contents(tmp_path / "new/base") == base
    fixed = [name for name in sent if name.startswith(("base/", "tokenizer/"))]
    assert {"base/model.safetensors", "tokenizer/tokenizer.json"} <= set(fixed)
    assert len(fixed) == len(set(fixed)) and sent.index(fixed[-1]) < sent.index("run.json")


def test_an_upload_of_the_first_release_goes_on_in_its_place(tmp_path):
    store = stored_run(tmp_path / "store").path
    (store / ".gptlab").unlink()
    words = [f"out={tmp_path / 'new'}", f"data.path={ROOT / 'tests/fixtures/format-1/text.txt'}"]
    assert train.main([f"resume=file://{store.as_posix()}", *words]) == 0
    assert read_json(store / "summary.json")["status"] == "finished"


@pytest.mark.parametrize("name", ["../escaped", "base/../../escaped", "/escaped", "base/..\\x", "notes.py"])
def test_a_store_cannot_name_a_file_outside_the_base_and_the_tokenizer(tmp_path, name):
    assert send(stored_run(tmp_path / "run", "format-1-lora"), tmp_path / "store")
    listing = tmp_path / "store/upload.json"
    listing.write_text(json.dumps(read_json(listing) | {"files": {name: "0"}}), encoding="utf-8")
    with pytest.raises(ValueError, match="outside"):
        fetch(tmp_path / "store", tmp_path / "new")
    assert not list((tmp_path / "new").iterdir())


def test_a_download_that_fails_leaves_nothing_and_can_be_repeated(tmp_path):
    run = stored_run(tmp_path / "run", "format-1-lora")
    assert send(run, tmp_path / "store")
    (tmp_path / "store/tokenizer/tokenizer.json").write_bytes(b"{")
    with pytest.raises(ValueError, match="damaged"):
        fetch(tmp_path / "store", tmp_path / "new")
    assert not list((tmp_path / "new").iterdir())
    shutil.copy(run.tokenizer / "tokenizer.json", tmp_path / "store/tokenizer")
    assert contents(fetch(tmp_path / "store", tmp_path / "new").tokenizer) == contents(run.tokenizer)


@pytest.mark.parametrize("name", ["samples.jsonl", "tokenizer/tokenizer.json", "config.yaml"])
def test_a_download_never_replaces_the_users_files(tmp_path, name, capsys):
    assert send(stored_run(tmp_path / "run", "format-1-lora"), tmp_path / "store")
    mine = tmp_path / "mine" / name
    mine.parent.mkdir(parents=True)
    mine.write_bytes(b"mine")
    assert finetune.main([f"resume={(tmp_path / 'store').as_uri()}", f"out={tmp_path / 'mine'}"]) == 2
    assert mine.read_bytes() == b"mine" and "Give another folder as out" in capsys.readouterr().err


@pytest.mark.parametrize(
    "name", ["config.yaml", "summary.json", "run.json", "upload.json", "checkpoints/a.pt", "tokenizer/a.json"]
)
def test_an_upload_leaves_the_users_files_alone(tmp_path, name):
    run, mine = stored_run(tmp_path / "run", "format-1-lora", id="ours"), tmp_path / "mine"
    (mine / name).parent.mkdir(parents=True)
    (mine / name).write_bytes(b"{}")
    assert send(run, mine) and saved_steps(mine / "ours") == [4, 5]
    assert {path: data for path, data in contents(mine).items() if path.parts[0] != "ours"} == {
        Path(name): b"{}"
    }
    assert Remote(str(mine), "checkpoint.upload").holds("ours")


def test_the_users_tokenizer_beside_a_pretraining_run_is_not_uploaded(tmp_path):
    run = stored_run(tmp_path / "run")
    run.tokenizer.mkdir()
    (run.tokenizer / "mine.json").touch()
    assert send(run, tmp_path / "store") and not (tmp_path / "store/tokenizer").exists()


def test_an_upload_to_the_runs_own_folder_touches_nothing(tmp_path, caplog):
    run = stored_run(tmp_path / "run")
    before = contents(run.path), run.metrics.stat().st_ino
    assert send(run, tmp_path / "run/checkpoints/..") and "own folder" in caplog.text
    assert (contents(run.path), run.metrics.stat().st_ino) == before


def test_an_upload_that_never_became_a_run_does_not_block_its_place(tmp_path):
    assert send(stored_run(tmp_path / "first", "format-1-lora", id="first"), tmp_path / "store")
    (tmp_path / "store/run.json").unlink()
    (tmp_path / "store/checkpoints/index.json").unlink()
    assert send(stored_run(tmp_path / "second", "format-1-lora", id="second"), tmp_path / "store")
    assert read_json(tmp_path / "store/run.json")["id"] == "second"


def test_a_runs_id_cannot_lead_out_of_the_target(tmp_path):
    assert send(stored_run(tmp_path / "first"), tmp_path / "store")
    assert not send(stored_run(tmp_path / "second", id="../escaped"), tmp_path / "store")
    assert not (tmp_path / "escaped").exists()


def test_a_target_holds_only_the_runs_that_it_answers_for(tmp_path, monkeypatch):
    store, release = Remote(str(tmp_path / "store"), "checkpoint.upload"), threading.Event()
    assert not store.holds("ours") and not (tmp_path / "store").exists()
    assert send(stored_run(tmp_path / "run", id="ours"), tmp_path / "store")
    assert store.holds("ours") and not store.holds("theirs")
    monkeypatch.setattr(Remote, "record", lambda _: release.wait(60) and {"id": "ours"})
    monkeypatch.setattr(remote, "HOLDS_SECONDS", 0.01)
    assert not store.holds("ours")
    release.set()


@pytest.mark.slow
def test_a_role_that_may_only_get_and_put_uploads_and_resumes(
    bucket, role, fit_with, tmp_path, text_file, capsys
):
    role.denied |= {"DeleteObject", "DeleteObjects"}
    url = bucket.format("role")
    words = [*TINY, *SAVES, f"data.path={text_file}", "resume=auto", f"checkpoint.upload={url}"]
    assert fit_with(signal_at(3), *words)["uploaded"]
    assert train.main([*words, f"out={tmp_path / 'second'}"]) == 0
    assert train.main([f"resume={url}", f"out={tmp_path / 'third'}"]) == 0
    printed = capsys.readouterr()
    assert "resuming after step 3" in printed.out and "Cannot" not in printed.err
    assert saved_steps(tmp_path / "third") == [4, 6]


@pytest.mark.parametrize("where", ["a folder", "a bucket that cannot be listed"])
def test_a_sharded_checkpoint_goes_there_and_back_and_is_removed(bucket, role, tmp_path, where):
    run, name = stored_run(tmp_path / "run", "format-1-sharded"), "checkpoints/step-00000005.shards"
    target = str(tmp_path / "store") if where == "a folder" else bucket.format("shards")
    assert send(run, target)
    assert contents(fetch(target, tmp_path / "new").path / name) == contents(run.path / name)
    store = Remote(target, "checkpoint.upload")
    store.remove(name)
    assert not store.has(name) and not store.has(f"{name}/rest.ckpt")


@pytest.mark.parametrize("refused", ["every read", "the other run's files"])
def test_a_refused_read_never_costs_another_run(bucket, role, tmp_path, caplog, refused):
    place = f"refused-{len(refused)}"
    url, first = bucket.format(place), stored_run(tmp_path / "first", id="first")
    assert send(first, url)
    if refused == "every read":
        role.denied |= {"HeadObject", "GetObject"}
    else:  # as when they are encrypted with another key
        names = ["upload.json", *(path.as_posix() for path in contents(first.path))]
        role.unreadable = {f"{place}/{name}" for name in names}
    assert not send(stored_run(tmp_path / "second", "format-1-lora", id="second"), url)
    assert "may not read" in caplog.text
    role.denied, role.unreadable = set(), set()
    back = fetch(url, tmp_path / "back")
    assert back.record().id == "first" and back.metrics.read_bytes() == first.metrics.read_bytes()


@pytest.mark.parametrize(
    ("code", "cause"), [("InvalidAccessKeyId", "InvalidAccessKeyId"), ("AccessDenied", "may not read")]
)
def test_wrong_credentials_are_not_taken_for_a_missing_run(bucket, role, tmp_path, capsys, code, cause):
    role.code = code
    assert train.main([f"resume={bucket.format('nothing')}", f"out={tmp_path / 'new'}"]) == 2
    message = capsys.readouterr().err
    assert cause in message and "Check the URL, credentials" in message


def test_an_unknown_protocol_is_refused_before_training(capsys):
    assert train.main([*TINY, "checkpoint.upload=s4://me:hunter2@bucket/a"]) == 2
    assert "checkpoint.upload=s4://bucket/a has an unknown protocol" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://key:a/b+c@bucket/run", "s3://bucket/run"),
        ("sftp://me:p@ss@host/run", "sftp://host/run"),
        ("az://box/run?sig=abc&account_name=me", "az://box/run?account_name=me"),
        ("s3://bucket/a?endpoint_url=http://me:pw@host", "s3://bucket/a?endpoint_url=http://host"),
        ("s3://bucket/me@home/run", "s3://bucket/me@home/run"),
        ("folder/a:b@c", "folder/a:b@c"),
    ],
)
def test_a_url_is_shown_without_its_credentials(url, shown):
    assert redact({"keys": [f"upload='{url}'"]}) == {"keys": [f"upload='{shown}'"]}


def test_a_credential_that_a_library_quotes_is_hidden():
    assert scrub("bad signature for a/secret", "s3://some-key:a%2Fsecret@bucket") == "bad signature for ***"


@pytest.mark.slow
@pytest.mark.usefixtures("forked_children")
def test_a_sweep_uploads_each_job_apart_stores_no_credentials_and_can_go_on(
    bucket, text_file, tmp_path, capfd
):
    words = [
        *TINY,
        f"data.path={text_file}",
        f"out={tmp_path}",
        f"checkpoint.upload={bucket.format('sweep')}",
    ]
    assert train.main(["-m", *words, "resume=auto", "train.seed=1,2"]) == 0
    assert not _leaks(tmp_path, "".join(capfd.readouterr()))
    assert Remote(bucket.format("sweep/1"), "resume").record()["settled"]["train"]["seed"] == 2
    assert train.main(["-m", *words, "resume=auto", "train.seed=1,2"]) == 0
    assert capfd.readouterr().out.count("already finished") == 2
