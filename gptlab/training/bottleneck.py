"""Which part of a run took more than its fair share of the time, and what to do about it."""

from collections.abc import Mapping

from gptlab.planning.settings import Plan
from gptlab.training.stopwatch import Phase

# Of the time after start-up.
FAIR_SHARES: dict[Phase, float] = {
    "data": 0.1,
    "optimizer": 0.35,
    "compile": 0.25,
    "validation": 0.25,
    "saving": 0.1,
}
_WORTH_SAVING_SECONDS = 3  # of any phase but the wait for data, which a short trial is meant to reveal


def find_bottleneck(seconds: Mapping[Phase, float], plan: Plan) -> tuple[Phase, str] | tuple[None, None]:
    total = sum(seconds.values()) - seconds["startup"]
    excess = {
        phase: seconds[phase] - fair * total
        for phase, fair in FAIR_SHARES.items()
        if seconds[phase] > max(fair * total, 0.1 if phase == "data" else _WORTH_SAVING_SECONDS)
    }
    if not excess:
        return None, None
    phase = max(excess, key=lambda name: excess[name])
    what, remedy = _advice(phase, plan)
    return phase, f"{what} took {seconds[phase] / total:.0%} of the time after start-up. {remedy}."


def _advice(phase: Phase, plan: Plan) -> tuple[str, str]:
    if phase == "data":
        workers = plan.loader.workers
        if plan.loader.preload:
            remedy = "Try data.workers=0" if workers else "Look for other programs that use the processor"
        else:
            remedy = f"Try data.preload=true, data.workers={workers + 2}, or a faster disk as GPTLAB_CACHE"
        return "Data is the bottleneck: waiting for it", remedy
    if phase == "optimizer":
        larger = f"A larger step, such as train.batch_size={4 * plan.step_size}, needs it less often"
        return "The optimizer", larger + ("; gpu.offload slows it" if plan.execution.offload else "")
    if phase == "compile":
        return "Compiling", "For a run this short, try gpu.compile=false"
    if phase == "validation":
        return "Validation", "Try a smaller data.val_fraction, or a larger train.val_every"
    if not plan.monitoring.background_saves:
        return "Saving", "Try a faster disk as out, or checkpoint.enabled=false when only speed matters"
    return "Saving", "Save less often (checkpoint.every_steps, train.val_every), or to a faster disk"
