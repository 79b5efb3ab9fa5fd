"""The stand-in keeps a CUDA graph's rules. With a GPU, the same tests hold the real one to them."""

import pytest
import torch

from gptlab.benchmarks import stand_in
from gptlab.engine import cuda_graphs
from gptlab.engine.cuda_graphs import RecordingFailed, Replayed


@pytest.fixture
def recorder(device):
    return stand_in.Recorder() if device == "cpu" else cuda_graphs.Recorder()


def test_a_replay_takes_new_inputs_and_runs_no_python(recorder, device):
    calls, weight = [], torch.ones(3, device=device, requires_grad=True)

    def step(x):
        calls.append(1)
        (loss := (weight * x[1:]).square().sum()).backward()
        return loss.detach()

    replayed = Replayed(step, recorder)
    losses = [replayed(torch.full((4,), value, device=device)).item() for value in (1.0, 2.0, 3.0, 4.0)]
    assert losses == [3, 12, 27, 48] and weight.grad.tolist() == [60] * 3 and len(calls) == 2


def test_recording_changes_no_tensor(recorder, device):
    total, x = torch.zeros(2, device=device), torch.ones(2, device=device)
    replayed = Replayed(lambda x: total.add_(x + 1) * 1, recorder)
    replayed.warm_up(x)
    replayed.record(x)
    assert total.tolist() == [2, 2] and replayed(x).tolist() == [4, 4]


def test_each_shape_plain_value_and_mode_has_a_graph_of_its_own(recorder, device):
    mode = [1]
    replayed = Replayed(lambda x, gain: x * gain * mode[0], recorder, lambda: mode[0])
    for size, gain, mode[0] in [(2, 1, 1), (2, 1, 1), (3, 1, 1), (2, 5, 1), (2, 5, 7), (3, 1, 1)]:
        assert replayed(torch.ones(size, device=device), gain).tolist() == [gain * mode[0]] * size
    assert replayed.count == 4


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.sum().item(),
        lambda x: x.tolist()[0],
        lambda x: x.cpu().numpy()[0],
        lambda x: 1 if x.any() else 0,
        lambda x: x[x > 0].sum(),
        lambda x: torch.tensor([1.0, 2.0], device=x.device),
    ],
    ids=["item", "tolist", "numpy", "if", "mask", "values from Python"],
)
def test_waiting_for_the_device_cannot_be_recorded_and_harms_nothing(recorder, device, read):
    replayed, x = (
        Replayed(lambda x: x * read(x) + 0 * torch.rand_like(x), recorder),
        torch.ones(2, device=device),
    )
    expected = replayed(x)
    with pytest.raises(RecordingFailed):
        replayed(x)
    assert replayed.warm_up(x).equal(expected)


def test_a_python_number_stays_as_it_was_recorded(recorder, device):
    gains = iter(range(1, 9))
    replayed = Replayed(lambda x: x * next(gains), recorder)
    assert [replayed(torch.ones((), device=device)).item() for _ in range(4)] == [1, 2, 2, 2]


def test_a_gradient_buffer_that_was_replaced_gets_nothing(recorder, device):
    weight, x = torch.ones(2, device=device, requires_grad=True), torch.ones(2, device=device)
    replayed = Replayed(lambda x: (weight * x).sum().backward() or x * 1, recorder)
    replayed(x), replayed(x)
    recorded, weight.grad = weight.grad, torch.zeros_like(weight)
    replayed(x)
    assert weight.grad.tolist() == [0, 0] and recorded.tolist() == [3, 3]


def test_each_replay_draws_new_dropout(recorder, device):
    replayed = Replayed(lambda x: torch.nn.functional.dropout(x, 0.5), recorder)
    assert len({tuple(replayed(torch.ones(64, device=device)).tolist()) for _ in range(6)}) == 6


def test_graphs_that_share_memory_ruin_each_others_outputs_but_not_the_copies():
    recorder, x = stand_in.Recorder(), torch.ones(2)
    (first, output), (second, _) = (recorder.record(lambda gain=gain: x * gain) for gain in (2, 3))
    first()
    assert output.tolist() == [2, 2]
    second()
    assert output.isnan().all()
    replayed = Replayed(lambda x: x * 2, recorder)
    assert [part.sum().item() for part in [replayed(torch.ones(size)) for size in (1, 2, 3)]] == [2, 4, 6]
