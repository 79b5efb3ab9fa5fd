"""Tell a run from a Hugging Face model in `init`, without importing torch for the first."""

from dataclasses import replace
from pathlib import Path

from gptlab.config.compose import Request
from gptlab.config.schema import TrainConfig
from gptlab.files import user_path


def with_import(request: Request[TrainConfig]) -> Request[TrainConfig]:
    """An `init` that names a Hugging Face model now names its native copy."""
    config = request.config
    if not config.init or config.base or config.resume not in (None, "auto"):
        return request
    path = user_path(config.init)
    if not (path / "config.json").exists() and (
        path.exists() or (path.parent != Path() and path.parent.exists())
    ):
        return request  # a run, or a mistake in the path of one
    from gptlab.hf.importing import import_model

    return replace(request, config=replace(config, init=str(import_model(config.init))))
