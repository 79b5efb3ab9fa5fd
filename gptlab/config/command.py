"""Run a verb as a command: Hydra's flags in, messages and an exit status out."""

import atexit
import gc
import os
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from gptlab.config.arguments import Arguments, read_arguments
from gptlab.config.compose import CONF_DIR, Request, Verb, config_errors, to_request, user_search_path
from gptlab.config.output import forgiving, forgiving_output, show_messages
from gptlab.errors import GptlabError, Interrupted
from gptlab.files import to_json
from gptlab.urls import redact

C = TypeVar("C")
Result = dict[str, Any]


def run_command(
    verb: Verb[C],
    job: Callable[[Request[C]], Result],
    words: Sequence[str] | None = None,
    *,
    sweep: Callable[[Arguments], Result] | None = None,
) -> int:
    """Run `job` on the composed config, or `sweep` under `-m`, and return the exit status."""
    show_messages()
    if sys.excepthook is sys.__excepthook__:  # a library's exception can quote the data
        sys.excepthook = lambda *error: traceback.print_exception(*error, file=forgiving(sys.stderr))
    if words is None:  # the process ends with this command, and a last garbage collection takes seconds
        atexit.register(gc.freeze)
    results: list[Result] = []

    def task(composed: DictConfig, overrides: list[str]) -> None:
        results.append(job(to_request(verb, composed, overrides, arguments.unchosen_keys)))

    try:
        with forgiving_output(to_stderr=True):  # it is not yet known whether stdout is for JSON alone
            arguments = read_arguments(sys.argv[1:] if words is None else words, verb.schema, verb.groups)
        with forgiving_output(to_stderr=arguments.json and arguments.runs):
            if arguments.help:  # Hydra would first load its plugins and compose the whole config
                print(OmegaConf.load(CONF_DIR / f"{verb.name}.yaml").hydra.help.template, end="")
            elif sweep and arguments.multirun and arguments.runs:
                results.append(sweep(arguments))
            else:
                run_hydra(verb, task, arguments)
    except GptlabError as error:
        label = "stopped" if error.exit_status > 128 else "error"
        print(f"{label}: {redact(str(error))}", file=forgiving(sys.stderr))
        if isinstance(error, Interrupted) and error.result and arguments.json:
            print(to_json(error.result))
        return error.exit_status
    except KeyboardInterrupt:
        print("stopped: interrupted.", file=forgiving(sys.stderr))
        return 128 + signal.SIGINT
    if arguments.json and results:
        print(to_json(results[0] if len(results) == 1 else {"jobs": results}))
    return 0


def run_hydra(
    verb: Verb[C], task: Callable[[DictConfig, list[str]], None], arguments: Arguments, *extra: str
) -> None:
    """Let Hydra handle its flags, and call `task` with the config and the overrides of each job."""

    def guarded(composed: DictConfig) -> None:
        overrides = OmegaConf.to_container(cast(Any, HydraConfig.get().overrides.task))
        try:
            task(composed, cast(list[str], overrides))
        except GptlabError as error:
            raise _PastHydra(error) from None

    verb.register()
    entry = hydra.main(str(CONF_DIR), verb.name, version_base="1.3")(guarded)
    # Hydra reads `sys.argv`, and prints and exits on an error unless asked to raise it.
    argv, full_error = sys.argv, os.environ.get("HYDRA_FULL_ERROR")
    words = [*arguments.flags, *arguments.overrides, *user_search_path(arguments.overrides), *extra]
    sys.argv, os.environ["HYDRA_FULL_ERROR"] = [argv[0], *words], "1"
    try:
        with config_errors():
            entry()
    except _PastHydra as carrier:
        raise carrier.args[0] from None
    except SystemExit as exit:
        if exit.code:  # Hydra exits with 0 after --hydra-help
            raise
    finally:
        sys.argv = argv
        del os.environ["HYDRA_FULL_ERROR"]
        if full_error is not None:
            os.environ["HYDRA_FULL_ERROR"] = full_error


class _PastHydra(BaseException):
    """Hydra would hold an Exception back until a sweep's other jobs had run, and add its own message."""
