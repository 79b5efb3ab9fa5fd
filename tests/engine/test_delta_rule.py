"""The chunked gated delta rule against its definition, token by token."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from gptlab.data.examples.filling import Filling
from gptlab.data.examples.packing import packed
from gptlab.data.examples.store import Tokens
from gptlab.engine import delta_rule
from gptlab.engine.chunks import tree_chunks
from gptlab.engine.delta_rule import DeltaInputs
from gptlab.engine.mixing import PackedMixing
from tests.engine.support import by_definition
from tests.support import relative_error

CPU = torch.device("cpu")


def random_inputs(tokens):
    """One head hardly forgets, and the other does within a few tokens."""
    torch.manual_seed(0)
    q, k, v, g, beta = (torch.randn(tokens, 2, *width) for width in ([8], [8], [6], [], []))
    g = -F.softplus(g) * torch.tensor([0.01, 3.0])
    return DeltaInputs(*(tensor.requires_grad_() for tensor in (q, k, v, g, beta.sigmoid())))


@pytest.mark.parametrize("filled", [False, True], ids=["as a tree", "filled for a graph"])
def test_each_branch_goes_on_from_its_prefixs_state_and_adds_to_its_gradient(filled):
    texts = [[1] * 70 + [2] * 80, [1] * 70 + [2] * 3 + [3] * 9, [1] * 64 + [4] * 66, [1, 5, 5], [6] * 30]
    (pack,) = packed([Tokens(np.array(ids), np.ones(len(ids), dtype=bool)) for ids in texts], 999, share=True)
    paths = pack.branches.paths.split(pack.branches.bounds[1].diff().tolist())
    if filled:
        pack = Filling(budget=999, context=150, label_share=1, shares=True)(pack)
    inputs = random_inputs(pack.ids.numel())
    mixed = PackedMixing(pack.branches, pack.ids.numel()).delta_rule(inputs)
    found = torch.cat([mixed[path] for path in paths])
    expected = torch.cat([by_definition(*(tensor[path] for tensor in inputs)) for path in paths])
    assert relative_error(found.detach(), expected.detach()) < 1e-5
    weights = torch.randn_like(found)
    gradients = (torch.autograd.grad((output * weights).sum(), inputs) for output in (found, expected))
    for ours, theirs in zip(*gradients, strict=True):
        assert relative_error(ours, theirs) < 1e-4


def test_a_prefix_is_computed_once_and_its_branches_together():
    chunks = tree_chunks([256 + 60, *[60] * 7], [0, *[256] * 7], CPU)
    assert chunks.counts == [1, 1, 1, 1, 8]


@torch.no_grad()
def test_a_text_goes_on_from_its_stored_state_in_chunks_and_then_by_token():
    inputs, states, outputs = random_inputs(140), torch.zeros(1, 2, 8, 6), []
    for start, end in ((0, 70), (70, 137)):
        part = DeltaInputs(*(tensor[start:end] for tensor in inputs))
        outputs.append(delta_rule.by_chunk(part, tree_chunks([end - start], [0], CPU), states))
    for place in range(137, 140):
        token = DeltaInputs(*(tensor[place : place + 1] for tensor in inputs))
        rehearsed = delta_rule.by_token(token, states, torch.tensor(False))
        outputs.append(delta_rule.by_token(token, states, torch.tensor(True)))
        assert rehearsed.equal(outputs[-1])
    assert relative_error(torch.cat(outputs), by_definition(*inputs)) < 1e-5
