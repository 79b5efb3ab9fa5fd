"""`python -m gptlab.runs`, the same as `gptlab runs`. This package has the verb's name."""

import sys

from gptlab.list_runs import main

if __name__ == "__main__":
    sys.exit(main())
