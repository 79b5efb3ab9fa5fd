import json
import shlex
import shutil

import pytest

from gptlab import report, train
from gptlab.errors import UserError
from gptlab.reporting.results import print_summary
from gptlab.runs.folder import RunFolder
from gptlab.runs.sweep_table import gather_rows, record_job, write_csv
from tests.reporting.support import HOSTILE, Page, page_of
from tests.support import TINY, read_json

PLOTS = {"loss-by-tokens", "loss-by-time", "learning-rate", "gradient-norm", "throughput", "memory", "time"}


@pytest.fixture
def run(trained_run, tmp_path):
    return shutil.copytree(trained_run, tmp_path / "copy")


@pytest.mark.slow
def test_a_run_ends_with_a_page_whose_command_repeats_it(tmp_path, text_file):
    (tmp_path / "conf/optim").mkdir(parents=True)
    (tmp_path / "conf/optim/mine.yaml").write_text("name: adamw\nlr: 0.00123456789\n", encoding="utf-8")
    words = [*TINY, f"data.path={text_file}", "report=true", "train.sample_tokens=9", "train.val_every=3"]
    with_file = ["--config-dir", str(tmp_path / "conf"), "optim=mine", "train.sample_prompt=The cat"]
    assert train.main([*words, *with_file, f"out={tmp_path / 'a'}"]) == 0
    page, summary = Page(tmp_path / "a/report.html"), read_json(tmp_path / "a/summary.json")
    assert page.images == {name: (tmp_path / f"a/plots/{name}.png").read_bytes() for name in PLOTS}
    assert all(png.startswith(b"\x89PNG") for png in page.images.values())
    *samples, command = page.blocks
    assert len(samples) == 2 and samples[-1] == summary["sample"]
    assert f"{summary['val_loss']:.4f}" in page.text
    assert ["gpu.accumulation", "1", "the micro-batches that a step takes"] in page.rows
    assert train.main([*shlex.split(command)[3:], f"out={tmp_path / 'b'}"]) == 0
    assert read_json(tmp_path / "b/summary.json")["val_loss"] == summary["val_loss"]


def test_samples_and_names_stay_text(run, trained_run):
    (run / "samples.jsonl").write_text(
        json.dumps({"step": 60, "text": "</pre><script>alert(1)</script>"}) + "\n", encoding="utf-8"
    )
    page = page_of(run.rename(run.with_name(HOSTILE)), f"compare={trained_run}")
    assert "script" not in page.tags and "</pre><script>alert(1)</script>" in page.blocks
    assert HOSTILE in page.text and set(page.images) == PLOTS


@pytest.mark.slow
def test_a_comparison_lists_the_settings_that_differ_and_no_others(run_train, tmp_path):
    a, b, c = (run_train(*words)["run"] for words in ([], ["train.clip=0.5"], ["train.seed=3"]))
    assert report.main([f"run={a}", f"compare={b},{c}", f"to={tmp_path / 'all.html'}"]) == 0
    rows = Page(tmp_path / "all.html").rows
    first = rows.index(["run-0", "run-1", "run-2"], 1)
    differing = rows[first + 1 : rows.index(["setting", "value", "why"])]
    assert differing == [["train.seed", "0", "0", "3"], ["train.clip", "1", "0.5", "1"]]
    assert {path.stem for path in (tmp_path / "all-plots").iterdir()} == PLOTS


def test_a_sweeps_job_is_compared_under_more_than_its_number(run, tmp_path):
    job = shutil.copytree(run, tmp_path / "sweep/0")
    assert [run.name, str(job.relative_to(tmp_path))] in page_of(run, f"compare={job}").rows


def test_a_run_that_goes_on_or_crashed_in_the_middle_of_a_row_has_a_page(run):
    (run / "summary.json").unlink()
    with (run / "metrics.jsonl").open("a", encoding="utf-8") as file:
        file.write('{"step": 70, "tok')
    with RunFolder(run).locked():
        assert "In progress" in page_of(run).text
    page = page_of(run)
    assert "Crashed" in page.text and set(page.images) == PLOTS
    (run / "metrics.jsonl").unlink()
    assert "No step has been logged" in page_of(run).text


def test_a_run_that_fails_ends_with_a_page_that_says_why(run_train, tmp_path):
    summary = run_train(
        "optim.lr=1e18", "optim.embedding_lr=1e18", "train.max_steps=30", "report=true", status=1
    )
    assert f"Failed: {summary['error']}" in Page(tmp_path / "run-0/report.html").text


def test_a_page_that_cannot_be_drawn_does_not_fail_the_run(run_train, monkeypatch, capsys):
    monkeypatch.setattr("gptlab.reporting.reports.run_page", lambda _: 1 / 0)
    assert run_train("report=true")["status"] == "finished"
    assert "The report was not written" in capsys.readouterr().err


