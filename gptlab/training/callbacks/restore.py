"""Put back what a checkpoint holds besides the weights, just before the first step."""

from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from gptlab.training.module import LanguageModel


class Restore(Callback):
    """Lightning's own resume restarts the data and forgets the random state, so it is not used."""

    def __init__(self, module: LanguageModel, checkpoint: dict[str, Any]) -> None:
        self.module, self.checkpoint = module, checkpoint

    def on_train_start(self, trainer: Trainer, *_: object) -> None:
        module, own = self.module, self.checkpoint["gptlab"]
        module.optimizer.load_state_dict(self.checkpoint["optimizer_states"][0])
        module.optimizer.skipped_steps.fill_(own["progress"]["skipped_steps"])
        module.optimizer.skipped_in_a_row.fill_(own["skipped_in_a_row"])
        module.train_loss.update(*(part.to(module.device) for part in own["unlogged_loss"]))
        if loss_scale := self.checkpoint.get(type(trainer.precision_plugin).__name__):
            trainer.precision_plugin.load_state_dict(loss_scale)
        team, states = module.progress.team, [own, *own.get("other_ranks", ())]
        if team.size in (1, len(states)):  # with another count, each rank has been seeded anew
            state = states[team.rank - team.rank % module.plan.layout.tensor]
            torch.set_rng_state(state["cpu_random_state"])
            if module.device.type == "cuda" and state["cuda_random_state"] is not None:
                torch.cuda.set_rng_state(state["cuda_random_state"], module.device)
        self.checkpoint.clear()
