from gptlab.data.chat import Chat  # shim
