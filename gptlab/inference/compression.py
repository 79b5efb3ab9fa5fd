"""Quantization and pruning: make a trained model smaller, and measure what that costs."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from gptlab.data.examples.store import Tokens
from gptlab.datasets.dataset import Samples
from gptlab.engine.causal_lm import CausalLM
from gptlab.engine.generation import Sampling, TextModel
from gptlab.engine.scoring import label_logprobs
from gptlab.errors import UserError
from gptlab.extras import require
from gptlab.runs.folder import RunFolder
from gptlab.runs.resume import Start
from gptlab.tasks import task_for

if TYPE_CHECKING:
    from transformers import PreTrainedModel

log = logging.getLogger(__name__)

SAMPLE_TOKENS = 8192


def run_samples(run: RunFolder) -> Samples:
    """A few thousand tokens, spread over each of the training and the validation split."""
    config = run.record().config
    return task_for(config).data(Start.as_stored(run)).samples(SAMPLE_TOKENS, int(config.train.seq_len))


def validation_samples(run: RunFolder) -> list[Tokens]:
    try:
        return run_samples(run).val
    except UserError as error:
        log.warning("The loss is not compared, for want of the run's data. %s", error)
        return []


def quantize_and_measure(model: TextModel, samples: Sequence[Tokens]) -> dict[str, Any]:
    before = measure(model, samples)
    quantize(model.model)
    return {"before": before, "after": measure(model, samples)}


@torch.no_grad()
def measure(model: TextModel, samples: Sequence[Tokens]) -> dict[str, Any]:
    """The loss is on a part of the validation split, or None if the run's data is not at hand."""
    logprobs = label_logprobs(model.model, samples)
    loss = -float(torch.cat(logprobs).double().mean()) if any(map(len, logprobs)) else None
    prompts, greedy = [model.prompter.prompt_ids("", raw=True)], Sampling(max_tokens=32, temperature=0)
    speed = max(model.continue_all(prompts, greedy, endless=True)[0].tokens_per_second for _ in range(2))
    size = sum(map(_stored_bytes, model.model.parameters()))
    return {"size_bytes": size, "tokens_per_second": speed, "loss": loss}


def _stored_bytes(tensor: Any) -> int:
    if hasattr(tensor, "__tensor_flatten__"):  # a quantised one, which still calls itself fp32
        return sum(_stored_bytes(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    return tensor.nbytes


def quantize(model: CausalLM) -> Any:
    """Quantize in place, and return torchao's config. Embeddings and the output layer stay as they are."""
    torchao = require("torchao.quantization", "quantize=int8", extra="export")
    linear = (layer for layer in model.modules() if type(layer) is nn.Linear)
    layers = [layer for layer in linear if layer.weight is not model.output_weight]
    if not layers:
        raise UserError(
            "quantize=int8 takes plain linear layers, and this model has none: transformers' GPT-2 and 4-bit "
            "models have their own kinds. Drop quantize."
        )
    config = torchao.Int8WeightOnlyConfig(version=2)
    torchao.quantize_(model, config, lambda layer, _: layer in layers)
    return config


@torch.no_grad()
def prune(network: "PreTrainedModel", share: float, samples: Sequence[Tokens]) -> None:
    """Remove, from each MLP of a transformers model, the channels that add least to its output."""
    mlps = [layer for name, layer in network.named_modules() if name.endswith(".mlp")]
    gated = bool(mlps) and all(hasattr(mlp, "gate_proj") for mlp in mlps)
    if not gated and network.config.model_type != "gpt2":
        raise UserError(f"prune does not know the MLPs of a {network.config.model_type} model. Drop it.")
    outs = [mlp.down_proj if gated else mlp.c_proj for mlp in mlps]
    energy: dict[nn.Module, Any] = dict.fromkeys(outs, 0)

    def note(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        energy[layer] += inputs[0].float().square().sum(dim=(0, 1))

    hooks = [layer.register_forward_pre_hook(note) for layer in outs]
    for ids, _ in samples:
        network.base_model(input_ids=torch.from_numpy(ids)[None].to(network.device), use_cache=False)
    for hook in hooks:
        hook.remove()
    width = len(energy[outs[0]])
    tile = 32 if width >= 1024 else 8  # kernels and GGUF's blocks want round sizes
    kept = min(width - 1, max(1, tile * round(width * (1 - share) / tile)))
    channel_axis = 0 if gated else 1  # of the layers that write the channels; GPT-2 transposes its matrices
    for mlp, out in zip(mlps, outs, strict=True):
        importance = energy[out] * out.weight.float().square().sum(dim=channel_axis)
        best = importance.topk(kept).indices.sort().values
        out.weight = nn.Parameter(out.weight.index_select(1 - channel_axis, best))
        for layer in (mlp.gate_proj, mlp.up_proj) if gated else (mlp.c_fc,):
            layer.weight, layer.nf = nn.Parameter(layer.weight.index_select(channel_axis, best)), kept
            if layer.bias is not None:
                layer.bias = nn.Parameter(layer.bias[best])
    setattr(network.config, "intermediate_size" if gated else "n_inner", kept)
