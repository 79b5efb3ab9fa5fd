"""The plans for long examples and for a large mixture, against what steps at their real sizes allocate.

The steps run with no arithmetic: each result has its real shape, in memory that is never touched.
"""

import sys
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from transformers.integrations import replace_with_bnb_linear

from gptlab import api
from gptlab.config.compose import FINETUNE, TRAIN, compose
from gptlab.config.schema import LoraConfig
from gptlab.data.examples.batch import ExampleBatch
from gptlab.data.examples.store import Tokens
from gptlab.data.facts import DataFacts
from gptlab.engine import attention
from gptlab.errors import UserError
from gptlab.hardware.cards import imagine
from gptlab.hf.base import Base
from gptlab.hf.base_shape import base_shape
from gptlab.hf.experts import STACKS, is_groupable
from gptlab.hf.model import HFModel
from gptlab.hf.quantized_stack import QuantizedStack, replace_stack
from gptlab.hf.route import Route, register
from gptlab.hf.weights import QLORA_QUANTIZATION
from gptlab.model.workload import Workload
from gptlab.planning.fitting import DoesNotFit, longest_context
from gptlab.planning.plan import plan
from gptlab.tasks.pretrain import Pretrain
from gptlab.tasks.sft import SFT
from gptlab.units import GIB
from tests.hf.support import LLAMA_8B, QWEN_30B_A3B, add_adapters
from tests.planning.test_traced import Allocations

LLAMA = transformers.LlamaConfig(**LLAMA_8B | {"max_position_embeddings": 2**17})
CAPPED = transformers.Gemma2Config(
    **LLAMA_8B, head_dim=128, attn_logit_softcapping=None, tie_word_embeddings=False
)
MIXTURE = transformers.Qwen3MoeConfig(**QWEN_30B_A3B)


def planned(config, context, *words, host_bytes=None, base=None):
    request = compose(
        FINETUNE, ["base=big", "finetune.method=qlora", "gpu=24gb", "gpu.compile=false", *words]
    )
    workload = Workload(mean_tokens=context, label_share=1.0, most_step_tokens=8 * context)
    shape = base_shape(base or Base("big", "big", config), request.config, context, workload)
    hardware = replace(imagine(request.config.gpu).hardware, host_bytes=host_bytes)
    return plan(request, hardware, DataFacts.assumed(10**8, 10**6, shape.vocab_size, 500), SFT(), shape)


def longest(config, *words, **named):
    with pytest.raises(DoesNotFit) as refusal:
        planned(config, 2**18, *words, **named)
    return longest_context(refusal.value.problem, refusal.value.run)


class NoArithmetic(TorchDispatchMode):
    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator.is_view or operator is torch.ops.aten._unsafe_view.default:
            return operator(*args, **kwargs)
        if operator._schema.is_mutable:
            written = kwargs.get("out", kwargs.get("grad_input", args[0]))
            return written if operator._schema.returns else None
        args, kwargs = tree_map_only(torch.Tensor, lambda tensor: untouched(tensor, "meta"), (args, kwargs))
        results = operator(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        return tree_map_only(torch.Tensor, untouched, results)


def untouched(like, device="cpu"):
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)


