"""Load a run's model, without Lightning."""

from typing import Literal

import torch

from gptlab.data.tokenizer import load_tokenizer
from gptlab.hf.tuned import load_tuned
from gptlab.inference.models import TrainedModel, TunedModel
from gptlab.model.gpt import GPT
from gptlab.model.shape import GPTShape
from gptlab.runs.checkpoints import load_checkpoint
from gptlab.runs.folder import RunFolder
from gptlab.runs.index import CheckpointIndex


def load_run(
    run: RunFolder, which: Literal["latest", "best"] = "latest", device: str = "cpu"
) -> TrainedModel | TunedModel:
    checkpoint = load_checkpoint(CheckpointIndex(run.checkpoints), which)[1]
    if stored := run.record().get("base"):
        return TunedModel(*load_tuned(run, checkpoint["state_dict"], device), stored["plain"])
    with torch.device(device):
        model = GPT(GPTShape(**checkpoint["gptlab"]["shape"]))
    model.load_state_dict(
        {name.removeprefix("model."): value for name, value in checkpoint["state_dict"].items()}
    )
    return TrainedModel(
        model.to(device).eval(), load_tokenizer(run.vocabulary), checkpoint["gptlab"]["start_token"]
    )
