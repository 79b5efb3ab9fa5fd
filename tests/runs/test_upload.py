import shutil
import threading
import time
from pathlib import Path

import pytest
from moto.server import ThreadedMotoServer

from gptlab import train
from gptlab.benchmarks.faults import outcome
from gptlab.runs import upload
from gptlab.runs.folder import RunFolder
from gptlab.runs.remote import Remote
from gptlab.urls import redact, scrub
from tests.support import TINY, At, read_json, saved_steps, signal_at

KEY, SECRET, TOKEN = "dummy-key-id", "dummy/secret+value", "dummy-session-token"
SAVES = ("checkpoint.every_steps=2", "model.dropout=0.1")


@pytest.fixture(autouse=True)
def _quick_retries(monkeypatch):
    monkeypatch.setattr(upload, "FIRST_RETRY_SECONDS", 0.01)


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


def _leaks(folder, printed):
    everything = [path.read_bytes() for path in folder.rglob("*") if path.is_file()] + [printed.encode()]
    return [secret for secret in (KEY, SECRET, TOKEN) if any(secret.encode() in text for text in everything)]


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
        while "Cannot upload" not in caplog.text:
            time.sleep(0.01)
        outage.set()

    assert fit_with(At([6], end_it), *SAVES, f"checkpoint.upload={tmp_path / 'store'}")["uploaded"]
    assert caplog.text.count("the network is down") == 1 and "works again" in caplog.text
    assert saved_steps(tmp_path / "store") == [4, 6]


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
    monkeypatch.setattr(upload, "PATIENCE_SECONDS", 0)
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
