import pytest

from gptlab.optim.settings import Schedule


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("linear", {0: 0.1, 9: 1.0, 30: 1.0, 65: 0.5, 99: 1 / 70}),
        ("cosine", {0: 0.1, 50: 0.55, 100: 0.1}),
        ("constant", {4: 0.5, 9: 1.0, 99: 1.0}),
    ],
)
def test_the_rate_warms_up_and_then_follows_its_schedule(name, expected):
    schedule = Schedule(name=name, warmup_steps=10, decay_fraction=0.7)
    assert {step: schedule.rate(step, step / 100) for step in expected} == pytest.approx(expected)


def test_a_clock_that_overruns_gives_no_negative_rate():
    assert Schedule(name="linear", warmup_steps=0, decay_fraction=0.7).rate(50, 1.2) == 0
