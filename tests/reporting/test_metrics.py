"""A task's metrics reach every view through the run's record alone."""

import json
import shutil

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from gptlab.reporting.pages import run_page
from gptlab.reporting.results import print_summary, sweep_lines
from gptlab.reporting.verdict import print_comparison, verdict_lines
from gptlab.runs.folder import RunFolder
from gptlab.runs.metrics import METRIC, Floor, Metric
from gptlab.runs.reading import Damage, RunView
from gptlab.runs.sweep_table import gather_rows, record_job
from gptlab.tasks.dpo import DPO
from gptlab.training.loggers import Dashboard
from tests.support import ROOT, read_json, read_rows

OLD_DPO_RUN = ROOT / "tests/fixtures/format-2-dpo/run"
RHYME = Metric("rhyme", "rhyme rate", higher_is_better=True)

pytestmark = pytest.mark.usefixtures("quick_plots")


def run_with(folder, metrics, value=0.75):
    """A finished run of a task that no process has registered."""
    shutil.copytree(OLD_DPO_RUN, folder)
    changes = {"run.json": {"metrics": metrics}, "summary.json": {"status": "finished", "val_rhyme": value}}
    for name, change in changes.items():
        (folder / name).write_text(json.dumps(read_json(folder / name) | change), encoding="utf-8")
    rows = [row | {"train_rhyme": 0.5, "val_rhyme": value} for row in read_rows(folder)]
    (folder / "metrics.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    return RunFolder(folder)


def tags_of(run):
    record = run.record()
    Dashboard(run, record.settled, (), gpu=False, metrics=record.metrics).finalize("success")
    return set(EventAccumulator(str(run.tensorboard)).Reload().PluginTagToContent("scalars"))


def plots_of(page):
    return {name for section in page.sections for name in section.plots}


def test_a_name_a_label_and_a_direction_reach_every_view(tmp_path, capsys):
    run = run_with(tmp_path / "0", [METRIC.dump(RHYME)])
    assert {"task/rhyme/train", "task/rhyme/val"} <= tags_of(run)
    page = run_page(RunView.of(run, Damage()))
    assert page.tiles[0] == ("rhyme rate", "0.75", "") and "rhyme-rate" in plots_of(page)
    print_summary(run.stored_summary() | {"run": str(run.path)})
    print_comparison({"rhyme": 0.25}, [RHYME], with_base=False)
    printed = capsys.readouterr().out
    assert "rhyme rate 0.75" in printed and "rhyme rate 0.25" in printed and "margin" not in printed
    record_job(run.path, [], 0, "")
    headings, (cells,) = sweep_lines(tmp_path, gather_rows(tmp_path))
    assert cells[headings.index("rhyme rate")] == "0.75"


def test_a_preference_run_that_stored_no_metrics_keeps_its_tags_and_plots(tmp_path):
    run = RunFolder(shutil.copytree(OLD_DPO_RUN, tmp_path / "run"))
    assert "metrics" not in read_json(run.path / "run.json")
    assert run.record().metrics == DPO.metrics == tuple(Damage().metrics(run))
    names = ("accuracy", "margin", "chosen_reward", "rejected_reward", "chosen_gain")
    assert {f"preference/{name}/{side}" for name in names for side in ("train", "val")} <= tags_of(run)
    assert {"preference-accuracy", "margin", "rewards"} <= plots_of(run_page(RunView.of(run, Damage())))
    assert RunFolder(ROOT / "tests/fixtures/format-1-lora/run").record().metrics == ()


@pytest.mark.parametrize(
    ("value", "finding", "step"),
    [(0.9, "90% of the held-out rows rhyme.", "Try it"), (0.2, "Only 20% rhyme.", "Add poems.")],
)
def test_a_metric_can_give_the_verdict_and_its_own_advice(value, finding, step):
    floor = Floor(0.5, "Only $value rhyme.", "Add poems.")
    metric = Metric("rhyme", "rhyme", is_share=True, verdict="$value of the $rows rhyme.", floor=floor)
    summary = {"run": "a", "forgetting": 0.1, "verdict": {"memorized": False}, "val_rhyme": value}
    lines = verdict_lines(summary, [metric])
    assert lines["verdict"] == finding and lines["next step"].startswith(step)


@pytest.mark.parametrize("metrics", [3, [3], [{"name": "a"}], [{"name": "a", "label": "b", "chart": 1}]])
def test_damaged_metrics_are_named_and_left_out(tmp_path, metrics):
    damage = Damage()
    assert (
        run_page(RunView.of(run_with(tmp_path / "run", metrics), damage)).tiles[0].label == "validation loss"
    )
    assert "run.json has a wrong value for metrics" in str(damage)
