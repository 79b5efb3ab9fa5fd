"""Put a diagnosis together: plan for the card that was named, and time it if it is here."""

import logging
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from gptlab.config.compose import Request
from gptlab.config.schema import GpuConfig, TrainConfig
from gptlab.data.facts import DataFacts, TeacherFacts
from gptlab.diagnosis.checks import Check, check_config, check_data, check_setup
from gptlab.diagnosis.dry_run import dry_run
from gptlab.engine.execution import EXECUTION
from gptlab.errors import UserError
from gptlab.hardware.cards import AbsentCard, imagine
from gptlab.hardware.detect import choose_device, detect
from gptlab.hardware.facts import Hardware
from gptlab.model.shape import BaseShape
from gptlab.model_sources import source_for
from gptlab.optim.rules import rule_for
from gptlab.planning.device import absence
from gptlab.planning.experience import corrected
from gptlab.planning.fitting import DoesNotFit, longest_context
from gptlab.planning.layout import count_devices
from gptlab.planning.memory import offloaded_input_bytes
from gptlab.planning.plan import Recipe, plan
from gptlab.planning.settings import MEMORY, Plan
from gptlab.planning.sizing import ContextTooLong
from gptlab.tasks import task_for
from gptlab.units import format_number

log = logging.getLogger(__name__)

# The speed formula is within 25% of the figures that it was fitted to. Elsewhere it gets this much room.
_SLOWEST, _FASTEST = 0.6, 1.3
_MOST_POSITIONS = 2**17  # for a base that states no limit


class Longest(NamedTuple):
    """The longest example that a fine-tune's plan accepts."""

    tokens: int
    is_models_limit: bool  # whether the model's positions end before the memory does
    host_bytes: int  # what its offloaded activations take


@dataclass
class Diagnosis:
    hardware: Hardware  # the device that the plan is for
    present: bool  # whether that device is in this machine
    sections: dict[str, list[Check]] = field(default_factory=dict)
    plan: Plan | None = None
    refusal: DoesNotFit | ContextTooLong | None = None
    speed_basis: str | None = None
    speed_range: tuple[float, float] | None = None  # in tokens a second, if the speed is an estimate
    teacher: TeacherFacts | None = None
    longest: Longest | None = None

    def to_dict(self) -> dict[str, Any]:
        values = self.plan.to_dict() if self.plan else self._refused()
        if self.plan and self.speed_range:
            values["seconds_range"] = [self.plan.at_rate(rate).seconds for rate in reversed(self.speed_range)]
        checks = [
            {"section": section, **asdict(check), "ok": check.ok}
            for section, section_checks in self.sections.items()
            for check in section_checks
        ]
        return values | {
            "ok": self.plan is not None and all(check["ok"] for check in checks),
            "present": self.present,
            "estimate": self.speed_range is not None,
            "speed_basis": self.speed_basis,
            "tokens_per_second_range": self.speed_range,
            "longest_context": self.longest and self.longest.tokens,
            "checks": checks,
        }

    def _refused(self) -> dict[str, Any]:
        """The main keys of a plan, as far as they are known."""
        keys = ["precision", "batch_size", "accumulation", "compile", "recompute", "offload", "parameters"]
        keys += ["memory_bytes", "capacity_bytes", "tokens_per_second", "seconds"]
        said = [str(self.refusal)]
        values = {"fits": False, **dict.fromkeys(keys), "reasons": said, "warnings": said}
        if isinstance(self.refusal, DoesNotFit):
            problem, memory = self.refusal.problem, self.refusal.memory
            values |= EXECUTION.dump(self.refusal.run) | {"parameters": problem.shape.parameters}
            values |= {"memory": MEMORY.dump(memory), "memory_bytes": memory.total}
            values["capacity_bytes"] = problem.capacity_bytes
        return values


