"""The process in which a user's reward functions run: `python worker.py`, with pickles on stdin and stdout.

There a function has a main thread to itself, so it may set alarms, and one that hangs can be ended. Only the
standard library is imported, and the process ends with all that it started once its stdin closes.
"""

import asyncio
import importlib
import importlib.util
import inspect
import math
import os
import pickle
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, BinaryIO

_FOR_TRL = ("trainer_state", "log_extra", "log_metric")


class Misuse(Exception):
    """The function did not raise, but cannot be called or gave something other than rewards."""


def _module(place: str, loaded: dict[str, ModuleType]) -> ModuleType:
    if not place.lower().endswith(".py"):
        return importlib.import_module(place)
    if place not in loaded:
        sys.path.insert(0, str(Path(place).parent))  # for the files beside it
        name = f"checker_{len(loaded)}"
        spec = importlib.util.spec_from_file_location(name, place)
        assert spec and spec.loader
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        loaded[place] = module
    return loaded[place]


def _function(module: ModuleType, name: str) -> Callable[..., Any]:
    function = getattr(module, name, None)
    if callable(function):
        return function
    functions = (key for key, value in vars(module).items() if inspect.isfunction(value))
    raise Misuse(f"is no function; that file has {', '.join(functions) or 'none'}")


def _arguments(function: Callable[..., Any], offered: dict[str, Any]) -> dict[str, Any]:
    """Those that the function takes. A row's column that it needs and lacks is named."""
    parameters = inspect.signature(function).parameters.values()
    named = [
        parameter
        for parameter in parameters
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    for parameter in named:
        if parameter.default is parameter.empty and parameter.name not in offered:
            usual = ", ".join(name for name in offered if name not in _FOR_TRL)
            raise Misuse(f"takes {parameter.name}, but it is called by keyword with {usual}")
    if any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
        return offered
    return {parameter.name: offered[parameter.name] for parameter in named if parameter.name in offered}


def _as_rewards(result: Any, count: int) -> list[float | None]:
    values = result.tolist() if hasattr(result, "tolist") else result  # an array or a tensor
    if inspect.isgenerator(values) or isinstance(values, map):
        values = list(values)
    if not isinstance(values, list | tuple):
        raise Misuse(f"returned {type(result).__name__}, and not a list with a number for each completion")
    if len(values) != count:
        raise Misuse(f"returned {len(values)} rewards for {count} completions")
    rewards: list[float | None] = []
    for value in values:
        if value is not None and (not hasattr(value, "__float__") or math.isinf(value)):
            raise Misuse(f"returned {value!r:.60} as a reward, and not a finite number or None")
        rewards.append(None if value is None else float(value))
    return rewards


def _serve(request: Mapping[str, Any], loaded: dict[str, ModuleType], loop: asyncio.AbstractEventLoop) -> Any:
    function = _function(_module(request["place"], loaded), request["function"])
    offered = request["arguments"] | {
        "trainer_state": SimpleNamespace(**request["progress"]),
        "log_extra": lambda *_, **__: None,  # a run's figures are fixed before it starts
        "log_metric": lambda *_, **__: None,
    }
    result = function(**_arguments(function, offered))
    if inspect.isawaitable(result):
        result = loop.run_until_complete(
            result
        )  # in one loop for good, which the function's clients may hold
    return _as_rewards(result, len(offered["completions"]))


def _cause(error: BaseException) -> str:
    if isinstance(error, Misuse):
        return str(error)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    frames = [
        frame for frame in frames if not frame.filename.startswith(("<", sys.prefix, sys.base_prefix))
    ] or frames
    where = f" at {Path(frames[-1].filename).name}, line {frames[-1].lineno}" if frames else ""
    return f"raised {type(error).__name__}{where}: {' '.join(str(error).split()):.300}".rstrip(": ")


def _read(pipe: BinaryIO, requests: queue.SimpleQueue[bytes]) -> None:
    try:
        while True:
            requests.put(pickle.load(pipe))
    finally:
        if sys.platform != "win32":
            os.killpg(0, signal.SIGKILL)
        os._exit(0)


def main() -> None:
    # What a function prints goes to stderr, and it finds nothing to read.
    incoming, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the run finishes its step first
    signal.signal(
        signal.SIGTERM, lambda *_: None
    )  # a handler, since children would inherit an ignored signal
    requests = queue.SimpleQueue[bytes]()
    threading.Thread(target=_read, args=(incoming, requests), daemon=True).start()
    loaded, loop = dict[str, ModuleType](), asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    while True:
        request = pickle.loads(requests.get())
        try:
            reply = _serve(request, loaded, loop)
        except BaseException as error:  # the function may even call sys.exit
            reply = _cause(error)
        sys.stdout.flush()
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    main()
