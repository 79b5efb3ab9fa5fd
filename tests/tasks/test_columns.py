"""A batch's columns follow their targets and examples through packing, sharing, ranks and filling."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gptlab.data.examples.batch import ExampleBatch
from gptlab.data.examples.filling import Filling
from gptlab.data.examples.packing import IGNORE, packed, padded
from gptlab.data.examples.store import Tokens
from gptlab.errors import UserError
from gptlab.runs.checkpoints import migrate
from gptlab.runs.metrics import Metric
from gptlab.tasks.metric_sums import Mean, MetricSums, as_vector
from gptlab.tasks.preference import METRICS

TEXTS = st.lists(st.lists(st.integers(0, 2), min_size=3, max_size=12), min_size=1, max_size=5)


def packer(layout):
    def packs(examples, size, together):
        if layout == "padded":
            return padded(examples, 30, together)
        return packed(examples, 30, share=layout != "packed", together=together)

    fill = (
        Filling(budget=30, context=12, label_share=0.5, shares=True)
        if layout == "filled"
        else lambda pack: pack
    )
    return SimpleNamespace(
        device=torch.device("cpu"), shares_prefixes=layout == "shared", packs=packs, placed=fill
    )


@given(TEXTS, st.sampled_from(["padded", "packed", "shared", "filled"]), st.integers(1, 3), st.integers(1, 2))
def test_every_value_arrives_once_beside_its_target(texts, layout, ranks, together):
    examples = [Tokens(np.array(ids), np.arange(len(ids)) >= 2) for ids in texts for _ in range(together)]
    places = [np.stack([example.targets, np.arange(len(example.targets)) + 1.0], 1) for example in examples]
    batch = ExampleBatch(examples, together=together).with_columns(place=places)
    batch = batch.with_example_columns(number=np.arange(len(examples)))
    cuts = [batch.cut(packer(layout), 1, rank, ranks).micro_batches for rank in range(ranks)]
    assert len({len(micro_batches) for micro_batches in cuts}) == 1
    sums = torch.zeros(len(examples))
    for (pack,) in (micro_batch for micro_batches in cuts for micro_batch in micro_batches):
        tokens, counts = pack.columns["place"].unbind(1)
        real = pack.targets != IGNORE
        assert torch.equal(tokens[real].long(), pack.targets[real]) and not counts[~real].any()
        assert pack.example_columns["number"].tolist() == list(range(len(examples)))
        sums += pack.sum_by_example(counts)
    assert sums.tolist() == [column[:, 1].sum() for column in places]


def test_a_column_of_the_wrong_length_is_refused():
    batch = ExampleBatch([Tokens(np.arange(4), np.arange(4) >= 2)])
    with pytest.raises(ValueError, match="as long as its targets"):
        batch.with_columns(weight=[np.ones(4)])
    with pytest.raises(ValueError, match="one value for each example"):
        batch.with_example_columns(weight=np.ones(2))


def test_metrics_are_means_over_all_micro_batches_and_not_means_of_means():
    metrics = [
        Metric("a", "a"),
        Metric("b", "b"),
        Metric("c", "c"),
        Metric("gap", "gap", difference_of=("a", "b")),
    ]
    sums, loss = MetricSums(metrics), torch.tensor(1.0)
    one = {"a": torch.tensor([4.0, 0.0]), "b": Mean(torch.tensor(1.0), torch.tensor(4))}
    sums.add(as_vector(metrics, loss, one, torch.tensor([7, IGNORE])))
    sums.add(as_vector(metrics, loss, {"a": torch.ones(9)}, torch.arange(9)))
    assert sums.take() == pytest.approx({"a": 1.3, "b": 0.25, "gap": 1.05}) and sums.take() == {}
    with pytest.raises(UserError, match="returns d, which"):
        as_vector(metrics, loss, {"d": loss}, torch.arange(1))


def test_a_format_2_checkpoint_keeps_its_first_weights_and_its_unlogged_sums(tmp_path):
    task = {"reference_scores": {}, "first_weights": {"model.a": 1}}
    sums = torch.tensor([3.0, 4, 2, 1, 2, -3, 5, 10])
    stored = migrate(
        {"gptlab": {"format_version": 2, "task": task, "unlogged_sums": {"train": sums}}}, tmp_path
    )
    assert stored["gptlab"]["first_weights"] == {"model.a": 1}
    restored = MetricSums(METRICS)
    restored.load_state_dict(stored["gptlab"]["unlogged_metrics"])
    assert restored.take() == {
        "preference_accuracy": 0.75,
        "chosen_reward": 0.5,
        "rejected_reward": -1.5,
        "preference_margin": 2.0,
        "chosen_gain": 0.5,
    }
