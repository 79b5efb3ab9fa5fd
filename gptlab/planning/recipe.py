from gptlab.planning.hyperparameters import settle_optimizer, settle_schedule  # noqa: F401  # shim
