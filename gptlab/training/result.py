"""A finished run's result: the weights that validation picked, and the summary's figures for them."""

import logging
import statistics
from collections.abc import Mapping
from typing import Any

from gptlab.datasets.dataset import Dataset
from gptlab.errors import UserError, one_line
from gptlab.hardware.detect import is_out_of_memory
from gptlab.runs.folder import RunFolder
from gptlab.runs.index import CheckpointIndex
from gptlab.runs.journal import read_rows
from gptlab.runs.loading import load_for_use
from gptlab.training.callbacks.samples import answers_of, has_verdict
from gptlab.training.module import LanguageModule

log = logging.getLogger(__name__)

OVERFIT_RISE = 0.005  # of the best validation loss, or of 1 if that is more; a smaller rise is noise


def _overfitted(rows: list[dict[str, Any]], state: Mapping[str, Any]) -> bool:
    """Whether validation got worse after its best, while training got better."""
    best, last = state.get("best_loss"), state.get("val_part_loss")
    if best is None or last is None or last <= best + OVERFIT_RISE * max(1, abs(best)):
        return False
    # One row's training loss is noisy, so each validation has the mean of the rows that lead up to it.
    means, losses = list[float](), list[float]()
    for row in rows:
        losses.append(row.get("train_loss") or 0.0)
        if "val_loss" in row:
            means, losses = [*means, statistics.fmean(losses)], []
    return len(means) > (stale := state["stale_validations"]) and means[-1] < means[-1 - stale]


def pick_result(
    run: RunFolder, index: CheckpointIndex, module: LanguageModule, data: Dataset, state: Mapping[str, Any]
) -> dict[str, Any]:
    """Keys of the summary. If an earlier checkpoint wins, `module` is left with its weights."""
    found: dict[str, Any] = {"overfit": _overfitted(read_rows(run.metrics), state)}
    if not index.best:
        return found
    if not data.holds_out:
        found |= {"overfit": False, "held_out": False}
    if ("held_out" in found or module.task.stops_when_learned) and not module.plan.average:
        return found | {"result_weights": "latest", "result_step": state["step"]}
    entry, plan, checkpoint = index.best, module.plan, dict[str, Any]()
    if plan.average or (entry.step < state["step"] and plan.layout.holds_whole_model):
        entry, checkpoint = load_for_use(run, "best")
    averaged, earlier = bool(checkpoint and checkpoint["gptlab"]["averaged"]), entry.step < state["step"]
    found |= {"result_weights": "best" if earlier or averaged else "latest", "result_step": entry.step}
    found["averaged"] = averaged
    if not earlier:
        return found

    task, val_loss = module.task, entry.val_loss
    found["sample"] = next((row["text"] for row in read_rows(run.samples) if row["step"] == entry.step), None)
    validation = data.validation(plan)
    validation.whole = plan.monitoring.val_whole
    if not plan.layout.holds_whole_model:  # no rank could score it alone, so the fixed part's loss stands
        found |= {"val_tokens": validation.part_tokens, "answers": []}
    elif task.starts_trained or (validation.has_rest and validation.whole):
        module.model.load_weights(checkpoint["state_dict"])
        module.to(module.device if module.clock.running else plan.hardware.kind).eval()
        if task.starts_trained:
            found |= {"sample": None, "answers": answers_of(module, data, alone=True)}
        else:
            val_loss = module.mean_loss(validation, alone=True)
    bits = module.record.data.bits_per_byte(val_loss or 0)
    return found | {"val_loss": val_loss, "val_bits_per_byte": bits, "latest_val_loss": state["val_loss"]}


def task_figures(
    run: RunFolder, module: LanguageModule, step: int, before: Mapping[str, Any] | None
) -> dict[str, Any]:
    """What the task measured beside the loss, in that step's validation; and its objective `before` all."""
    keys = [metric.val_key for metric in module.task.metrics]
    rows = [row for row in read_rows(run.metrics) if row.get("step") == step] if keys else []
    figures = {key: row[key] for row in rows for key in keys if key in row}
    for metric in module.task.metrics:
        if metric.is_objective and before:
            figures[f"{metric.val_key}_before"] = 0.0 - before["val_loss"]
    return figures


def judge(
    run: RunFolder, module: LanguageModule, data: Any, state: Mapping[str, Any], result: Mapping[str, Any]
) -> dict[str, Any]:
    """A fine-tune's verdict, as keys of the summary. Its model is saved already, so a failure only warns."""
    plan = module.plan
    if not module.task.starts_trained:
        return {}
    if not has_verdict(plan):
        if plan.monitoring.checkpoints:
            log.info("No device holds the whole model, so ask `evaluate answers=true` for the verdict.")
        return {}
    from gptlab.datasets.prompts import PromptDataset
    from gptlab.inference.recalling import documents_verdict
    from gptlab.inference.rewarding import reward_verdict
    from gptlab.inference.verdict import run_verdict

    model = module.model
    if result.get("averaged"):
        model.load_weights(load_for_use(run, "best")[1]["state_dict"])
    module.zero_grad(set_to_none=True)
    module.to(plan.hardware.kind).eval()
    computed = state["tokens"] - state.get("saved_tokens", 0)
    limit, cuda_graphs = plan.monitoring.sample_tokens, plan.execution.cuda_graphs
    try:
        with module.uncompiled():
            if isinstance(data, PromptDataset):
                found = reward_verdict(model, data, limit=limit, cuda_graphs=cuda_graphs)
            elif data.facts.answers_are_facts:
                found = documents_verdict(model, data, limit=limit, cuda_graphs=cuda_graphs)
            else:
                found = run_verdict(
                    model,
                    data,
                    limit=limit,
                    trained_tokens=computed,
                    every_row=module.task.stops_when_learned,
                    cuda_graphs=cuda_graphs,
                )
    except (UserError, RuntimeError, MemoryError, KeyboardInterrupt) as error:
        if isinstance(error, RuntimeError) and not is_out_of_memory(error):
            raise
        log.warning("The run has no verdict (%s). `evaluate answers=true` gives one.", one_line(error)[:200])
        return {}
    module.clock.add("validation", found["verdict"]["seconds"])
    side = found["verdict"].get("held_out") or found["verdict"].get("trained")
    if side and not plan.monitoring.sample_prompt:
        for key, prefix in (("answers_before", "base_"), ("answers", "")):
            found[key] = [
                {"prompt": row["prompt"], "text": row[f"{prefix}answer"], "stop": row[f"{prefix}stop"]}
                for row in side["answers"][:2]
            ]
    return found
