"""An export's model card, and its upload to the Hugging Face Hub."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from gptlab import __version__
from gptlab.config.schema import ExportConfig
from gptlab.errors import UserError, is_network_error, one_line
from gptlab.hardware.builds import command
from gptlab.hf.base import library
from gptlab.runs.folder import RunFolder
from gptlab.runs.reading import Damage
from gptlab.tasks import task_for
from gptlab.units import format_count

log = logging.getLogger(__name__)

CARD = "README.md"
_LIBRARIES = {"hf": "transformers", "adapter": "peft"}
_LOADERS = {"hf": ("transformers", "AutoModelForCausalLM"), "adapter": ("peft", "AutoPeftModelForCausalLM")}


def model_card(run: RunFolder, name: str, network: Any, config: ExportConfig, commands: list[str]) -> str:
    """It names no local path, since an export is often shared."""
    record, damage = run.record(), Damage()
    summary = damage.summary(run)
    damage.warn()
    ended = summary if summary.get("status") == "finished" else {}
    described = config.weights in ("auto", ended.get("result_weights", "latest"))
    front = {
        "library_name": _LIBRARIES.get(config.format, "gguf"),
        "pipeline_tag": "text-generation",
        "tags": ["gptlab"],
    }
    origin, hub_base = task_for(record.config).origin(record)
    if hub_base:
        front["base_model"] = hub_base
    changes = [f"{config.prune:.0%} of the MLP channels pruned"] * bool(config.prune)
    changes += [
        f"{kind} weights" for kind in [config.quantize or config.dtype] if kind not in ("auto", "fp32")
    ]
    facts = {
        "architecture": network.config.model_type,
        "parameters": format_count(sum(parameter.numel() for parameter in network.parameters())),
        "context in training": f"{record.config.train.seq_len:,} tokens",
        "tokens trained on": "tokens" in ended and format_count(ended["tokens"]),
        "validation loss": described and "val_loss" in ended and f"{ended['val_loss']:.4f}",
        "changed after training": ", ".join(changes),
    }
    table = "".join(f"| {label} | {value} |\n" for label, value in facts.items() if value)
    use = "sh\n" + "\n".join(commands)
    if config.format in _LOADERS:
        (package, loader), place = _LOADERS[config.format], config.push or name
        use = f"python\nimport {', '.join(dict.fromkeys([package, 'transformers']))}\n\n"
        use += f"model = {package}.{loader}.from_pretrained({place!r})\n"
        use += f"tokenizer = transformers.AutoTokenizer.from_pretrained({place!r})"
    kind = "An adapter for a language model," if config.format.endswith("adapter") else "A language model"
    return (
        f"---\n{yaml.safe_dump(front)}---\n\n# {name}\n\n"
        f"{kind} {origin} with gptlab {__version__}.\n\n| | |\n|---|---|\n{table}\n```{use}\n```\n"
    )


def check_push(repository: str, *, public: bool) -> None:
    """Before the work, so that a wrong name or a missing login costs no time."""
    hub = library("huggingface_hub")
    try:
        hub.utils.validate_repo_id(repository)
        _, _ = repository.split("/")
    except ValueError as error:
        raise UserError(f"push={repository} is no name on the Hub. Give it as in push=USER/NAME.") from error
    if not hub.get_token():
        raise UserError("push= needs a login to the Hub. Run `hf auth login`, with a token that may write.")
    with _talking(repository, "Nothing was written"):
        (api := hub.HfApi()).whoami()
        is_public = api.repo_exists(repository) and not api.repo_info(repository).private
        if public and not is_public and api.repo_exists(repository):
            log.warning("%s exists and stays private. Its settings on the Hub make it public.", repository)
    if is_public and not public:
        raise UserError(
            f"{repository} exists and is public. Give public=true to upload there, or another name."
        )


def push(repository: str, target: Path, card: str, *, public: bool) -> str:
    """As one commit. Returns the repository's address."""
    hub, files = library("huggingface_hub"), sorted(target.iterdir()) if target.is_dir() else [target]
    contents: dict[str, Any] = {CARD: card.encode()} | {path.name: path for path in files}
    again = command("hf", "upload", repository, target, *["--private"] * (not public))
    log.info("Uploading to %s", repository)
    with _talking(repository, f"The export is whole, and `{again}` uploads it"):
        url = (api := hub.HfApi()).create_repo(repository, private=not public, exist_ok=True)
        additions = [hub.CommitOperationAdd(name, own) for name, own in contents.items()]
        api.create_commit(repository, additions, commit_message=f"Upload with gptlab {__version__}")
    return str(url)


@contextmanager
def _talking(repository: str, state: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the Hub's client and its HTTP library each have their own
        status = getattr(getattr(error, "response", None), "status_code", None)
        remedy = (
            "Run `hf auth login` with a token that may write there" if status in (401, 403) else "Try again"
        )
        remedy = "Check the network" if is_network_error(error) else remedy
        raise UserError(
            f"Cannot upload to {repository}: {one_line(error)[:300]}. {state}. {remedy}."
        ) from error
