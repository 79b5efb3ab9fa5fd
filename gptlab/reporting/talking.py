"""A trained model at the terminal: opening it, reading prompts, and keeping a conversation."""

import logging
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from typing import Any

from gptlab.config.compose import Request
from gptlab.config.output import verbatim
from gptlab.data.chat.conversations import Message
from gptlab.engine.generation import Completion, Sampling, TextModel
from gptlab.errors import UserError, printable
from gptlab.hardware.detect import detect
from gptlab.hardware.facts import Hardware
from gptlab.inference.api import load_base, load_run, within_context
from gptlab.inference.compression import quantize, quantize_and_measure, validation_samples
from gptlab.planning.device import absence
from gptlab.reporting.results import print_change
from gptlab.runs.folder import RunFolder
from gptlab.units import format_number

log = logging.getLogger(__name__)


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


def open_base(request: Request[Any], hardware: Hardware) -> tuple[Any, TextModel]:
    """A model that gptlab did not train, under the template that `finetune` would give it."""
    from gptlab.hf.weights import choose_chat
    from gptlab.tasks.bases import find_base
    from gptlab.tasks.sft import ChatPrompter

    config = request.config
    base = find_base(config.base, config.weights)
    template = choose_chat(base, config.finetune.template if hasattr(config, "finetune") else "auto")
    if template.origin.startswith("a plain") and not getattr(config, "raw", False):
        remedy = " raw=true leaves it out." if hasattr(config, "raw") else ""
        log.info("The template is %s.%s", template.origin, remedy)
    narrow = hardware.kind != "cpu" and hardware.native_bf16
    model = TextModel(
        load_base(base, hardware.kind, "bf16" if narrow else "fp32"), ChatPrompter(template, False)
    )
    if config.quantize:
        quantize(model.model)
    return base, model


def open_model(run: RunFolder, request: Request[Any], hardware: Hardware) -> tuple[TextModel, dict[str, Any]]:
    """The model, and its measures before and after if it is quantized."""
    config = request.config
    model = load_run(run, config.weights, hardware.kind, merge=getattr(config, "merge", False))
    if not config.quantize:
        return model, {}
    change = quantize_and_measure(model, validation_samples(run))
    with redirect_stdout(sys.stderr):  # stdout is the text's
        print_change(change)
    return model, change


def batch_size_given(request: Request[Any]) -> int | None:
    """A `gpu` file's size is meant for training, so only the command line's counts."""
    size = request.config.gpu.batch_size
    return size if request.given("gpu.batch_size") and size != "auto" else None


def show_text(text: str, *, is_result: bool) -> None:
    """In a file or a pipe, text that is the command's result is data, and is written exactly."""
    if is_result and not sys.stdout.isatty():
        print(text, end="", file=verbatim(sys.stdout), flush=True)
    else:
        print(printable(text), end="", flush=True)


def warn_of_cuts(model: TextModel, completions: Sequence[Completion], sampling: Sampling) -> None:
    """A server would let these answers go on. A model that continues text has no end to miss."""
    cut = sum(completion.stop == "length" for completion in completions)
    if cut and not model.prompter.plain:
        what = format_number(cut, "answer")
        log.warning("max_tokens=%d cut %s short. Raise it to see the rest.", sampling.max_tokens, what)


def chat(model: TextModel, sampling: Sampling, opening: str, show: Callable[[str], None]) -> list[Message]:
    """Each line of stdin is a turn. A model with no template answers with one line."""
    messages: list[Message] = []
    typed = sys.stdin.isatty()
    if typed:
        print("Ctrl-D ends the conversation, and /reset starts a new one.")
    if model.prompter.plain:
        sampling = replace(sampling, stop=(*sampling.stop, "\n"))
    while True:
        if typed and not opening:
            show("> ")
        line, opening = opening or sys.stdin.readline(), ""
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
            warn_of_cuts(model, [answer], sampling)
            messages = [*asked, {"role": "assistant", "content": answer.text}]