def test_a_sweeps_page_plots_against_each_swept_key_and_lists_a_failed_job(run, tmp_path):
    (sweep := tmp_path / "sweep").mkdir()
    (sweep / "multirun.yaml").touch()
    for job, (size, name) in enumerate([(2, "muon"), (32, "muon"), (2, "adamw")]):
        shutil.copytree(run, sweep / str(job))
        record_job(sweep / str(job), [f"gpu.batch_size={size}", f"optim={name}"], 0, "")
    record_job(sweep / "3", ["gpu.batch_size=32", "optim=adamw"], 2, HOSTILE)
    page = page_of(sweep)
    wanted = {
        f"{what}-by-{key}" for what in ("speed", "memory", "loss") for key in ("gpu.batch_size", "optim")
    }
    assert wanted <= set(page.images) and "3 of 4 jobs finished" in page.text and HOSTILE in page.text


@pytest.mark.parametrize(
    ("word", "message"),
    [("compare=nowhere", "nowhere"), ("to=page.txt", "ends in .html"), ("run=null", "run")],
)
def test_a_mistake_gets_one_message(run, word, message, capsys):
    assert report.main([f"run={run}", word]) == 2
    errors = capsys.readouterr().err
    assert message in errors and len(errors.splitlines()) == 1


def spoil(path, how):
    content = path.read_text(encoding="utf-8")
    if how == "cut":
        content = content[: len(content) // 2]
    elif how == "version":
        content = '{"format_version": 1}'
    else:
        kept = {"format_version": 1, "status": "finished"}
        content = json.dumps(dict.fromkeys(json.loads(content), how) | kept)
    path.write_text(content, encoding="utf-8")


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("how", ["cut", "version", "text", [{"a": None}], ["not = an override"]])
@pytest.mark.parametrize("name", ["summary.json", "plan.json", "run.json"])
def test_a_damaged_file_is_named_and_the_rest_is_drawn(run, trained_run, name, how, capsys, quick_plots):
    spoil(run / name, how)
    capsys.readouterr()
    page = page_of(run) if how == "cut" else page_of(run, f"compare={trained_run}")
    (warning,) = capsys.readouterr().err.splitlines()
    assert set(page.images) == PLOTS and name in warning and warning.removeprefix("WARNING: ") in page.text


def test_rows_of_the_wrong_type_are_left_out(run, capsys, quick_plots):
    rows = [{"step": "x"}, {"step": 70, "val_loss": "low", "tokens": 10**400, "seconds": [], "text": 3}]
    for name in ("metrics.jsonl", "samples.jsonl"):
        with (run / name).open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    (run / "summary.json").unlink()
    assert set(page_of(run).images) == PLOTS
    (warning,) = capsys.readouterr().err.splitlines()
    assert "metrics.jsonl" in warning and "samples.jsonl" in warning


def test_a_sweep_lists_its_damaged_jobs_beside_the_others(run, tmp_path, capsys, quick_plots):
    (sweep := tmp_path / "sweep").mkdir()
    (sweep / "multirun.yaml").touch()
    for job in range(4):
        record_job(shutil.copytree(run, sweep / str(job)), [f"train.seed={job}"], 0, "")
    for name, how in (("0/summary.json", "version"), ("1/summary.json", "text"), ("3/job.json", "cut")):
        spoil(sweep / name, how)
    rows = gather_rows(sweep)
    assert [row["status"] for row in rows] == ["unknown", "finished", "finished", "finished"]
    assert rows[1]["val_loss"] is None and rows[2]["best"]
    assert "loss-by-train.seed" in page_of(sweep).images
    (warning,) = capsys.readouterr().err.splitlines()
    assert "job.json" in warning and warning.count("summary.json") == 2
    for _ in range(2):
        write_csv(sweep, rows)
    (sweep / "sweep.csv").write_bytes(b"my,own\n")
    with pytest.raises(UserError, match="never overwrites"):
        write_csv(sweep, rows)


def test_a_stored_summary_is_printed_as_far_as_it_goes(run, capsys, caplog):
    stored = read_json(run / "summary.json") | {"val_loss": "low", "time_split": 3}
    print_summary({key: value for key, value in stored.items() if key != "tokens"})
    printed = capsys.readouterr()
    assert "60 steps, ? tokens" in printed.out and "loss ?" in printed.out
    assert "wrong value for val_loss, time_split and lacks tokens" in printed.err + caplog.text


@pytest.mark.slow
def test_a_users_page_is_refused_and_a_users_plot_is_kept(run, capsys):
    (run / "report.html").write_bytes(b"<!doctype html>mine")
    assert report.main([f"run={run}"]) == 2 and "never overwrites" in capsys.readouterr().err
    assert (run / "report.html").read_bytes() == b"<!doctype html>mine" and not (run / "plots").exists()
    (run / "plots").mkdir()
    (run / "report.html").rename(run / "plots/memory.png")
    for _ in range(2):  # the second time, the other plots are known by their signature alone
        assert set(page_of(run).images) == PLOTS and "1 could not be saved" in capsys.readouterr().err
        (run / "report.html").unlink()
    assert (run / "plots/memory.png").read_bytes() == b"<!doctype html>mine"


def test_an_earlier_report_with_unsigned_plots_is_written_again(run, monkeypatch, capsys):
    for png in (b"first", b"second"):
        monkeypatch.setattr("gptlab.reporting.plots._png", lambda _, png=png: png)
        assert page_of(run).images["memory"] == (run / "plots/memory.png").read_bytes() == png
    assert not capsys.readouterr().err
