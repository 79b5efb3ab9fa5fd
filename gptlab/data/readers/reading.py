from gptlab.data.readers import Tally  # shim
