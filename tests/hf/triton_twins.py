"""Each Triton kernel against PyTorch's arithmetic. As a program, it needs no GPU."""

import os
from types import SimpleNamespace

import torch
from torch.nn import functional as F
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from gptlab.data.examples.packing import IGNORE
from gptlab.hf import triton_kernels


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


def compare_all(device, dtype):
    torch.manual_seed(0)
    for compare in (rotated_heads, swiglu, cross_entropy):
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
    assert len(built) == 8


if __name__ == "__main__":
    if os.environ["TRITON_INTERPRET"] == "1":
        for dtype in (torch.float32, torch.float16):  # the interpreter has no bf16
            compare_all("cpu", dtype)
    else:
        build_for_an_h100()
