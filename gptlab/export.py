"""`python -m gptlab.export`: write a run's model for other tools."""

import sys
from functools import partial

from gptlab.config.command import Result, run_command
from gptlab.config.compose import EXPORT, Request
from gptlab.config.schema import ExportConfig
from gptlab.hardware.builds import warn_of_unusable_gpu
from gptlab.model_sources import confirm_base
from gptlab.reporting.results import print_export
from gptlab.runs.folder import RunFolder


def export(request: Request[ExportConfig]) -> Result:
    warn_of_unusable_gpu()
    run = RunFolder.open(request.config.run)
    confirm_base(run, request.config.base)
    # Torch takes seconds to import, which --help and a wrong path should not wait for.
    from gptlab.exporting.export import export as write

    result = write(run, request.config)
    print_export(result)
    return result


main = partial(run_command, EXPORT, export)

if __name__ == "__main__":
    sys.exit(main())
