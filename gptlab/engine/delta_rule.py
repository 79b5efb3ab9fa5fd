"""The gated delta rule of Yang, Kautz and Hatamizadeh, "Gated Delta Networks" (2024): linear attention.

Each head has a state S (key_dim, value_dim). With k of length 1, and q of length 1 / √key_dim, a token does:

    S ← exp(g) S        u = beta (v - Sᵀ k)        S ← S + k uᵀ        output = Sᵀ q

Within a chunk the u of all tokens solve one triangular system, so only the chunks are taken in turn.
"""

import importlib
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from gptlab.engine.chunks import Chunks, chain_chunks

# A smaller decay counts as 0. It is far below fp32's rounding, and a CPU is slow on denormal numbers.
LEAST_LOG_DECAY = -30.0
_EPS = 1e-6  # under the root of a length, as in the models


class DeltaInputs(NamedTuple):
    q: Tensor  # (tokens, heads, key_dim), of any length
    k: Tensor  # the same
    v: Tensor  # (tokens, heads, value_dim)
    g: Tensor  # (tokens, heads): the log of the decay, in fp32
    beta: Tensor  # (tokens, heads)


SequenceKernel = Callable[[DeltaInputs], Tensor]  # the outputs (tokens, heads, value_dim) of one sequence


def by_chunk(inputs: DeltaInputs, chunks: Chunks, states: Tensor | None = None) -> Tensor:
    """The outputs (tokens, heads, value_dim). Products may be in bf16, but states and decays are in fp32.

    `states` (branches, heads, key_dim, value_dim) are for branches that share nothing: each begins with its
    state, and leaves its last one there.
    """
    heads = inputs.v.size(1)
    with torch.autocast(inputs.v.device.type, enabled=False):
        sizes = [count * heads for count in chunks.counts]
        levels = zip(*(term.split(sizes) for term in _chunk_terms(inputs, chunks)), strict=True)
        outputs, state = [], states
        for terms, parents, branches in zip(
            levels, chunks.parents, chunks.branches.split(chunks.counts), strict=True
        ):
            if state is not None and parents is not None:
                state = state.index_select(0, parents)
            output, state = _advance(_Terms(*terms), None if state is None else state.flatten(0, 1))
            state = state.unflatten(0, (-1, heads))
            outputs.append(output.unflatten(0, (-1, heads)).transpose(1, 2).to(inputs.v.dtype))
            if states is not None:
                states.index_copy_(0, branches, state)
    return torch.cat(outputs).flatten(0, 1).index_select(0, chunks.places)


class _Terms(NamedTuple):
    """What a chunk's update needs apart from the state. Each is (chunks × heads, rows, columns)."""

    q: Tensor  # each with the decay since the chunk's start
    k: Tensor  # the same
    final_k: Tensor  # each with the decay up to the chunk's end
    v: Tensor
    solution: Tensor  # (tokens, tokens): it turns what the first state leaves of v into u
    scores: Tensor  # (tokens, tokens): how much of each u is in each output
    decay: Tensor  # (1, 1): of the whole chunk


