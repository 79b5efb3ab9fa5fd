"""Stop a run whose gradients stay non-finite."""

from gptlab.errors import GptlabError
from gptlab.planning.settings import Plan
from gptlab.training.callbacks.base import AfterStep

MOST_SKIPPED_IN_A_ROW = 10
_SCALE_HALVINGS = 20  # fp16 skips a step for each, on its way down to a loss scale that works


class Diverged(GptlabError):
    def __init__(self, finding: str, plan: Plan, first_bad_step: int) -> None:
        super().__init__(f"The run diverged: {finding}. {advice(plan)}")
        self.first_bad_step = first_bad_step  # the weights that it ended with were the first to fail


def advice(plan: Plan) -> str:
    wider = ", or gpu.precision=fp32" if plan.execution.precision == "fp16" else ""
    return f"Try an optim.lr below {plan.optimizer.lr:g}{wider}."


class Divergence(AfterStep):
    def after_step(self) -> None:
        progress, plan = self.progress, self.progress.plan
        if progress.row is None:  # looking would make the host wait for the device
            return
        streak = int(self.module.optimizer.skipped_in_a_row)
        if streak >= MOST_SKIPPED_IN_A_ROW + _SCALE_HALVINGS * (plan.execution.precision == "fp16"):
            finding = f"the gradient was not finite in the {streak} steps up to step {progress.step:,}"
            raise Diverged(finding, plan, progress.step - streak)
