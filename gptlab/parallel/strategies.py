"""What gptlab changes in each of Lightning's strategies."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch.plugins.environments import ClusterEnvironment

from gptlab.parallel.team import Ranks


class Joined(ClusterEnvironment):
    """The ranks have met already, and each has chosen its device. To Lightning, each is a node with one."""

    creates_processes_externally = True
    main_address, main_port = "", 0

    def __init__(self, team: Ranks) -> None:
        self._team = team

    @staticmethod
    def detect() -> bool:
        return False

    def world_size(self) -> int:
        return self._team.size

    def global_rank(self) -> int:
        return self._team.rank

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return self._team.rank

    def set_world_size(self, size: int) -> None:
        """It is the launcher's."""

    def set_global_rank(self, rank: int) -> None:
        """It is the launcher's."""


class WholeSteps:
    """Lightning runs a step inside the wrapper's forward pass. Here the step calls the wrapper."""

    lightning_module: Any
    precision_plugin: Any
    weights: Callable[[], dict[str, Any]]  # for a checkpoint

    def training_step(self, *arguments: Any) -> None:
        with self.precision_plugin.train_step_context():
            self.lightning_module.training_step(*arguments)

    def validation_step(self, *arguments: Any) -> None:
        with self.precision_plugin.val_step_context():
            self.lightning_module.validation_step(*arguments)

    def pre_backward(self, _loss: object) -> None:
        """The wrapper's own forward pass has prepared for it."""

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return self.weights()

    def optimizer_state(self, _optimizer: object) -> dict[str, Any]:
        return self.lightning_module.optimizer.state_dict()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: object, storage_options: Any = None
    ) -> None:
        """`storage_options` is a function that takes the checkpoint over, on every rank."""
        if storage_options is None:
            raise NotImplementedError("On several devices, checkpoints are saved through checkpoint.*.")
        storage_options(checkpoint)
