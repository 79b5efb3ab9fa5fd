from gptlab.data.sources import DownloadError  # shim
