"""Put a diagnosis together: plan for the card that was named, and time it if it is here."""

import logging
from dataclasses import asdict, dataclass, replace
from typing import Any

from gptlab.config.compose import Request
from gptlab.config.schema import GpuConfig, TrainConfig
from gptlab.data.tokens import DataFacts
from gptlab.diagnosis.checks import Check
from gptlab.diagnosis.dry_run import dry_run
from gptlab.diagnosis.review import check_config, check_data
from gptlab.diagnosis.setup import check_setup
from gptlab.hardware.cards import imagine
from gptlab.hardware.detect import choose_device, detect
from gptlab.hardware.facts import Hardware
from gptlab.model.spec import EXECUTION, BaseShape
from gptlab.optim.rules import rule_for
from gptlab.planning.device import absence
from gptlab.planning.fitting import DoesNotFit
from gptlab.planning.layout import count_devices
from gptlab.planning.plan import plan
from gptlab.planning.settings import MEMORY, Plan
from gptlab.planning.sizing import ContextTooLong
from gptlab.tasks import task_for

log = logging.getLogger(__name__)

# The speed formula was fitted on one card, where it is within 7%. Other cards are given this much room.
FORMULA_RANGE = (0.6, 1.3)
_PLAN_KEYS = (
    *("precision", "batch_size", "accumulation", "compile", "recompute", "offload", "parameters"),
    *("memory_bytes", "capacity_bytes", "tokens_per_second", "seconds"),
)


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    sections: dict[str, list[Check]]
    hardware: Hardware  # that the plan is for
    present: bool
    plan: Plan | None
    refusal: DoesNotFit | ContextTooLong | None
    speed_basis: str | None = None
    speed_range: tuple[float, float] | None = None  # of an estimate, in tokens a second

    def to_dict(self) -> dict[str, Any]:
        values = self.plan.to_dict() if self.plan else self._refused()
        if self.plan and self.speed_range:
            values["seconds_range"] = [self.plan.at_rate(rate).seconds for rate in reversed(self.speed_range)]
        checks = [
            {"section": section, **asdict(check), "ok": check.ok}
            for section, own in self.sections.items()
            for check in own
        ]
        return values | {
            "ok": self.plan is not None and all(check["ok"] for check in checks),
            "present": self.present,
            "estimate": self.speed_range is not None,
            "speed_basis": self.speed_basis,
            "tokens_per_second_range": self.speed_range,
            "checks": checks,
        }

    def _refused(self) -> dict[str, Any]:
        values = {
            "fits": False,
            **dict.fromkeys(_PLAN_KEYS),
            "reasons": [str(self.refusal)],
            "warnings": [str(self.refusal)],
        }
        if isinstance(self.refusal, DoesNotFit):
            problem, run, memory = self.refusal.problem, self.refusal.run, self.refusal.memory
            values |= EXECUTION.dump(run) | {
                "parameters": problem.shape.parameters,
                "memory": MEMORY.dump(memory),
            }
            values |= {"memory_bytes": memory.total, "capacity_bytes": problem.capacity_bytes}
        return values


def diagnose(
    request: Request[TrainConfig],
    data: Any,
    assumed: tuple[DataFacts, BaseShape] | None = None,
    *,
    measure: bool,
) -> Diagnosis:
    """A fine-tune is never timed, since that would take its weights, and nor is a run on several devices."""
    config, task = request.config, task_for(request.config)
    facts, base = assumed or (data.facts, task.base_spec(config, data))
    rule_for(config.optim.rule_name).require(config.optim)
    here = detect(config.gpu)
    card = imagine(config.gpu) if absence(config.gpu, here) else None
    hardware = card.hardware if card else here
    devices = count_devices(config.parallel, 1 if hardware.gpus is None else hardware.gpus)
    hardware = hardware.shared_by(devices, threads_divided=False)
    if card:  # so that the planner takes it for the card that the file names
        request = replace(
            request, config=replace(config, gpu=replace(config.gpu, card=replace(config.gpu.card, name=None)))
        )
    refusal: DoesNotFit | ContextTooLong | None = None
    made = basis = span = None
    problems = []
    try:
        made = plan(request, hardware, facts, task, base)
    except DoesNotFit as error:
        refusal, problems = error, [Check("memory", error.cause, error.remedy)]
    except ContextTooLong as error:
        refusal, problems = error, [Check.from_message("context", str(error))]

    if made and measure and not card and made.layout.strategy == "single" and task.has_dry_run:
        log.info("Timing a few steps%s", ", after compiling" if made.execution.compile else "")
        timing = dry_run(config, made, data)
        made = made.at_rate(
            made.global_batch_size * made.seq_len / timing.step_seconds, timing.warm_up_seconds
        )
        basis = f"measured on {timing.steps} real steps" + (
            " of a part, and scaled up" if timing.scaled else ""
        )
        if timing.ran_out_of_memory:
            problems = [
                Check("memory", "The planned micro-batch ran out of memory.", "Give a lower gpu.memory_gb.")
            ]
    elif made:
        low, high = card.spread if card else (1, 1)
        span = (
            made.tokens_per_second * low * FORMULA_RANGE[0],
            made.tokens_per_second * high * FORMULA_RANGE[1],
        )
        basis = "an estimate, since this card is not here" if card else "an estimate"
    if made:
        idle_gpu = hardware.kind == "cpu" and choose_device(GpuConfig())[0] != "cpu"
        problems += check_config(made, idle_gpu=idle_gpu)

    shape = made.model if made else refusal.problem.shape if isinstance(refusal, DoesNotFit) else None
    sections = {
        "Set-up": check_setup(here, made, config.out),
        "Data": check_data(facts, shape.parameters if shape and not task.starts_trained else None),
        "Config": problems,
    }
    return Diagnosis(
        sections=sections,
        hardware=hardware,
        present=not card,
        plan=made,
        refusal=refusal,
        speed_basis=basis,
        speed_range=span,
    )