def target_of(
    request: Request[TrainConfig],
) -> tuple[Request[TrainConfig], Hardware, Hardware, AbsentCard | None]:
    """The request and the hardware to plan with, this machine's hardware, and the card if it is imagined."""
    config = request.config
    here = detect(config.gpu)
    card = imagine(config.gpu) if absence(config.gpu, here) else None
    hardware = card.hardware if card else here
    hardware = hardware.shared_by(count_devices(config.parallel, hardware.gpus), threads_divided=False)
    if card:  # so that the planner takes it for the card that the file names
        gpu = replace(config.gpu, card=replace(config.gpu.card, name=None))
        request = replace(request, config=replace(config, gpu=gpu))
    return request, hardware, here, card


def diagnose(
    request: Request[TrainConfig], data: Any, assumed: tuple[DataFacts, BaseShape] | None, *, measure: bool
) -> Diagnosis:
    """A fine-tune is never timed, since that would take its weights, and nor is a run on several devices."""
    config, task = request.config, task_for(request.config, data)
    source = source_for(config)
    facts, base = assumed or (data.facts, source.base_shape(data, task.workload(config, data)))
    rule_for(config.optim.rule_name).require(config.optim)
    request, hardware, here, card = target_of(request)
    found = Diagnosis(hardware, present=not card, teacher=facts.teacher)
    shape, problems = None, []
    try:
        made = plan(request, hardware, facts, task, base)
    except DoesNotFit as error:
        found.refusal, shape = error, error.problem.shape
        problems = [Check("memory", error.cause, error.remedy)]
    except ContextTooLong as error:
        found.refusal, problems = error, [Check.from_message("context", str(error))]
    else:
        if measure and not card and made.layout.strategy == "single" and source.has_dry_run:
            log.info("Timing a few steps%s", ", after compiling" if made.execution.compile else "")
            timing = dry_run(config, made, data)
            made = replace(made.at_rate(timing.tokens_per_second), warm_up_seconds=timing.warm_up_seconds)
            scaled = " of a part, and scaled up" if timing.scaled else ""
            found.speed_basis = f"measured on {timing.steps} real steps{scaled}"
            if timing.ran_out_of_memory:
                finding = "The planned micro-batch ran out of memory."
                problems = [Check("memory", finding, "Give a lower gpu.memory_gb.")]
        else:
            made = made if card else corrected(made)
            low, high = card.spread if card else (1, 1)
            throughput = made.tokens_per_second
            found.speed_range = (throughput * low * _SLOWEST, throughput * high * _FASTEST)
            found.speed_basis = "an estimate, since this card is not here" if card else "an estimate"
            if made.earlier_runs:
                found.speed_basis += f", corrected by {format_number(made.earlier_runs, 'earlier run')} here"
        found.plan, shape = made, made.model
        idle_gpu = hardware.kind == "cpu" and choose_device(GpuConfig())[0] != "cpu"
        problems += check_config(made, idle_gpu=idle_gpu)
    if base:
        found.longest = _longest_example(request, hardware, facts, task, base)
    found.sections = {
        "Set-up": check_setup(here, found.plan, config.out),
        "Data": check_data(facts, None if base or config.init else shape),
        "Config": problems,
    }
    return found


def _longest_example(
    request: Request[TrainConfig], hardware: Hardware, facts: DataFacts, task: Recipe, base: BaseShape
) -> Longest | None:
    """With every saving that the config leaves to the plan. None if no length fits."""

    def planned(tokens: int) -> Plan:
        most = max(tokens, base.workload.most_step_tokens)
        shape = replace(base, context=tokens).with_workload(most_step_tokens=most, step_examples=0)
        return plan(request, hardware, facts, task, shape)

    positions = base.most_positions or _MOST_POSITIONS
    try:
        try:
            made = planned(positions)
        except DoesNotFit as refusal:
            if not (tokens := longest_context(refusal.problem, refusal.run)):
                return None
            made = planned(tokens)
    except UserError:  # the config rules out such a length for another reason than memory
        return None
    host_bytes = offloaded_input_bytes(made.model, made.execution)
    return Longest(made.seq_len, made.seq_len == base.most_positions, host_bytes)
