import re

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from tensorboard.util.tensor_util import make_ndarray

from gptlab.runs.folder import RunFolder
from gptlab.training.loggers import SAMPLE_TAG, TAGS, Dashboard
from tests.support import read_rows


def read(folder):
    return EventAccumulator(str(folder), size_guidance={"tensors": 0}).Reload()


def charted(events):
    layout = Layout.FromString(events.Tensors("custom_scalars__config__")[0].tensor_proto.string_val[0])
    return [pattern for group in layout.category for chart in group.chart for pattern in chart.multiline.tag]


def test_tensorboards_reader_finds_every_tag_with_the_runs_values(trained_run):
    events, rows = read(trained_run / "tensorboard"), read_rows(trained_run)
    for key, tag in TAGS.items():
        if not tag.startswith("gpu/"):
            scale = 2**30 if key.endswith("_bytes") else 1
            found = {
                event.step: scale * float(make_ndarray(event.tensor_proto)) for event in events.Tensors(tag)
            }
            assert found == pytest.approx({row["step"]: row[key] for row in rows if key in row}) and found
    assert [event.step for event in events.Tensors(f"{SAMPLE_TAG}/text_summary")] == [20, 40, 60]
    scalars = events.PluginTagToContent("scalars")
    assert all(any(re.match(pattern, tag) for tag in scalars) for pattern in charted(events))


def test_the_hparams_tab_has_settled_values_and_metrics_that_exist(trained_run):
    events = read(trained_run / "tensorboard")
    data = {
        tag: HParamsPluginData.FromString(raw) for tag, raw in events.PluginTagToContent("hparams").items()
    }
    assert data["_hparams_/session_start_info"].session_start_info.hparams["gpu.batch_size"].number_value == 8
    metrics = {info.name.tag for info in data["_hparams_/experiment"].experiment.metric_infos}
    assert "loss/val" in metrics and metrics <= set(events.PluginTagToContent("scalars"))


def test_gpu_readings_are_charted_and_a_sample_stays_text(tmp_path):
    dashboard = Dashboard(RunFolder(tmp_path), {"optim": {"lr": 1}}, (), gpu=True)
    readings = {"gpu_utilization": 0.9, "gpu_celsius": 60, "gpu_watts": 300}
    dashboard.log_metrics({"step": 1, "tokens": 256, **readings}, 1)
    dashboard.log_sample("# a\n\n```\n<b>", 1)
    dashboard.finalize("success")
    events = read(tmp_path / "tensorboard")
    assert {f"^{tag}$" for tag in events.PluginTagToContent("scalars") if "gpu" in tag} == {
        pattern for pattern in charted(events) if "gpu/" in pattern
    }
    text = events.Tensors(f"{SAMPLE_TAG}/text_summary")[0].tensor_proto.string_val[0].decode()
    assert all(line.startswith("    ") for line in text.splitlines())
