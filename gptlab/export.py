"""`python -m gptlab.export`: write a run's model for other tools."""

import sys
from functools import partial

from gptlab.config.command import Result, run_command
from gptlab.config.compose import EXPORT, Request
from gptlab.config.schema import ExportConfig
from gptlab.reporting.results import print_change
from gptlab.runs.folder import RunFolder
from gptlab.units import format_size


def export(request: Request[ExportConfig]) -> Result:
    run = RunFolder.open(request.config.run)
    # Torch takes seconds to import, which --help and a wrong path should not wait for.
    from gptlab.exporting.export import export as write

    result = write(run, request.config)
    if "before" in result:
        print_change(result)
    print(f"Wrote {result['to']} ({format_size(result['size_bytes'])})")
    if "logit_difference" in result:
        print(f"Reloaded with transformers, its logits differ by at most {result['logit_difference']:.1e}.")
    return result


main = partial(run_command, EXPORT, export)

if __name__ == "__main__":
    sys.exit(main())
