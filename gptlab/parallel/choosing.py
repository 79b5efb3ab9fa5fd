"""The engine for a plan. Each is imported only when it is used, since some take seconds."""

from gptlab.parallel.engine import Engine
from gptlab.parallel.team import Ranks, Team
from gptlab.planning.settings import Plan


def engine_for(plan: Plan, team: Team) -> Engine:
    layout = plan.layout
    if not isinstance(team, Ranks):
        return Engine(plan, team)
    if layout.pipeline > 1:
        from gptlab.parallel.pipeline import Pipeline

        return Pipeline(plan, team)
    if layout.uses_dtensors:
        from gptlab.parallel.sharding import Sharded

        return Sharded(plan, team)
    if layout.strategy == "deepspeed":
        from gptlab.parallel.zero import Zero

        return Zero(plan, team)
    from gptlab.parallel.replicas import Replicas

    return Replicas(plan, team)
