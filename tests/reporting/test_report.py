import base64
import json
import shlex
import shutil
from html.parser import HTMLParser

import pytest

from gptlab import report, train
from gptlab.runs.folder import RunFolder
from gptlab.runs.sweep_table import record_job
from tests.support import TINY, read_json

HOSTILE = "<img src=x onerror=alert(1)> & $a_$"
PLOTS = {"loss-by-tokens", "loss-by-time", "learning-rate", "gradient-norm", "throughput", "memory", "time"}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.images, self.text, self.blocks, self.rows = set(), {}, "", [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        own = dict(attributes)
        assert "href" not in own and own.get("src", "data:").startswith("data:")  # so it opens offline
        if tag == "img":
            self.images[own["alt"].replace(" ", "-")] = base64.b64decode(own["src"].partition(",")[2])
        self.rows += [[]] * (tag == "tr")

    def handle_data(self, data):
        self.text += data
        if self.lasttag == "pre" and data.strip():
            self.blocks.append(data)
        if self.lasttag in ("td", "th") and data.strip():
            self.rows[-1].append(data)


def page_of(run, *words):
    assert report.main([f"run={run}", *words]) == 0
    return Page(run / "report.html")


@pytest.fixture
def run(trained_run, tmp_path):
    return shutil.copytree(trained_run, tmp_path / "copy")


def test_a_run_ends_with_a_page_whose_command_repeats_it(tmp_path, text_file):
    (tmp_path / "own/optim").mkdir(parents=True)
    (tmp_path / "own/optim/mine.yaml").write_text("name: adamw\nlr: 0.00123456789\n", encoding="utf-8")
    words = [*TINY, f"data.path={text_file}", "report=true", "train.sample_tokens=9", "train.val_every=3"]
    own = ["--config-dir", str(tmp_path / "own"), "optim=mine", "train.sample_prompt=The cat"]
    assert train.main([*words, *own, f"out={tmp_path / 'a'}"]) == 0
    page, summary = Page(tmp_path / "a/report.html"), read_json(tmp_path / "a/summary.json")
    assert page.images == {name: (tmp_path / f"a/plots/{name}.png").read_bytes() for name in PLOTS}
    assert all(png.startswith(b"\x89PNG") for png in page.images.values())
    *samples, command = page.blocks
    assert len(samples) == 2 and samples[-1] == summary["sample"]
    assert f"{summary['val_loss']:.4f}" in page.text
    assert ["gpu.accumulation", "1", "the passes that a step takes"] in page.rows
    assert train.main([*shlex.split(command)[3:], f"out={tmp_path / 'b'}"]) == 0
    assert read_json(tmp_path / "b/summary.json")["val_loss"] == summary["val_loss"]


def test_samples_and_names_stay_text(run, trained_run):
    (run / "samples.jsonl").write_text(
        json.dumps({"step": 60, "text": "</pre><script>alert(1)</script>"}) + "\n", encoding="utf-8"
    )
    page = page_of(run.rename(run.with_name(HOSTILE)), f"compare={trained_run}")
    assert "script" not in page.tags and "</pre><script>alert(1)</script>" in page.blocks
    assert HOSTILE in page.text and set(page.images) == PLOTS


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
