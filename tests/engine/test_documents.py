"""`data.mask_documents`: the GPT's packed attention, against a twin that attends through a dense mask."""

from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gptlab.benchmarks.stand_in import standing_in
from gptlab.data.batches import TrainingSteps
from gptlab.engine import attention, cuda_graphs
from gptlab.engine.documents import document_branches, document_positions
from gptlab.engine.execution import Execution
from gptlab.model.accelerate import accelerate
from gptlab.model.gpt import Attention
from tests.support import corpus, randomised, relative_error, small_shape

TIME = 40  # no other dimension of the model has this size
BOUNDARY = 0
KERNELS = ["by length", "variable length"]


@pytest.fixture
def kernel(request, device):
    """On a CPU, the stand-in provides the variable-length kernel. A GPU is made to do without its own."""
    if request.param == "by length":
        request.getfixturevalue("monkeypatch").setattr(attention, "variable_length_kernel", lambda *_: None)
    with standing_in() if request.param == "variable length" and device == "cpu" else nullcontext():
        yield request.param


def shape_of(arch="modern", **changes):
    return small_shape(arch, context=TIME, n_kv_head=2 if arch == "modern" else 4, **changes)


def masking_model(shape, device="cpu", **settings):
    model = randomised(shape).to(device)
    usual = {"precision": "fp32", "micro_batch_size": 3, "compile": False, "attention": "ungrouped"}
    accelerate(model, Execution(**usual | settings, masked=True), device)
    return model


def windows(documents, seed=0):
    """Three rows, in which about that many documents begin."""
    random = np.random.default_rng(seed)
    ids = random.integers(1, 50, size=(3, TIME))
    ids.flat[random.choice(ids.size, documents, replace=False)] = BOUNDARY
    return torch.from_numpy(ids)


def backward_pass(model, ids, branches):
    loss = model.cross_entropy(
        model(ids, document_positions(ids, BOUNDARY), branches=branches), ids.roll(-1, 1)
    )
    loss.backward()
    return loss.detach()


def loss_and_gradient(model, ids, run=None):
    model.zero_grad(set_to_none=False)
    branches = model.document_branches((ids == BOUNDARY).numpy())
    loss = (run or partial(backward_pass, model))(ids.to(model.device), branches)
    return loss.item(), torch.cat([weight.grad.flatten() for weight in model.parameters()]).cpu()


def dense_twin(shape, ids):
    """The loss and the gradient with a (time, time) mask for each row."""
    model, document = randomised(shape), (ids == BOUNDARY).cumsum(1)
    mask = (document[:, None, :, None] == document[:, None, None, :]).tril()
    for layer in model.modules():
        if isinstance(layer, Attention):
            layer.attend = lambda q, k, v, _: F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
    if model.positions is not None:
        model.positions.register_forward_pre_hook(lambda *_: (document_positions(ids, BOUNDARY),))
    loss = model.cross_entropy(model(ids), ids.roll(-1, 1))
    loss.backward()
    return loss.item(), torch.cat([weight.grad.flatten() for weight in model.parameters()])


def assert_as_the_twin(model, ids, run=None):
    loss, gradient = loss_and_gradient(model, ids, run)
    expected_loss, expected_gradient = dense_twin(model.spec, ids)
    assert loss == pytest.approx(expected_loss, rel=1e-4)
    assert relative_error(gradient, expected_gradient) < (1e-5 if model.device.type == "cpu" else 1e-2)


@pytest.mark.parametrize("kernel", KERNELS, indirect=True)
@pytest.mark.parametrize(("arch", "recompute"), [("modern", False), ("gpt2", True)])
def test_the_loss_and_the_gradient_are_those_of_a_dense_mask(kernel, arch, recompute, device):
    model = masking_model(shape_of(arch), device, gradient_checkpointing=recompute)
    assert model.documents_in_one_call == (kernel == "variable length")
    for documents in (0, 4, 30, 3 * TIME):
        assert_as_the_twin(model, windows(documents))


