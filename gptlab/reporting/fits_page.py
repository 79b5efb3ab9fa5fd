from gptlab.reporting.diagnosis import render  # shim  # noqa: F401
