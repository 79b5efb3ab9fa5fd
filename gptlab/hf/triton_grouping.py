"""Grouped products in Triton, for the cards on which PyTorch's own wait for the host.

Each program reads the groups' bounds on the device. Only a GPU that has Triton imports this module.
"""

import triton
import triton.language as tl
from torch import Tensor

from gptlab.hf.grouping import GroupedKernels

_ROWS_AT_ONCE, _SUMMED_AT_ONCE, _COLUMNS_AT_ONCE = 64, 32, 128
_SMALLEST_BLOCK = 16  # that `tl.dot` takes


def _block(width: int, most: int) -> int:
    return min(most, max(_SMALLEST_BLOCK, triton.next_power_of_2(width)))


@triton.jit
def _product(
    rows: tl.tensor,
    matrices: tl.tensor,
    result: tl.tensor,
    ends: tl.tensor,
    expert_stride: tl.tensor,
    input_stride: tl.tensor,
    output_stride: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS_AT_ONCE: tl.constexpr,
    INPUTS_AT_ONCE: tl.constexpr,
    OUTPUTS_AT_ONCE: tl.constexpr,
) -> None:
    """Some outputs of one block of rows. Each expert's rows begin a new block, so a block has one matrix."""
    block, experts = tl.program_id(1), tl.arange(0, PADDED_EXPERTS)
    group_ends = tl.load(ends + experts, experts < EXPERTS, 0)
    group_starts = tl.load(ends + experts - 1, (experts > 0) & (experts < EXPERTS), 0)
    block_counts = (group_ends - group_starts + ROWS_AT_ONCE - 1) // ROWS_AT_ONCE
    block_ends = tl.cumsum(block_counts, 0)
    expert = tl.sum((block_ends <= block).to(tl.int32), 0)
    if expert < EXPERTS:  # there are blocks enough for any routing, so the last few have no rows
        first_rows = group_starts + (block - block_ends + block_counts) * ROWS_AT_ONCE
        first_row = tl.sum(tl.where(experts == expert, first_rows, 0), 0)
        row = (first_row + tl.arange(0, ROWS_AT_ONCE)).to(tl.int64)[:, None]
        output = tl.program_id(0) * OUTPUTS_AT_ONCE + tl.arange(0, OUTPUTS_AT_ONCE)[None, :]
        in_group, in_outputs = row < tl.load(ends + expert), output < OUTPUTS
        columns = matrices + expert.to(tl.int64) * expert_stride + output * output_stride
        total = tl.zeros((ROWS_AT_ONCE, OUTPUTS_AT_ONCE), tl.float32)
        for start in range(0, INPUTS, INPUTS_AT_ONCE):
            channel = start + tl.arange(0, INPUTS_AT_ONCE)
            across, down = channel[None, :], channel[:, None]
            left = tl.load(rows + row * INPUTS + across, in_group & (across < INPUTS), 0)
            right = tl.load(columns + down * input_stride, in_outputs & (down < INPUTS), 0)
            total = tl.dot(left, right, total)
        tl.store(result + row * OUTPUTS + output, total, in_group & in_outputs)


def product(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    experts, inputs, outputs = matrices.shape
    result, outputs_at_once = rows.new_empty(len(rows), outputs), _block(outputs, _COLUMNS_AT_ONCE)
    _product[triton.cdiv(outputs, outputs_at_once), len(rows) // _ROWS_AT_ONCE + experts](
        *(rows.contiguous(), matrices, result, ends, *matrices.stride()),
        *(experts, triton.next_power_of_2(experts), inputs, outputs),
        *(_ROWS_AT_ONCE, _block(inputs, _SUMMED_AT_ONCE), outputs_at_once),
    )
    return result


@triton.jit
def _outer_product(
    left: tl.tensor,
    right: tl.tensor,
    result: tl.tensor,
    ends: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS_AT_ONCE: tl.constexpr,
    INPUTS_AT_ONCE: tl.constexpr,
    OUTPUTS_AT_ONCE: tl.constexpr,
) -> None:
    """One block of one expert's matrix, summed over that expert's rows. With no rows, it is zero."""
    expert = tl.program_id(2).to(tl.int64)
    channel = tl.program_id(1) * INPUTS_AT_ONCE + tl.arange(0, INPUTS_AT_ONCE)[:, None]
    output = tl.program_id(0) * OUTPUTS_AT_ONCE + tl.arange(0, OUTPUTS_AT_ONCE)[None, :]
    in_inputs, in_outputs = channel < INPUTS, output < OUTPUTS
    start, end = tl.load(ends + expert - 1, expert > 0, 0), tl.load(ends + expert)
    total = tl.zeros((INPUTS_AT_ONCE, OUTPUTS_AT_ONCE), tl.float32)
    while start < end:
        row = (start + tl.arange(0, ROWS_AT_ONCE)).to(tl.int64)
        across, down = row[None, :], row[:, None]
        left_block = tl.load(left + across * INPUTS + channel, in_inputs & (across < end), 0)
        right_block = tl.load(right + down * OUTPUTS + output, in_outputs & (down < end), 0)
        total = tl.dot(left_block, right_block, total)
        start += ROWS_AT_ONCE
    tl.store(result + (expert * INPUTS + channel) * OUTPUTS + output, total, in_inputs & in_outputs)


def outer_product(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    experts, inputs, outputs = len(ends), left.size(1), right.size(1)
    inputs_at_once, outputs_at_once = _block(inputs, _ROWS_AT_ONCE), _block(outputs, _COLUMNS_AT_ONCE)
    result = left.new_empty(experts, inputs, outputs)
    _outer_product[triton.cdiv(outputs, outputs_at_once), triton.cdiv(inputs, inputs_at_once), experts](
        *(left.contiguous(), right.contiguous(), result, ends),
        *(inputs, outputs, _SUMMED_AT_ONCE, inputs_at_once, outputs_at_once),
    )
    return result


KERNELS = GroupedKernels(product, outer_product)
