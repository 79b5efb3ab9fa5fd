from gptlab.runs.remote import Uploader  # noqa: F401  # shim
