"""`gptlab VERB key=value …`, the same as `python -m gptlab.VERB key=value …`."""

import importlib
import sys
from collections.abc import Sequence

from gptlab import __version__
from gptlab.errors import UserError, did_you_mean

VERBS = {
    "train": "train a GPT on a text",
    "finetune": "adapt a Hugging Face model or a run to examples",
    "prepare": "tokenize ahead of time, and describe the data",
    "diagnose": "check the set-up, and say what fits and how long it takes",
    "generate": "sample text from a run",
    "evaluate": "score a run on its validation split or on other data",
    "export": "write a model for transformers, llama.cpp or peft",
    "report": "write one page for a run, a comparison or a sweep",
    "bench": "measure speed and memory",
}


def main(words: Sequence[str] | None = None) -> int:
    verb, *rest = (sys.argv[1:] if words is None else words) or ["--help"]
    if verb in VERBS:
        return importlib.import_module(f"gptlab.{verb}").main(rest)
    if verb == "completion":
        return _completion(rest)
    if verb == "--version":
        print(f"gptlab {__version__}")
    elif verb in ("-h", "--help"):
        print("usage: gptlab VERB key=value ...\n")
        print("\n".join(f"  {name:<10}{job}" for name, job in VERBS.items()))
        print("\n`gptlab VERB --help` has examples.")
        print('For completion in bash, zsh or fish: eval "$(gptlab completion bash)"')
    else:
        print(
            f"error: Unknown verb {verb}.{did_you_mean(verb, VERBS)} Choices: {', '.join(VERBS)}.",
            file=sys.stderr,
        )
        return UserError.exit_status
    return 0


def _completion(words: Sequence[str]) -> int:
    from gptlab.config import completion, compose

    try:
        if len(words) == 2 and words[0] == "--line":  # as the scripts call it
            print(*completion.complete(words[1], compose.VERBS), sep="\n")
        else:
            print(completion.script_for(" ".join(words)), end="")
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_status
    return 0


if __name__ == "__main__":
    sys.exit(main())
