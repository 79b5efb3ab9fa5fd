from gptlab.data.readers.streams import MissingData  # shim
