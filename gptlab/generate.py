"""`python -m gptlab.generate`: sample text from a run, or chat with it."""

import sys
from dataclasses import asdict
from functools import partial

from gptlab.config.command import Result, run_command
from gptlab.config.compose import GENERATE, Request
from gptlab.config.schema import GenerateConfig
from gptlab.errors import UserError
from gptlab.runs.folder import RunFolder
from gptlab.tasks import confirm_base


def generate(request: Request[GenerateConfig]) -> Result:
    config = request.config
    run = RunFolder.named(config.run, config.base)
    if run and config.run:
        confirm_base(run, config.base)
    if config.prompts is not None and (config.prompt or config.chat):
        raise UserError("prompts cannot be given with prompt or chat. Drop one.")
    # Torch takes seconds to import, which --help and a wrong path should not wait for.
    from gptlab.inference.api import complete_all, prompt_ids, sampling_of, with_system
    from gptlab.inference.prompts import read_prompts
    from gptlab.reporting.talking import (
        batch_size_given,
        chat,
        device_for,
        open_base,
        open_model,
        show_text,
        warn_of_cuts,
    )

    prompt_field = run.record().config.finetune.prompt_field if run else None
    prompts = None if config.prompts is None else read_prompts(config.prompts, prompt_field)
    sampling = sampling_of(config, run)
    hardware = device_for(request)
    model, change = open_model(run, request, hardware) if run else (open_base(request, hardware)[1], {})
    model = with_system(model, config)
    echo, show = config.raw or model.prompter.plain, partial(show_text, is_result=not config.json)
    if config.chat:
        return {"messages": chat(model, sampling, config.prompt, show), **change}
    if prompts is None:
        ids = prompt_ids(model, config.prompt, raw=config.raw)
        if echo:
            show(config.prompt)
        (completion,) = model.continue_all([ids], sampling, on_text=show)
        print(flush=True)
        warn_of_cuts(model, [completion], sampling)
        return asdict(completion) | change
    completions = complete_all(model, prompts, sampling, raw=config.raw, batch_size=batch_size_given(request))
    rows = []
    for number, (prompt, completion) in enumerate(zip(prompts, completions, strict=True), 1):
        show(f"--- {number}\n{prompt}" + ("" if echo else "\n") + completion.text + "\n")
        rows.append({"prompt": prompt, **asdict(completion)})
    warn_of_cuts(model, completions, sampling)
    return {"completions": rows, **change}


main = partial(run_command, GENERATE, generate)

if __name__ == "__main__":
    sys.exit(main())
