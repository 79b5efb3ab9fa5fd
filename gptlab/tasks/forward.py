"""A task's forward pass, as a run and `evaluate` both make it."""

from typing import Any

import torch
from torch import Tensor

from gptlab.data.batches import Batch
from gptlab.data.examples.batch import MicroBatch
from gptlab.engine.causal_lm import CausalLM
from gptlab.tasks.metric_sums import as_vector
from gptlab.tasks.task import Task
from gptlab.tasks.task_engine import Scoring, example_logprobs


def forward_pass(task: Task[Any, Any], model: CausalLM, micro_batch: MicroBatch, smoothing: float) -> Tensor:
    """The micro-batch's loss with the task's metrics, as `as_vector` lays them out."""
    first = micro_batch[0]
    if isinstance(first, Scoring):
        return example_logprobs(model, first.pack)
    result = task.loss(model, micro_batch, smoothing)
    loss, values = result if isinstance(result, tuple) else (result, {})
    return as_vector(task.metrics, loss, values, first.targets)


@torch.no_grad()
def score_on_one_device(task: Task[Any, Any], model: CausalLM, micro_batch_size: int, batch: Batch) -> Tensor:
    """`forward_pass` with no smoothing, summed over a batch that has been prepared."""
    micro_batches = batch.cut(model, micro_batch_size).micro_batches
    return torch.stack([forward_pass(task, model, part, 0.0) for part in micro_batches]).sum(0)
