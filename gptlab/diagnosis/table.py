"""Which presets fit which tiers, as the planner sees it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gptlab.config.compose import TRAIN, Request, compose
from gptlab.config.overrides import key_name
from gptlab.config.schema import TrainConfig
from gptlab.data.facts import DataFacts
from gptlab.hardware.cards import imagine
from gptlab.planning.fitting import DoesNotFit
from gptlab.planning.plan import plan
from gptlab.planning.sizing import PRESETS, ContextTooLong
from gptlab.tasks.pretrain import Pretrain

TIERS = ("8gb", "12gb", "16gb", "24gb", "h100")
MODELS = (*PRESETS, "gpt2")
_KEYS = ("fits", "seq_len", "batch_size", "recompute", "offload", "memory_bytes", "tokens_per_second")


def what_fits(config: TrainConfig, data: DataFacts, overrides: Sequence[str] = ()) -> list[dict[str, Any]]:
    """The data, the optimizer and the `train` keys are `config`'s."""
    tiers = {tier: compose(TRAIN, [f"gpu={tier}"]).config.gpu for tier in TIERS}
    kept = tuple(word for word in overrides if not key_name(word).startswith(("gpu", "model")))
    cells = []
    for model in MODELS:
        preset = compose(TRAIN, [f"model={model}"]).config.model
        for tier, gpu in tiers.items():
            card = imagine(gpu)
            assert card is not None
            asked = Request(replace(config, gpu=gpu, model=preset), kept)
            cell: dict[str, Any] = {"model": model, "gpu": tier}
            try:
                made = plan(asked, card.hardware, data, Pretrain()).to_dict()
                cells.append(cell | {key: made[key] for key in _KEYS})
            except (DoesNotFit, ContextTooLong) as refusal:
                cells.append(cell | {"fits": False, "refusal": str(refusal)})
    return cells
