import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gptlab.config.schema import DataConfig
from gptlab.data.batches import TrainingSteps, ValidationWindows
from gptlab.data.order import MixedOrder, WindowOrder
from gptlab.data.text.prepare import prepare


@pytest.mark.slow
@given(st.integers(1, 6000), st.integers(2, 40), st.integers(0, 2))
def test_each_epoch_visits_every_window_once(windows, seq_len, epoch):
    starts = WindowOrder(windows * seq_len + 1, seq_len, 0, "f").starts(epoch * windows, windows)
    assert sorted(starts // seq_len) == list(range(windows))
    assert len(set(starts % seq_len)) == 1


def test_the_order_is_a_pure_function_of_seed_data_and_position():
    def starts(first=0, count=9000, seed=0, fingerprint="f"):
        return WindowOrder(10**12, 1024, seed, fingerprint).starts(first, count)

    assert np.array_equal(starts(4090, 20), starts()[4090:4110])
    assert not np.array_equal(starts(seed=1), starts())
    assert not np.array_equal(starts(fingerprint="g"), starts())
    assert abs(np.corrcoef(starts()[:-1], starts()[1:])[0, 1]) < 0.05


def test_the_order_never_changes_between_versions():
    assert WindowOrder(1001, 10, 0, "f").starts(98, 4).tolist() == [400, 210, 360, 10]


@given(st.integers(2, 900), st.integers(2, 50), st.integers(1, 9), st.integers(1, 900))
def test_validation_predicts_every_token_but_the_first_once(count, seq_len, batch_size, part_tokens):
    def targets(batches):
        return sorted(token for batch in batches for token in batch.targets.flatten().tolist())

    windows = ValidationWindows(
        np.arange(count), seq_len=seq_len, batch_size=batch_size, part_tokens=part_tokens
    )
    windows.whole = False
    part = targets(windows)
    windows.whole = True
    assert targets(windows) == list(range(1, count))
    assert part and targets(batch for batch in windows if batch.in_part) == part
    assert len(part) < max(part_tokens, seq_len) + seq_len


def test_a_worker_is_sent_the_path_and_not_the_tokens(text_file):
    data = prepare(DataConfig(path=str(text_file)))
    steps = TrainingSteps(data, seq_len=8, global_batch_size=4, sequences=10, seed=0, preload=False)
    first = steps[0]
    assert data.train()[:64].tobytes() not in pickle.dumps(steps)
    assert pickle.loads(pickle.dumps(steps))[0].equal(first)
    assert [len(steps[step]) for step in range(len(steps))] == [4, 4, 2]
    with pytest.raises(IndexError):
        steps[3]


@pytest.mark.slow
@given(st.lists(st.floats(0.01, 10), min_size=1, max_size=4), st.integers(0, 10**9), st.integers(1, 300))
def test_every_stretch_of_a_mix_follows_the_weights(weights, first, count):
    order = MixedOrder([(1001, weight) for weight in weights], 10, 0, "f")
    starts = order.starts(first, count)
    assert np.bincount(starts // 1001, minlength=len(weights)) == pytest.approx(
        np.array(weights) / sum(weights) * count, abs=2.5
    )
    assert starts.tolist() == [order.starts(first + index, 1)[0] for index in range(count)]


def test_each_source_of_a_mix_goes_through_its_own_epochs():
    starts = MixedOrder([(301, 3.0), (101, 1.0)], 10, 0, "f").starts(0, 40)
    assert sorted(starts) == [*range(0, 300, 10), *range(301, 401, 10)]


def test_a_mix_draws_from_its_sources_by_weight_and_weights_need_no_new_tokens(tmp_path):
    (tmp_path / "a, b.txt").write_text("a" * 5000, encoding="utf-8")
    (tmp_path / "c.txt").write_text("c" * 50000, encoding="utf-8")
    data = prepare(DataConfig(mix=f"{tmp_path}/a, b.txt:3, {tmp_path}/c.txt:1"))
    steps = TrainingSteps(data, seq_len=8, global_batch_size=8, sequences=800, seed=0, preload=False)
    assert {int((steps[step][:, 0] == 0).sum()) for step in range(len(steps))} == {6}
    assert data.tokenizer().decode(data.val().tolist()) == "a" * 500 + "c" * 5000
    assert prepare(DataConfig(mix=f"{tmp_path}/a, b.txt:1;{tmp_path}/c.txt:1")).cached


def test_a_mix_takes_named_corpora_and_shares_out_the_budget(text_file):
    facts = prepare(DataConfig(mix=f"python:4,{text_file}:1", max_tokens=5000, tokenizer="byte")).facts
    assert [(source.train_tokens, source.weight) for source in facts.sources] == [(3600, 0.8), (900, 0.2)]
