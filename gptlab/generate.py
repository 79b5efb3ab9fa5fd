"""`python -m gptlab.generate`: sample text from a run, chat with it, or fill a table with its answers."""

import signal
import sys
from dataclasses import asdict
from functools import partial
from itertools import chain

from gptlab.config.command import Result, run_command
from gptlab.config.compose import GENERATE, Request
from gptlab.config.schema import GenerateConfig
from gptlab.errors import Interrupted, UserError
from gptlab.model_sources import confirm_base
from gptlab.runs.folder import RunFolder

# The functions below import what needs torch only once the keys are checked. That takes seconds, which
# --help and a wrong path should not wait for.


def generate(request: Request[GenerateConfig], *, is_called: bool = True) -> Result:
    """Unless it `is_called` from Python or asked for JSON, it keeps no answer that it has printed."""
    config = request.config
    run = RunFolder.named(config.run, config.base)
    if run and config.run:
        confirm_base(run, config.base)
    if config.prompts is not None and (config.prompt or config.chat):
        raise UserError("prompts cannot be given with prompt or chat. Drop one.")
    if config.to is not None or config.data.path is not None or config.data.hub:
        return _fill(request, run)
    return _write_text(request, run, is_called=is_called)


def _fill(request: Request[GenerateConfig], run: RunFolder | None) -> Result:
    from gptlab.data.table_files import destination

    config = request.config
    if config.data.path is None and not config.data.hub:
        raise UserError(f"to={config.to} takes a table with its answers. Give the table as data.path.")
    if config.to is None:
        raise UserError("The table's answers need a file to go to. Give one, as in to=filled.csv.")
    if config.prompt or config.prompts is not None or config.chat:
        raise UserError(
            "A table has its own prompts. Drop prompt, prompts and chat, or else data.path and to."
        )
    target = destination(config.to)

    from gptlab.hf.results import run_behind
    from gptlab.inference import tables
    from gptlab.inference.api import conversation_prompt_ids, sampling_of, with_system
    from gptlab.reporting.talking import batch_size_given, open_model, print_filled

    trained = run or run_behind(config.base or "")
    table = tables.open_table(config.data, config.finetune, trained)
    rows = iter(table)
    first_row = next(rows)  # so that a table with no prompts is refused before the model is loaded
    opened = open_model(run, request)
    model = with_system(opened.model, config)
    answerer = tables.Answerer(
        model,
        f"{opened.identity()} quantize={config.quantize} merge={config.merge}",
        sampling_of(config, run),
        partial(conversation_prompt_ids, model, system=config.system, raw=config.raw),
        tables.trained_form(trained),
        batch_size_given(request),
    )
    for_excel = tables.came_from_excel(config.data)
    result = tables.fill_table(chain([first_row], rows), answerer, target, for_excel=for_excel)
    result["warnings"] = table.warnings()
    print_filled(result)
    return result | opened.change


def _write_text(request: Request[GenerateConfig], run: RunFolder | None, *, is_called: bool) -> Result:
    from gptlab.inference.api import completions_of, prompt_ids, sampling_of, with_system
    from gptlab.inference.prompts import read_prompts
    from gptlab.reporting.talking import chat, open_model, show_text, warn_of_cuts

    config = request.config
    prompt_field = config.finetune.prompt_field or (
        run.record().config.finetune.prompt_field if run else None
    )
    prompts = None if config.prompts is None else read_prompts(config.prompts, prompt_field)
    sampling = sampling_of(config, run)
    opened = open_model(run, request)
    model = with_system(opened.model, config)
    continues_prompt = config.raw or model.prompter.plain
    show = partial(show_text, is_result=not config.json)
    if config.chat:
        return {"messages": chat(model, sampling, config.prompt, show), **opened.change}
    if prompts is None:
        ids = prompt_ids(model, config.prompt, raw=config.raw)
        if continues_prompt:
            show(config.prompt)
        (completion,) = model.continue_all([ids], sampling, on_text=show)
        print(flush=True)
        warn_of_cuts(model, [completion.stop], sampling)
        return asdict(completion) | opened.change
    separator, stops, rows = "" if continues_prompt else "\n", list[str](), []
    try:
        for prompt, completion in zip(
            prompts, completions_of(model, prompts, sampling, raw=config.raw), strict=True
        ):
            show(f"--- {len(stops) + 1}\n{prompt}{separator}{completion.text}\n")
            stops.append(completion.stop)
            if config.json or is_called:
                rows.append({"prompt": prompt, **asdict(completion)})
    except KeyboardInterrupt:
        written = f"{len(stops):,} of {len(prompts):,} answers are written."
        raise Interrupted(written, signal.SIGINT, {"completions": rows, **opened.change}) from None
    warn_of_cuts(model, stops, sampling)
    return {"completions": rows, **opened.change}


main = partial(run_command, GENERATE, partial(generate, is_called=False))

if __name__ == "__main__":
    sys.exit(main())
