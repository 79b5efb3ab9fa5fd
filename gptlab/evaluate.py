"""`python -m gptlab.evaluate`: a model's loss and answers, on a run's validation split or on other data."""

import sys
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from gptlab.config.command import Result, run_command
from gptlab.config.compose import EVALUATE, Request
from gptlab.config.schema import EvaluateConfig
from gptlab.errors import UserError
from gptlab.model_sources import confirm_base
from gptlab.runs.folder import RunFolder
from gptlab.runs.trust import check_checker

if TYPE_CHECKING:
    from gptlab.engine.generation import TextModel


def evaluate(request: Request[EvaluateConfig]) -> Result:
    config = request.config
    run = RunFolder.named(config.run, config.base)
    if run and config.run:
        confirm_base(run, config.base)
    other_data = config.data.path or config.data.hub
    is_tuned = bool(run and run.record().base)
    if not (run or other_data):
        raise UserError("A base has no validation split. Give data.path, the examples to score it on.")
    if config.data.test_path is not None:
        raise UserError(f"data.test_path is for finetune. Here, give data.path={config.data.test_path}.")
    reward = config.finetune.reward
    if run and not reward and (record := run.record()).data.has_checker:
        reward = record.config.finetune.reward
        check_checker(reward, run, record, trust=config.trust)
    if (config.answers or config.to is not None) and run and not is_tuned and not reward:
        key = "answers=true" if config.answers else "to"
        raise UserError(f"{key} is for fine-tuned runs, and {run.path} only continues text. Drop it.")
    target = None
    if config.to is not None:
        from gptlab.data.table_files import destination

        target = destination(config.to)
        request = replace(request, config=replace(config, answers=True))
    if reward:
        return _rewards(request, run, reward, target)
    # Torch takes seconds to import, which --help and a wrong path should not wait for.
    from gptlab.reporting.verdict import print_comparison

    scores = _scores(request, run)
    holds_out = not run or run.stored_summary().get("held_out", True)
    scored = other_data or ("the validation split" if holds_out else "the training data")
    print(
        f"loss {scores['loss']:.4f}, perplexity {scores['perplexity']:.2f}, "
        f"{scores['bits_per_byte']:.3f} bits per byte, over {scores['tokens']:,} tokens of {scored}"
    )
    print_comparison(scores, run.record().metrics if run else (), with_base=is_tuned)
    return (scores | _write_answers(scores, config, run, target)) if target else scores


def _rewards(
    request: Request[EvaluateConfig], run: RunFolder | None, reward: str, target: Path | None
) -> Result:
    from gptlab.inference.rewarding import evaluate_rewards
    from gptlab.reporting.talking import batch_size_given, device_for, open_model, print_written
    from gptlab.reporting.verdict import print_rewards

    hardware = device_for(request)
    scores = evaluate_rewards(
        run,
        request.config,
        reward,
        lambda: open_model(run, request, hardware).model,
        device=hardware.kind,
        batch_size=batch_size_given(request),
        target=target,
    )
    print_rewards(scores)
    if target:
        print_written(scores)
    return scores


def _scores(request: Request[EvaluateConfig], run: RunFolder | None) -> Result:
    from gptlab.inference import api
    from gptlab.reporting.talking import batch_size_given, device_for, open_base, open_model

    config, hardware, batch_size = request.config, device_for(request), batch_size_given(request)
    quantization: Result = {}

    def load() -> "TextModel":
        opened = open_model(run, request, hardware)
        quantization.update(opened.change)
        return opened.model

    if run and not run.record().base:
        has_other_data = config.data.path is not None or config.data.hub
        return (
            asdict(api.evaluate(run, load(), config if has_other_data else None, batch_size)) | quantization
        )
    from gptlab.inference.comparing import compare_run, score_base

    if run:
        return compare_run(run, config, hardware.kind, load, batch_size) | quantization
    return score_base(*open_base(request, hardware), config, batch_size)


def _write_answers(scores: Result, config: EvaluateConfig, run: RunFolder | None, target: Path) -> Result:
    from gptlab.inference import tables
    from gptlab.reporting.talking import print_written

    table, for_excel = None, False
    if config.data.path is not None:
        table = tables.open_table(config.data, config.finetune, run)
        for_excel = tables.came_from_excel(config.data)
    form = tables.trained_form(run) if run else None
    written = tables.write_checked(scores, table, form, target, for_excel=for_excel)
    print_written(written)
    return written


main = partial(run_command, EVALUATE, evaluate)

if __name__ == "__main__":
    sys.exit(main())
