from gptlab.planning.recipes import sft_step_size as default_step_size  # noqa: F401  # shim
