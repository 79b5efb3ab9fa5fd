from gptlab.hardware.cards import imagine  # noqa: F401  # shim
