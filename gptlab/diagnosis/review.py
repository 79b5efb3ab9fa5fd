"""Checks of the data and the config, from the plan alone."""

from gptlab.data.tokens import DataFacts
from gptlab.diagnosis.checks import Check
from gptlab.planning.hyperparameters import TOKENS_PER_PARAMETER
from gptlab.planning.settings import Plan
from gptlab.planning.sizing import data_verdict
from gptlab.planning.speed import step_time
from gptlab.units import format_count, format_duration, format_number

_LONGEST_SECONDS = 7 * 86400
_FEWEST_TOKENS = 2048  # a GPU's matrix products are far below their peak on fewer


def check_data(data: DataFacts, parameters: int | None) -> list[Check]:
    size = (
        f"{format_count(data.train_tokens)} tokens in {format_number(data.documents, 'document')}, "
        f"and {format_count(data.val_tokens)} held out; {data.tokenizer}, {data.vocab_size:,} tokens"
    )
    if parameters is None:
        return [Check("size", size)]
    ratio = data.train_tokens / parameters
    finding = (
        f"{ratio:,.{0 if ratio >= 10 else 2 if ratio >= 0.1 else 4}f} tokens for each parameter, where about "
        f"{TOKENS_PER_PARAMETER} is ideal"
    )
    if data_verdict(parameters, data.train_tokens) == "too little":
        remedy = "Add text, choose a smaller model, or set model.dropout=0.2."
        return [
            Check("size", size),
            Check("supply", f"{finding}. The model would learn the text by heart.", remedy),
        ]
    return [Check("size", size), Check("supply", finding)]


def check_config(plan: Plan, *, idle_gpu: bool) -> list[Check]:
    """`idle_gpu` says that this machine has a GPU which the plan leaves out."""
    # The data's own line has the first of these.
    checks = [
        Check.from_message("warning", text)
        for text in plan.warnings
        if "too small for this model" not in text
    ]
    if idle_gpu:
        checks.append(Check("idle device", "This machine's GPU would stand idle.", "Use gpu=auto."))
    if (gpus := plan.hardware.gpus) and gpus < plan.layout.devices:
        finding = f"The plan is for {plan.layout.devices} GPUs, and this machine has {gpus}."
        checks.append(Check("devices", finding, f"Here, give parallel.devices={gpus}."))
    if plan.hardware.kind != "cpu" and not plan.model.varying_batches:
        checks += _underfed(plan)
    if plan.seconds > _LONGEST_SECONDS:
        remedy = "Give train.max_time, with model=auto to size the model for it."
        checks.append(Check("length", f"The run would take about {format_duration(plan.seconds)}.", remedy))
    return checks or [Check("settings", "no problem found")]


def _underfed(plan: Plan) -> list[Check]:
    run = plan.execution
    time = step_time(plan.model, plan.hardware, run, plan.global_batch_size, plan.optimizer.name, plan.layout)
    tokens = run.micro_batch_size * plan.seq_len
    if time.host_seconds <= 1.5 * time.device_seconds and tokens >= _FEWEST_TOKENS:
        return []
    reasons = {decision.key: decision.reason for decision in plan.decisions}
    if plan.accumulation == 1:
        remedy = f"Try train.batch_size={4 * plan.global_batch_size}, or a larger model."
    elif "memory" in reasons.get("gpu.batch_size", ""):
        remedy = "Memory allows no more. A smaller model would use the card better."
    else:
        remedy = "Use gpu.batch_size=auto and gpu.accumulation=auto."
    finding = (
        f"Micro-batches of {run.micro_batch_size} × {plan.seq_len} tokens would leave much of the GPU idle."
    )
    return [Check("idle device", finding, remedy)]