class CardAllocations(Allocations):
    """With what FlashAttention allocates inside its backward pass: a sum in fp32, and ungrouped gradients."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        results = super().__torch_dispatch__(operator, types, args, kwargs)
        if "varlen_attn_backward" in str(operator):
            self.peak_bytes = max(self.peak_bytes, self.live_bytes + (4 + 2 + 2) * args[1].numel())
        return results


def in_4_bits(config):
    with torch.device("meta"):
        network = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    rounding = transformers.BitsAndBytesConfig(**QLORA_QUANTIZATION, bnb_4bit_compute_dtype=torch.bfloat16)
    replace_with_bnb_linear(network, ["lm_head"], rounding).is_loaded_in_4bit = True
    for module in list(network.modules()):
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, untouched(buffer))
        for name, weight in list(module.named_parameters(recurse=False)):
            values = torch.empty(weight.shape, dtype=torch.bfloat16)
            with NoArithmetic():
                loaded = type(weight)(values, **vars(weight) if hasattr(weight, "quant_state") else {})
                setattr(module, name, loaded.to("cpu"))
            if weight.ndim == 1:  # a norm is tried on real values
                values.fill_(1)
        if is_groupable(module):
            with NoArithmetic():
                for name in STACKS:
                    replace_stack(module, name, QuantizedStack(getattr(module, name)))
    return network


def traced_peak(config, made, layers):
    """The bytes on the card at the peak of a step, for that many of the model's layers."""
    sizes = {key: value for key, value in config.to_dict().items() if key != "layer_types"}
    config, run = type(config)(**sizes | {"num_hidden_layers": layers}), made.execution
    network = in_4_bits(config)
    add_adapters(network, LoraConfig())
    model, kernel = HFModel(network), attention.variable_length
    route = Route(
        register(kernel),
        kernel,
        packs=True,
        plain_head=True,
        logit_cap=getattr(config, "final_logit_softcapping", None),
    )
    probe = mock.Mock(**{"best_route.return_value": route})
    with mock.patch("gptlab.hf.model.Probe", return_value=probe):  # it would need real values
        model.accelerate(made.model, run, packing=True, device="cuda")
    example = Tokens(np.zeros(made.seq_len, dtype=np.int64), np.arange(made.seq_len) > 0)
    (micro_batch,) = (
        ExampleBatch([example] * run.micro_batch_size).cut(model, run.micro_batch_size).micro_batches
    )

    def offloading(pin_memory):
        return torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: (tensor.shape, tensor.dtype), lambda kept: torch.empty(kept[0], dtype=kept[1])
        )

    with mock.patch("gptlab.hf.model.save_on_cpu", offloading), NoArithmetic(), CardAllocations() as traced:
        trained = list(model.trained_weights().values())
        moments = [torch.empty_like(weight) for weight in 2 * trained]
        for weight in trained:
            weight.grad = torch.empty_like(weight)
        traced.note([*moments, *network.parameters()])
        with model.autocast():
            loss = SFT().loss(model, micro_batch, 0.0)
        loss.backward()
    return traced.peak_bytes - (
        network.get_input_embeddings().weight.nbytes if run.offload_activations else 0
    )


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it allocates many GiB that it never touches")
@pytest.mark.parametrize(
    ("config", "context", "words"),
    [
        (LLAMA, 2**17, []),
        (LLAMA, None, ["gpu.mlp_tile=0"]),
        (MIXTURE, 2048, ["gpu.recompute=true"]),
        (MIXTURE, None, []),
        (MIXTURE, 2048, ["gpu=h100", "gpu.recompute=false", "gpu.batch_size=1", "gpu.cuda_graphs=false"]),
        (CAPPED, None, []),
    ],
    ids=[
        "8B in tiles",
        "8B at its longest without",
        "30B",
        "30B at its longest",
        "30B kept whole",
        "capped logits",
    ],
)
def test_a_plan_holds_what_its_step_allocates(config, context, words):
    made = planned(config, context or longest(config, *words), *words)
    assert made.execution.gradient_checkpointing in (0, 1)  # so each further layer adds as much as the third
    two, three = (traced_peak(config, made, layers) for layers in (2, 3))
    real = two + (three - two) * (config.num_hidden_layers - 2) + made.memory.runtime
    if made.execution.offload:
        real -= 2 * made.model.trained_bytes
    print(f"{made.seq_len:,} tokens: {real / GIB:.1f} GiB, of {made.memory_bytes / GIB:.1f} planned")
    assert made.memory_bytes == pytest.approx(real, rel=0.1) and real < made.capacity_bytes


def test_tiles_come_last_and_lengthen_the_longest_example():
    whole = longest(LLAMA, "gpu.mlp_tile=0")
    assert planned(LLAMA, whole).execution.mlp_tile_tokens == 0
    assert planned(LLAMA, whole + 64).execution.mlp_tile_tokens > 0
    assert longest(LLAMA) > 1.5 * whole
    with pytest.raises(DoesNotFit, match=r"Try gpu\.mlp_tile=auto"):
        planned(LLAMA, whole + 64, "gpu.mlp_tile=0")


def test_a_tile_that_is_given_wins_or_is_refused():
    assert planned(LLAMA, 2048, "gpu.mlp_tile=300").execution.mlp_tile_tokens == 300
    request = compose(TRAIN, ["gpu=24gb", "gpu.mlp_tile=300"])
    with pytest.raises(UserError, match="it is for fine-tuning"):
        plan(request, imagine(request.config.gpu).hardware, DataFacts.assumed(10**8, 10**6, 512), Pretrain())


def test_the_host_must_hold_the_offloaded_activations():
    lengths = [longest(LLAMA, host_bytes=gib * GIB) for gib in (4, 17, 33)]
    assert lengths[0] < lengths[1] == 2**16 and lengths[2] == 2**17
    assert not planned(LLAMA, lengths[0], host_bytes=4 * GIB).execution.offload_activations


def test_a_30b_mixture_fits_24_gb_only_with_its_experts_in_4_bits():
    assert planned(MIXTURE, 2048).memory.weights < 17 * GIB
    with pytest.raises(DoesNotFit):
        planned(MIXTURE, 128, base=Base("big", "big", MIXTURE, experts_in_4_bits=False))


def test_diagnose_gives_the_longest_example_that_a_plan_accepts(tmp_path, capsys):
    LLAMA.save_pretrained(tmp_path)
    words = [f"base={tmp_path}", "gpu=16gb", "finetune.method=qlora"]
    tokens = api.diagnose(*words)["longest_context"]
    assert f"examples of up to {tokens:,} tokens fit; that needs" in "".join(capsys.readouterr())
    found = [api.diagnose(*words, f"train.seq_len={tokens + more}") for more in (0, 64)]
    assert [(one["fits"], one["longest_context"]) for one in found] == [(True, tokens), (False, tokens)]
