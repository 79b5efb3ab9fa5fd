from gptlab.planning.hyperparameters import MAX_EPOCHS, TOKENS_PER_PARAMETER  # noqa: F401  # shim
from gptlab.planning.sizing import PRESETS, complete_shape, data_verdict, preset_shape  # noqa: F401  # shim
