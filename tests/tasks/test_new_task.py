import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from gptlab import api
from gptlab.config.compose import FINETUNE, compose
from gptlab.runs.metrics import Metric
from gptlab.tasks import TASKS
from gptlab.tasks.sft import SFT
from gptlab.training.run import fit
from tests.hf.support import QUICK, save_base, write_pairs
from tests.support import launched, read_rows, signal_at


class Curriculum(SFT):
    """Each step learns one more token of every answer."""

    metrics = (Metric("learned_share", "learned tokens", True, is_share=True),)
    reach = 0

    def prepare_batch(self, batch, engine):
        if batch.is_training:
            self.reach += 1
        return batch.with_columns(
            learned=[np.arange(len(row.targets)) < self.reach for row in batch.examples]
        )

    def loss(self, model, micro_batch, smoothing):
        (pack,) = micro_batch
        learned = pack.columns["learned"]
        logprobs = model.token_logprobs(model.at_targets(pack), pack.targets)
        return -(logprobs * learned).sum(), {"learned_share": learned}

    def state_dict(self):
        return {"reach": self.reach}

    def load_state_dict(self, state):
        self.reach = state["reach"]


def test_its_metric_reaches_tensorboard_and_the_report_and_its_state_survives_a_resume(tmp_path, monkeypatch):
    monkeypatch.setitem(TASKS, "curriculum", Curriculum)
    words = [*QUICK, f"base={save_base(tmp_path / 'base')}", f"data.path={write_pairs(tmp_path / 'a.jsonl')}"]
    words += ["finetune.task=curriculum", "train.max_steps=4", "train.log_every=2", "gpu.batch_size=2"]
    whole, run = api.finetune(*words, out=tmp_path / "whole"), tmp_path / "run"
    fit(launched(compose(FINETUNE, [*words, f"out={run}"])), [lambda _: signal_at(1)])
    resumed = api.finetune(f"resume={run}", "report=true")

    shares = [[row["train_learned_share"] for row in read_rows(path)] for path in (run, whole["run"])]
    assert shares[0] == shares[1] and 0 < shares[0][0] < shares[0][1] < 1
    assert all(resumed[key] == whole[key] for key in ("val_learned_share", "val_loss"))
    logged = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("task/learned_share/train")
    assert [event.value for event in logged] == pytest.approx(shares[0])
    page = (run / "report.html").read_text(encoding="utf-8")
    assert "learned tokens" in page.lower() and f"{whole['val_learned_share']:.0%}" in page
