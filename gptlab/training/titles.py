"""What messages and reports call the fast paths. Neither should have to import torch for that."""

_TITLES = {
    "variable_length_attention": "variable-length attention",
    "triton_kernels": "Triton kernels",
    "fla_kernels": "fla-core's kernels",
    "cuda_graphs": "CUDA graphs",
}


def fast_path_title(name: str) -> str:
    return _TITLES.get(name, name.replace("_", " "))
