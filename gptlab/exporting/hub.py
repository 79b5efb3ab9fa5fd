"""An export's upload to the Hugging Face Hub. It replaces an earlier export, and nothing else."""

import hashlib
import json
import logging
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from gptlab import __version__
from gptlab.errors import UserError, is_network_error, one_line
from gptlab.exporting.card import CARD
from gptlab.extras import library
from gptlab.hardware.builds import command

if TYPE_CHECKING:
    from huggingface_hub import HfApi

log = logging.getLogger(__name__)

# The manifest lists an upload's files, so that the next upload can tell them from the user's.
MANIFEST = ".gptlab-export.json"
SPARE_CARD = "MODEL_CARD.md"  # the card's name if the user wrote or edited the README
_ADAPTER_CONFIG = "adapter_config.json"  # transformers loads an adapter wherever it finds this
# An export that came with no manifest is known by its card, and its files by the card's `library_name`.
_OUR_CARD = re.compile(
    r"library_name: (?P<library>\w+)\n.*?\n# (?P<name>[^\n]+)\n\nAn? [^\n]+ with gptlab [\d.]+\.\n", re.DOTALL
)
_UNEDITED_CARD = re.compile(
    r"---\n(?:(?:base_model|library_name|pipeline_tag): .+\n|tags:\n- gptlab\n)+---\n\n# .+\n\n.+\n\n"
    r"(?:\|.+\|\n)+\n```\w+\n[^`]+```\n"
)
_TOKENIZER_FILES = {
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.json", "merges.txt", "chat_template.jinja", "generation_config.json"),
}


def check_push(repository: str, *, public: bool) -> bool:
    """Check the name and the login before any work is done. Returns whether the upload will be public."""
    hub = library("huggingface_hub")
    try:
        hub.utils.validate_repo_id(repository)
        _, _ = repository.split("/")
    except ValueError as error:
        raise UserError(
            f"push={repository} is not a valid Hub name. Give it as in push=USER/NAME."
        ) from error
    if not hub.get_token():
        raise UserError("push= needs a login to the Hub. Run `hf auth login`, with a token that may write.")
    with _hub_errors(repository, "Nothing was written"):
        api = hub.HfApi()
        api.whoami()
        if not api.repo_exists(repository):
            return public
        is_public = not api.repo_info(repository).private
    if public and not is_public:
        log.warning("%s exists and stays private. Its settings on the Hub make it public.", repository)
    if is_public and not public:
        raise UserError(
            f"{repository} exists and is public. Give public=true to upload there, or another name."
        )
    return is_public


def push(repository: str, target: Path, files: Sequence[Path], card: str, *, public: bool) -> str:
    """Upload the files as one commit. Returns the repository's address."""
    hub = library("huggingface_hub")
    api = hub.HfApi()
    contents: dict[str, Path | bytes] = {path.name: path for path in files if path.name != CARD}
    state = "The export is whole. To upload it, export again with another to="
    log.info("Uploading to %s", repository)
    with _hub_errors(repository, state):
        present = set(api.list_repo_files(repository)) if api.repo_exists(repository) else set()
        earlier = _earlier_export(api, repository, present)
    users_files = present - earlier
    card_name = SPARE_CARD if CARD in users_files else CARD
    contents[card_name] = card.encode()
    if in_the_way := sorted(users_files & {*contents, _ADAPTER_CONFIG}):
        raise UserError(
            f"{repository} has {', '.join(in_the_way)}, which gptlab did not upload and will not replace. "
            f"The export in {target} is whole. Export again with another to=, and another name in push=."
        )
    manifest = {"files": sorted(contents), "card_sha256": _digest(card)}
    contents[MANIFEST] = json.dumps(manifest, indent=2).encode()
    operations = [
        hub.CommitOperationDelete(name, is_folder=False) for name in sorted(earlier - contents.keys())
    ]
    operations += [hub.CommitOperationAdd(name, content) for name, content in contents.items()]
    # `hf upload` removes no earlier files, so it is suggested only for an empty repository.
    if not present - {".gitattributes"} and target.is_dir():
        privacy = [] if public else ["--private"]
        state = (
            f"The export is whole, and `{command('hf', 'upload', repository, target, *privacy)}` uploads it"
        )
    with _hub_errors(repository, state):
        url = api.create_repo(repository, private=not public, exist_ok=True)
        api.create_commit(repository, operations, commit_message=f"Upload with gptlab {__version__}")
    if card_name != CARD:
        log.warning("The %s in %s is yours, so it stays. The model card is %s.", CARD, repository, card_name)
    return str(url)


def _earlier_export(api: "HfApi", repository: str, present: set[str]) -> set[str]:
    """The repository's files that came from gptlab. A card that has been edited is the user's."""

    def text_of(name: str) -> str:
        if name not in present:
            return ""
        with tempfile.TemporaryDirectory(prefix="gptlab-") as folder:
            path = api.hf_hub_download(repository, name, cache_dir=folder)
            return Path(path).read_bytes().decode("utf-8", errors="replace")

    readme, listing = text_of(CARD), text_of(MANIFEST)
    with suppress(ValueError, KeyError, TypeError):
        manifest = json.loads(listing)
        names = {*manifest["files"], MANIFEST}
        return present & (names if manifest["card_sha256"] == _digest(readme) else names - {CARD})
    if not (card := _OUR_CARD.search(readme)):
        return present & {MANIFEST}
    names = {
        "transformers": {"config.json", "model.safetensors", "Modelfile", *_TOKENIZER_FILES},
        "peft": {_ADAPTER_CONFIG, "adapter_model.safetensors", *_TOKENIZER_FILES},
        "gguf": {"model.gguf", "Modelfile"} if "ollama create" in readme else {f"{card['name']}.gguf"},
    }.get(card["library"], set())
    if _UNEDITED_CARD.fullmatch(readme):
        names.add(CARD)
    return present & {*names, MANIFEST}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


@contextmanager
def _hub_errors(repository: str, state: str) -> Iterator[None]:
    """Turn any failure into one message. `state` tells the user what became of the export."""
    try:
        yield
    except Exception as error:  # the Hub's client and its HTTP library each have their own error classes
        status = getattr(getattr(error, "response", None), "status_code", None)
        if is_network_error(error):
            remedy = "Check the network"
        elif status in (401, 403):
            remedy = "Run `hf auth login` with a token that may write there"
        else:
            remedy = "Try again"
        raise UserError(
            f"Cannot upload to {repository}: {one_line(error)[:300]}. {state}. {remedy}."
        ) from error
