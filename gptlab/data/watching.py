from gptlab.data.documents import Watcher  # shim
from gptlab.data.documents import unwatched  # shim
