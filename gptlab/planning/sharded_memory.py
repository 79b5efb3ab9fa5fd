from gptlab.planning.memory import ZERO_BUCKET_ELEMENTS  # noqa: F401  # shim
