from gptlab.hardware.detect import GpuSensors  # noqa: F401, I001  # shim
from gptlab.hardware.detect import is_out_of_memory  # noqa: F401  # shim
from gptlab.hardware.detect import memory_bytes  # noqa: F401  # shim
from gptlab.hardware.detect import peak_memory_bytes  # noqa: F401  # shim
from gptlab.hardware.detect import synchronize  # noqa: F401  # shim
