from gptlab.hardware.facts import keep_freed_memory  # noqa: F401, I001  # shim
from gptlab.hardware.facts import peak_resident_bytes  # noqa: F401  # shim
