"""`python -m gptlab.report`: one page for a run, for several laid over each other, or for a sweep."""

import sys
from functools import partial

from gptlab.config.command import Result, run_command
from gptlab.config.compose import REPORT, Request
from gptlab.config.schema import ReportConfig
from gptlab.files import user_path
from gptlab.hardware.builds import warn_of_unusable_gpu
from gptlab.reporting.reports import write_report


def report(request: Request[ReportConfig]) -> Result:
    warn_of_unusable_gpu()
    config, listed = request.config, request.config.compare or ""
    whole = listed and user_path(listed).exists()  # one folder, whose name may have a comma
    others = [listed] if whole else [name.strip() for name in listed.strip("[]").split(",") if name.strip()]
    result = write_report(config.run, others, config.to)
    print(f"Wrote {result['report']}")
    return result


main = partial(run_command, REPORT, report)

if __name__ == "__main__":
    sys.exit(main())
