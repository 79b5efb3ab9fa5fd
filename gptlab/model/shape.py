from gptlab.model.spec import GPTShape  # noqa: F401  # shim
