from gptlab.data.cache import content_digest  # shim
