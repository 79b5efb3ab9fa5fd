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
    "export": "write a model for Ollama, llama.cpp, transformers or peft",
    "report": "write one page for a run, a comparison or a sweep",
    "runs": "list the runs under a folder, with their progress and results",
    "bench": "measure speed and memory",
}


def main(words: Sequence[str] | None = None) -> int:
    verb, *rest = (sys.argv[1:] if words is None else words) or ["--help"]
    if verb in VERBS:
        module = "list_runs" if verb == "runs" else verb  # gptlab.runs is a package
        return importlib.import_module(f"gptlab.{module}").main(rest)
    try:
        print(_answer(verb, rest).removesuffix("\n"))
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_status
    return 0


def _answer(word: str, rest: Sequence[str]) -> str:
    """What to print when the first word is no verb."""
    if word == "completion":
        from gptlab.config import completion, compose

        if len(rest) == 2 and rest[0] == "--line":  # as the scripts call it
            return "\n".join(completion.complete(rest[1], compose.VERBS))
        return completion.script_for(" ".join(rest))
    if word == "--version":
        return f"gptlab {__version__}"
    if word not in ("-h", "--help"):
        raise UserError(f"Unknown verb {word}.{did_you_mean(word, VERBS)} Choices: {', '.join(VERBS)}.")
    verbs = "".join(f"  {name:<10}{job}\n" for name, job in VERBS.items())
    return (
        f"usage: gptlab VERB [job.yaml] key=value ...\n\n{verbs}\n`gptlab VERB --help` has examples.\n"
        'For completion in bash, zsh or fish: eval "$(gptlab completion bash)"'
    )


if __name__ == "__main__":
    sys.exit(main())
