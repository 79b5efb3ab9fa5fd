"""A trained model at the terminal: opening it, showing its answers, and keeping a conversation."""

import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from gptlab.config.compose import Request
from gptlab.config.output import verbatim
from gptlab.config.schema import Precision
from gptlab.data.chat.conversations import Message
from gptlab.data.table_files import cell_text
from gptlab.engine.generation import Sampling, TextModel
from gptlab.errors import UserError, printable
from gptlab.hardware.detect import detect
from gptlab.hardware.facts import Hardware
from gptlab.hf.frozen import base_identity, load_base
from gptlab.inference.api import load_run, run_identity, within_context
from gptlab.inference.compression import quantize, quantize_and_measure, validation_samples
from gptlab.planning.device import absence
from gptlab.reporting.results import print_change
from gptlab.reporting.terminal import print_table
from gptlab.runs.folder import RunFolder
from gptlab.units import format_number

if TYPE_CHECKING:
    from gptlab.hf.base import Base

log = logging.getLogger(__name__)

_SHOWN_CHARACTERS = 60  # of a cell
_PROBLEMS = {
    "no_prompt": "no prompt",
    "not_asked": "a prompt that the model cannot take",
    "cut": "an answer that max_tokens cut short",
    "not_parsed": "an answer that is not JSON",
    "other_fields": "other fields than in training",
    "unknown_label": "a label that training never had",
}


def device_for(request: Request[Any]) -> Hardware:
    config = request.config
    hardware = detect(config.gpu)
    if cause := absence(config.gpu, hardware):
        log.warning("%s Running on %s (%s).", cause, hardware.name, hardware.kind)
    elif hardware.gpu_problem:
        log.warning("This machine's GPU is not used: %s.", hardware.gpu_problem)
    if request.given("gpu.precision") and config.gpu.precision not in ("auto", "fp32"):
        log.warning("gpu.precision applies to training only.")
    return hardware


class Opened(NamedTuple):
    model: TextModel
    identity: Callable[[], str]  # a text that changes whenever the weights do; it may have to hash files
    change: dict[str, Any]  # the size, speed and loss before and after, if a run was quantized


def open_model(run: RunFolder | None, request: Request[Any], hardware: Hardware | None = None) -> Opened:
    """The run's model, or with no `run` the one that `base` names."""
    config, hardware = request.config, hardware or device_for(request)
    if run is None:
        base, model = open_base(request, hardware)
        return Opened(model, partial(base_identity, base), {})
    # Taken before loading, so that a run which is still training never has old weights under a new identity.
    identity = run_identity(run, config.weights)
    model = load_run(run, config.weights, hardware.kind, merge=getattr(config, "merge", False))
    model = _with_gpu_keys(model, request)
    change: dict[str, Any] = {}
    if config.quantize:
        change = quantize_and_measure(model, validation_samples(run))
        with redirect_stdout(sys.stderr):  # stdout is for the generated text
            print_change(change)
    return Opened(model, lambda: identity, change)


def open_base(request: Request[Any], hardware: Hardware) -> tuple["Base", TextModel]:
    """A model that gptlab did not train, under the template that `finetune` would give it."""
    from gptlab.datasets.examples import ChatPrompter
    from gptlab.hf.chat import choose_chat
    from gptlab.model_sources.bases import find_base

    config = request.config
    base = find_base(config.base, config.weights)
    template = choose_chat(base, config.finetune.template)
    if template.origin.startswith("a plain") and not getattr(config, "raw", False):
        remedy = " raw=true leaves it out." if hasattr(config, "raw") else ""
        log.info("The template is %s.%s", template.origin, remedy)
    precision: Precision = "bf16" if hardware.kind != "cpu" and hardware.native_bf16 else "fp32"
    model = TextModel(load_base(base, hardware.kind, precision), ChatPrompter(template, False))
    if config.quantize:
        quantize(model.model)
    return base, _with_gpu_keys(model, request)


def _with_gpu_keys(model: TextModel, request: Request[Any]) -> TextModel:
    return replace(model, rows=batch_size_given(request), cuda_graphs=bool(request.config.gpu.cuda_graphs))


def batch_size_given(request: Request[Any]) -> int | None:
    """`gpu.batch_size` if it was typed. The one in a `gpu` file is meant for training."""
    size = request.config.gpu.batch_size
    return size if request.given("gpu.batch_size") and size != "auto" else None


def show_text(text: str, *, is_result: bool) -> None:
    """In a file or a pipe, text that is the command's result is data, and is written exactly."""
    if is_result and not sys.stdout.isatty():
        print(text, end="", file=verbatim(sys.stdout), flush=True)
    else:
        print(printable(text), end="", flush=True)


def warn_of_cuts(model: TextModel, stops: Sequence[str], sampling: Sampling) -> None:
    """Say how many answers `max_tokens` ended. A model that continues text has no end to miss."""
    cut = stops.count("length")
    if cut and not model.prompter.plain:
        what = format_number(cut, "answer")
        log.warning("max_tokens=%d cut %s short. Raise it to see the rest.", sampling.max_tokens, what)


def print_filled(result: Mapping[str, Any]) -> None:
    """Tell what `tables.fill_table` wrote, and which rows to read first."""
    *answer_columns, confidence_column, problem_column = result["added_columns"]
    if result["least_confident"]:
        print("The least confident answers:")
        rows = [
            [f"{row['row']:,}", *map(_brief, row["cells"]), f"{row['confidence']:.3g}"]
            for row in result["least_confident"]
        ]
        print_table(["row", *answer_columns, confidence_column], rows)
    for warning in result["warnings"]:
        log.warning("%s", warning)
    for kind, count in result["problems"].items():
        log.warning(
            "The column %s marks %s with %s.", problem_column, format_number(count, "row"), _PROBLEMS[kind]
        )
    print_written(result)


def _brief(cell: object) -> str:
    text = " ".join(cell_text(cell).split())
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}…"


def print_written(result: Mapping[str, Any]) -> None:
    rows, added = format_number(result["rows"], "row"), ", ".join(result["added_columns"])
    print(printable(f"Wrote {rows} to {result['to']}, with the new columns {added}."))


def chat(model: TextModel, sampling: Sampling, opening: str, show: Callable[[str], None]) -> list[Message]:
    """Each line of stdin is a turn. A model with no template answers with one line."""
    messages: list[Message] = []
    interactive = sys.stdin.isatty()
    if interactive:
        print("Ctrl-D ends the conversation, and /reset starts a new one.")
    if model.prompter.plain:
        sampling = replace(sampling, stop=(*sampling.stop, "\n"))
    while True:
        if interactive and not opening:
            show("> ")
        line = opening or sys.stdin.readline()
        opening = ""
        if not line:
            return messages
        if line.strip() == "/reset":
            messages = []
        elif line.strip():
            asked = [*messages, {"role": "user", "content": line.rstrip("\r\n")}]
            try:
                ids = within_context(model, model.prompter.conversation_ids(asked), "/reset starts anew")
            except UserError as error:  # a mistyped line should not end the conversation
                log.warning("%s", error)
                continue
            (answer,) = model.continue_all([ids], sampling, on_text=show, first_number=len(messages))
            print(flush=True)
            warn_of_cuts(model, [answer.stop], sampling)
            messages = [*asked, {"role": "assistant", "content": answer.text}]
