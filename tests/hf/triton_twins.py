"""Each Triton kernel against PyTorch's arithmetic. As a program, it needs no GPU."""

import os
from types import SimpleNamespace

import torch
from torch.nn import functional as F
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from gptlab.data.examples.packing import IGNORE
from gptlab.hf import triton_grouping, triton_kernels


def assert_same(ours, theirs, inputs, tolerance):
    weights = [torch.randn_like(output) for output in ours]
    gradients = [
        torch.autograd.grad(outputs, inputs, [w.to(outputs[0].dtype) for w in weights])
        for outputs in (ours, theirs)
    ]
    for found, expected in zip((*ours, *gradients[0]), (*theirs, *gradients[1]), strict=True):
        assert (found.float() - expected.float()).norm() <= tolerance * expected.float().norm()


def rotated_heads(device, dtype, tolerance):
    for heads, head_dim, gains in (
        ((9, 3, 3), 24, None),
        ((4, 2, 2), 16, "frozen"),
        ((10, 2, 2), 16, "trained"),
    ):
        joined = torch.randn(5, sum(heads), head_dim, device=device, dtype=dtype, requires_grad=True)
        angles = torch.randn(1, 5, head_dim // 2, device=device).repeat(1, 1, 2)
        query_gain, key_gain = (
            torch.randn(head_dim, device=device, requires_grad=gains == "trained") if gains else None
            for _ in range(2)
        )
        expected = list(joined.float().split(heads, 1))
        for number, gain in enumerate((query_gain, key_gain)):
            x = F.rms_norm(expected[number], [head_dim], gain, 0.1) if gains else expected[number]
            low, high = x.chunk(2, dim=-1)
            expected[number] = (
                x * angles.cos()[0, :, None] + torch.cat([-high, low], -1) * angles.sin()[0, :, None]
            )
        found = triton_kernels.RotatedHeads.apply(
            joined, query_gain, key_gain, angles.cos(), angles.sin(), heads, 0.1
        )
        assert_same(
            found, expected, [joined, query_gain, key_gain] if gains == "trained" else [joined], tolerance
        )


def swiglu(device, dtype, tolerance):
    joined = torch.randn(3, 2 * 1100, device=device, dtype=dtype, requires_grad=True)
    gate, up = joined.float().chunk(2, dim=-1)
    assert_same([triton_kernels.SwiGLU.apply(joined)], [F.silu(gate) * up], [joined], tolerance)


def cross_entropy(device, dtype, tolerance):
    targets = torch.tensor([0, 9000, IGNORE, 17], device=device)
    for smoothing in (0.0, 0.1):
        logits = (4 * torch.randn(4, 9001, device=device)).to(dtype).requires_grad_()
        expected = F.cross_entropy(logits.float(), targets, reduction="none", label_smoothing=smoothing)
        expected.sum().backward()
        losses, gradient = triton_kernels.score_chunk(logits.detach().clone(), targets, 9001, smoothing, True)
        torch.testing.assert_close(losses, expected.detach(), rtol=1e-4, atol=1e-4)
        assert (gradient - logits.grad).float().norm() <= tolerance * logits.grad.float().norm()
        assert not gradient[2].any()
        alone, none = triton_kernels.score_chunk(logits.detach(), targets, 9001, smoothing, False)
        assert alone.equal(losses) and none is None


def grouped_products(device, dtype, tolerance):
    sizes = [0, 70, 1, 0, 64, 5]  # empty groups, one of two blocks, and one that fills a block
    ends = torch.tensor(sizes, device=device).cumsum(0, dtype=torch.int32)
    for inputs, outputs, transposed in ((72, 136, True), (8, 40, False), (40, 8, True)):
        rows, right = (torch.randn(sum(sizes), width, device=device).to(dtype) for width in (inputs, outputs))
        matrices = torch.randn(len(sizes), inputs, outputs, device=device).to(dtype)
        matrices = matrices.mT.contiguous().mT if transposed else matrices
        groups = list(zip(rows.double().split(sizes), right.double().split(sizes), matrices, strict=True))
        products = torch.cat([left @ matrix.double() for left, _, matrix in groups])
        outer_products = torch.stack([left.T @ other for left, other, _ in groups])
        for found, expected in (
            (triton_grouping.product(rows, matrices, ends), products),
            (triton_grouping.outer_product(rows, right, ends), outer_products),
        ):
            least = 2e-3 if device == "cuda" else 0  # a GPU multiplies fp32 as TF32
            assert (found - expected).norm() <= max(least, tolerance) * expected.norm()


def compare_all(device, dtype):
    torch.manual_seed(0)
    for compare in (rotated_heads, swiglu, cross_entropy, grouped_products):
        compare(device, dtype, {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}[dtype])


def build_for_an_h100():
    """Through Triton's real compiler, which refuses some code that its interpreter takes. Nothing runs."""
    target, built, run = GPUTarget("cuda", 90, 32), set(), JITFunction.run
    driver.set_active(
        SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: target)
    )

    def only_build(kernel, *arguments, grid, warmup, **named):
        built.add(run(kernel, *arguments, grid=grid, warmup=True, **named).hash)

    JITFunction.run = only_build
    joined, angles = torch.ones(2, 4, 128).bfloat16().requires_grad_(), torch.ones(1, 2, 128).bfloat16()
    for gain in (None, torch.ones(128), torch.ones(128, requires_grad=True)):
        heads = triton_kernels.RotatedHeads.apply(joined, gain, gain, angles, angles, (2, 1, 1), 1e-6)
        torch.cat(heads, 1).sum().backward()
    triton_kernels.SwiGLU.apply(joined.flatten(1)).sum().backward()
    triton_kernels.score_chunk(angles[0], torch.arange(2), 128, 0.0, True)
    rows, ends = torch.ones(2, 128).bfloat16(), torch.ones(3, dtype=torch.int32)
    for width in (8, 128):  # of an adapter, and of an expert
        narrow = torch.ones(2, width).bfloat16()
        triton_grouping.product(rows, torch.ones(3, width, 128).bfloat16().mT, ends)
        triton_grouping.outer_product(narrow, rows, ends)
    assert len(built) == 12


if __name__ == "__main__":
    if os.environ["TRITON_INTERPRET"] == "1":
        for dtype in (torch.float32, torch.float16):  # the interpreter has no bf16
            compare_all("cpu", dtype)
    else:
        build_for_an_h100()
