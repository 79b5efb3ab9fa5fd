from gptlab.benchmarks.contest import shortest_run  # shim  # noqa: F401
