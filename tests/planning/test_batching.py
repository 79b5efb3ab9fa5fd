import pytest

from gptlab.errors import UserError
from gptlab.units import GIB
from tests.support import H100, RTX4060, RTX4090, corpus, make_plan


def sizes(*words, on=H100):
    """The step, the forward pass, the passes, and whether there was a notice. The default step is 64."""
    made = make_plan("model=gpt_nano", "train.seq_len=128", *words, on=on, data=corpus(7_000_000, 4096))
    return made.global_batch_size, made.execution.micro_batch_size, made.accumulation, bool(made.warnings)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([], (64, 64, 1, False)),
        (["gpu.batch_size=24"], (64, 24, 3, False)),
        (["gpu.batch_size=96"], (96, 96, 1, True)),
        (["gpu.accumulation=3"], (192, 64, 3, True)),
        (["gpu.batch_size=5", "gpu.accumulation=3"], (15, 5, 3, True)),
        (["train.batch_size=10", "gpu.accumulation=4"], (10, 3, 4, False)),
        (["train.batch_size=10", "gpu.batch_size=4", "gpu.accumulation=3"], (10, 4, 3, False)),
        (["gpu=24gb"], (64, 64, 1, False)),
        (["gpu=8gb", "train.batch_size=200"], (200, 50, 4, False)),
        (["gpu=8gb", "train.batch_size=200", "gpu.batch_size=200"], (200, 200, 1, False)),
    ],
)
def test_how_a_step_is_cut(words, expected):
    assert sizes(*words) == expected


def test_a_recipes_step_outlasts_a_larger_forward_pass():
    made = make_plan("experiment=shakespeare_cpu", "gpu.batch_size=96")
    assert (made.global_batch_size, made.execution.micro_batch_size) == (20, 20)
    assert "train.batch_size=auto" in made.warnings[0]


@pytest.mark.parametrize(
    ("words", "nearest"),
    [
        (["gpu.batch_size=4", "gpu.accumulation=4"], "gpu.accumulation=3, or train.batch_size=16"),
        (["gpu.accumulation=6"], "gpu.accumulation=5, or train.batch_size=12"),
        (["gpu.batch_size=16"], "gpu.batch_size=10, or train.batch_size=16"),
    ],
)
def test_contradictions_are_refused_with_the_nearest_that_work(words, nearest):
    with pytest.raises(UserError, match=nearest):
        sizes("train.batch_size=10", *words)


def test_a_tiers_ceiling_is_lowered_to_fit():
    made = make_plan("gpu=24gb", "model=gpt_medium", on=RTX4090)
    assert 1 < made.execution.micro_batch_size < 32 and not made.execution.gradient_checkpointing
    assert made.memory_bytes < 22 * GIB


def test_a_given_size_is_kept_by_recompute_or_refused_with_one_that_fits():
    words = ("model=gpt_medium", "gpu.batch_size=32")
    assert make_plan(*words, on=RTX4090).execution.gradient_checkpointing
    with pytest.raises(UserError, match=r"needs about .* GiB.*Try gpu.batch_size=\d+") as refusal:
        make_plan(*words, "gpu.recompute=false", on=RTX4090)
    remedy = str(refusal.value).split()[-1].rstrip(".")
    assert not make_plan(*words, remedy, on=RTX4090).execution.gradient_checkpointing


def test_a_model_too_large_for_the_card_is_refused():
    with pytest.raises(UserError, match="Try model=gpt_large"):
        make_plan("model=gpt_xl", on=RTX4060)
