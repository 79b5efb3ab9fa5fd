"""`python -m gptlab.finetune`: adapt a Hugging Face model or a gptlab run to examples."""

import sys
from collections.abc import Sequence

from gptlab.config.compose import FINETUNE
from gptlab.train import run_verb


def main(words: Sequence[str] | None = None) -> int:
    return run_verb(FINETUNE, words)


if __name__ == "__main__":
    sys.exit(main())
