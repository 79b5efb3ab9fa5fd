from gptlab.data.documents import normalise  # shim
