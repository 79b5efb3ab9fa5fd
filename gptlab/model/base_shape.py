from gptlab.model.spec import BaseShape  # noqa: F401  # shim