def _chunk_terms(inputs: DeltaInputs, chunks: Chunks) -> _Terms:
    dtype = torch.bfloat16 if inputs.v.dtype == torch.bfloat16 else torch.float32  # fp16 could overflow

    def in_chunks(tensor: Tensor) -> Tensor:
        """(chunks × heads, tokens, width)."""
        gathered = tensor.index_select(0, chunks.sources.flatten()).unflatten(0, chunks.sources.shape)
        return gathered.transpose(1, 2).contiguous().flatten(0, 1)

    q, k, v = (in_chunks(heads).to(dtype) for heads in (inputs.q, inputs.k, inputs.v))
    gates = in_chunks(torch.stack([inputs.g, inputs.beta.float()], dim=-1))
    is_padding = chunks.is_padding.repeat_interleave(inputs.v.size(1), dim=0)[..., None]
    g, beta = gates.masked_fill(is_padding, 0).split(1, dim=-1)  # so that padding leaves the state alone
    gamma = g.cumsum(1)
    is_later = torch.ones(gamma.size(1), gamma.size(1), dtype=torch.bool, device=gamma.device).triu_(1)
    since_start, to_end = _decay(gamma), _decay(gamma[:, -1:] - gamma)

    # The lengths of q and k go into the factors, which saves passes over the large tensors.
    key_products = (k @ k.mT).float()
    k_scale = (key_products.diagonal(dim1=1, dim2=2)[..., None] + _EPS).rsqrt()
    q_scale = (q.square().sum(-1, keepdim=True).float() + _EPS).rsqrt() * q.size(-1) ** -0.5
    between = _decay((gamma - gamma.mT).masked_fill(is_later, -torch.inf)) * k_scale.mT
    system = key_products * between * (beta * k_scale)  # only what lies below its diagonal is read
    solution = torch.linalg.solve_triangular(
        system, torch.diag_embed(beta[..., 0]), upper=False, unitriangular=True
    )
    return _Terms(
        q=q * (q_scale * since_start).to(dtype),
        k=k * (k_scale * since_start).to(dtype),
        final_k=k * (k_scale * to_end).to(dtype),
        v=v,
        solution=solution.to(dtype),
        scores=(q @ k.mT) * (between * q_scale).to(dtype),
        decay=since_start[:, -1:],
    )


def _decay(log_decay: Tensor) -> Tensor:
    return F.threshold(log_decay, LEAST_LOG_DECAY, -torch.inf).exp()


def _advance(terms: _Terms, state: Tensor | None) -> tuple[Tensor, Tensor]:
    """The chunks' outputs, and their states afterwards. None is a state of zeros."""
    if state is None:
        u = terms.solution @ terms.v
        return terms.scores @ u, (terms.final_k.mT @ u).float()
    read = state.to(terms.v.dtype)
    u = terms.solution @ torch.baddbmm(terms.v, terms.k, read, alpha=-1)
    written = (terms.final_k.mT @ u).float()
    return (terms.scores @ u).baddbmm_(terms.q, read), written.addcmul_(state, terms.decay)


def by_token(inputs: DeltaInputs, states: Tensor, advances: Tensor) -> Tensor:
    """A decoding step: a token for each of `states`, which change in place if the scalar `advances` holds."""
    with torch.autocast(states.device.type, enabled=False):
        q, k = _unit(inputs.q) * inputs.q.size(-1) ** -0.5, _unit(inputs.k)
        decay, beta = _decay(inputs.g)[..., None], inputs.beta[..., None]
        read_by_q, read_by_k = (torch.stack([q, k], dim=2) @ states * decay[..., None]).unbind(2)
        u = beta * (inputs.v - read_by_k)
        states.mul_(torch.where(advances, decay, 1.0)[..., None])
        states.addcmul_(k[..., None], (u * advances)[..., None, :])
        return torch.addcmul(read_by_q, (q * k).sum(-1, keepdim=True), u).to(inputs.v.dtype)


def _unit(heads: Tensor) -> Tensor:
    """Each head with length 1, in fp32."""
    width = heads.size(-1)
    return F.rms_norm(heads.float(), (width,), None, _EPS / width) * width**-0.5


def plain_sequence(inputs: DeltaInputs) -> Tensor:
    return by_chunk(inputs, chain_chunks(len(inputs.v), inputs.v.device))


def fla_sequence(inputs: DeltaInputs) -> Tensor:
    """By the Triton kernels of `fla-core`.

    It is given no bounds of examples, which it would read back to the host. Nor does it normalize q and k,
    since it would tune that kernel again for a new length. A CUDA graph can record neither.
    """
    kernel = importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    q, k, v, g, beta = (tensor[None] for tensor in inputs)
    return kernel(_unit(q).to(v.dtype), _unit(k).to(v.dtype), v, g=g, beta=beta)[0].squeeze(0)