class Shapes(TorchDispatchMode):
    """Notes the shape of every tensor that an operation gives."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operation, _types, args=(), kwargs=None):
        results = operation(*args, **(kwargs or {}))
        self.seen |= {tuple(leaf.shape) for leaf in tree_leaves(results) if isinstance(leaf, torch.Tensor)}
        return results

    def squares(self):
        return [shape for shape in self.seen if shape.count(TIME) + shape.count(3 * TIME) > 1]


@pytest.mark.parametrize("kernel", KERNELS, indirect=True)
def test_no_tensor_of_time_by_time_is_made(kernel, device):
    model, ids = masking_model(shape_of(), device), windows(2)  # so one row is a single document
    with Shapes() as packed:
        loss_and_gradient(model, ids)
    with Shapes() as dense:
        dense_twin(model.spec, ids)
    assert dense.squares() and not packed.squares()


@pytest.mark.parametrize("preload", [False, True])
def test_each_ranks_micro_batches_get_their_documents_from_the_host(preload):
    tokens, model = windows(20).flatten().numpy().astype("<u2"), masking_model(shape_of())
    data = SimpleNamespace(facts=corpus(len(tokens)), train=lambda: tokens)
    steps = TrainingSteps(
        data, seq_len=16, seed=0, preload=preload, boundary_token=BOUNDARY, global_batch_size=7, sequences=7
    )
    batch = steps.on_device(steps[0], torch.device("cpu"))
    for rank in (0, 1):
        for (part,) in batch.cut(model, 3, rank, 2).micro_batches:
            if part.loss_terms:  # the second rank's last row is filler
                starts = (document_positions(part.inputs, BOUNDARY) == 0).flatten().nonzero().flatten()
                assert part.branches.bounds[0].tolist() == [*starts.tolist(), part.tokens]


@pytest.mark.slow
def test_a_run_within_documents_is_recorded_and_learns_the_same(run_train):
    words = ["data.separator=!", "data.mask_documents=true", "gpu.batch_size=3"]
    plain = run_train(*words)
    with standing_in():
        recorded = run_train(*words, "gpu.cuda_graphs=true")
    assert recorded["fast_paths"]["cuda_graphs"]["used"]
    assert recorded["val_loss"] == pytest.approx(plain["val_loss"], rel=1e-4)


def test_many_documents_take_few_calls_and_little_padding():
    calls = []

    def attend(q, k, v, dropout):
        calls.append(q.size(0) * q.size(2))
        return v

    is_boundary = np.random.default_rng(0).random((16, 1024)) < 1 / 50
    branches, tokens = (
        document_branches(is_boundary, few_shapes=False),
        torch.randn(1, 1, is_boundary.size, 1),
    )
    assert (
        attention.by_length(tokens, tokens, tokens, branches, 0.0, attend).flatten().equal(tokens.flatten())
    )
    assert len(branches.lengths) > 300 and len(calls) < 20 and sum(calls) < 1.2 * is_boundary.size


@pytest.mark.parametrize("quick", [False, True])
def test_with_dropout_a_document_still_does_not_see_the_one_before(quick):
    with standing_in():
        model = masking_model(shape_of(attention_dropout=0.5, quick_dropout=quick))
    assert "model.attention_dropout=0" in model.prepare_for_graphs(3)

    def hidden(ids, seed):
        torch.manual_seed(seed)
        return model(ids, document_positions(ids, BOUNDARY))

    ids = windows(0)
    ids[:, 15] = BOUNDARY
    changed = ids.clone()
    changed[:, :15] = 7
    assert hidden(ids, 0)[:, 15:].equal(hidden(changed, 0)[:, 15:])
    assert not torch.allclose(hidden(ids, 0)[:, 15:], hidden(ids, 1)[:, 15:], atol=1e-2)


@pytest.mark.parametrize("kernel", ["variable length"], indirect=True)
def test_a_few_graphs_replay_micro_batches_with_any_documents(kernel, device):
    model = masking_model(shape_of(), device)
    assert model.prepare_for_graphs(3) is None
    replayed = cuda_graphs.Replayed(partial(backward_pass, model), cuda_graphs.Recorder())
    for seed, documents in enumerate((3, 4, 5, 3, 8, 12)):
        assert_as_the_twin(model, windows(documents, seed), replayed)
    assert replayed.count == 2


@pytest.mark.parametrize("fault", ["differs", "failed with: no kernel image"])
def test_a_kernel_that_fails_its_trial_is_not_used(monkeypatch, caplog, fault):
    def faulty(q, k, v, *_):
        if fault != "differs":
            raise RuntimeError("no kernel image")
        return attention.causal_attention(q, k, v, 0.0).transpose(1, 2)

    monkeypatch.setattr(attention, "variable_length_kernel", lambda *_: faulty)
    model = masking_model(shape_of())
    assert fault in caplog.text and "variable-length attention" in model.prepare_for_graphs(3)
    assert_as_the_twin(model, windows(4))


@pytest.mark.slow
@pytest.mark.parametrize("kernel", KERNELS, indirect=True)
def test_compiled_blocks_serve_any_number_of_documents(kernel, device, monkeypatch):
    counter, stock = CompileCounterWithBackend("aot_eager"), torch.compile
    monkeypatch.setattr(torch, "compile", lambda mode, **options: partial(stock, backend=counter, **options))
    model = masking_model(shape_of(), device, compile="default")
    assert_as_the_twin(model, windows(4))
    graphs = counter.frame_count
    assert "silu" in "".join(graph.code for graph in counter.graphs)
    for documents in (0, 11, 30):
        assert_as_the_twin(model, windows(documents))
    assert counter.frame_count == graphs
