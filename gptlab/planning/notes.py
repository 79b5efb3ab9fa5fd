from gptlab.planning.settings import Decision, Notes  # noqa: F401  # shim
