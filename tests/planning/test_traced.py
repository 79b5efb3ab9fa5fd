"""A GPU's plan against the tensors that real steps allocate, and the FLOPs that they compute."""

import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from gptlab.benchmarks.stand_in import standing_in
from gptlab.config.compose import FINETUNE, compose
from gptlab.config.schema import LoraConfig
from gptlab.data.examples.batch import ExampleBatch
from gptlab.data.examples.store import Tokens
from gptlab.data.facts import DataFacts
from gptlab.engine.execution import checkpointed_layers
from gptlab.hardware.cards import imagine
from gptlab.hf.base import Base
from gptlab.hf.base_shape import base_shape
from gptlab.hf.model import HFModel
from gptlab.hf.weights import load_weights
from gptlab.model.gpt import GPT
from gptlab.model.workload import Workload
from gptlab.optim.optimizer import GPTOptimizer
from gptlab.planning.plan import plan
from gptlab.planning.sizing import preset_shape
from gptlab.tasks.sft import SFT
from tests.hf.support import LLAMA_8B, add_adapters

CONTEXT = 2048
# Every large tensor has two sizes among the tokens, the widths, the vocabulary and the adapters' rank. So
# with each of those divided by this, all 32 layers run on a CPU in 1/256 of the memory.
SHRINK = 16


class Allocations(TorchDispatchMode):
    """The bytes of the live tensors that operators have read or returned, and their peak."""

    def __init__(self):
        super().__init__()
        self.live, self.live_bytes, self.peak_bytes = set(), 0, 0

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        results = operator(*args, **(kwargs or {}))
        self.note(tree_leaves((args, results)))
        return results

    def note(self, values):
        for tensor in values:
            if isinstance(tensor, torch.Tensor) and id(storage := tensor.untyped_storage()) not in self.live:
                self.live.add(id(storage))
                self.live_bytes += storage.nbytes()
                weakref.finalize(storage, self._freed, id(storage), storage.nbytes())
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def _freed(self, key, size):
        self.live.remove(key)
        self.live_bytes -= size


def plan_8b():
    words = ["base=8b", "finetune.method=qlora", "gpu=8gb", "gpu.compile=false", "gpu.cuda_graphs=false"]
    request = compose(FINETUNE, words)
    workload = Workload(mean_tokens=CONTEXT, label_share=1.0, most_step_tokens=8 * CONTEXT)
    base = Base("8b", "8b", transformers.LlamaConfig(**LLAMA_8B))
    shape = base_shape(base, request.config, CONTEXT, workload)
    data = DataFacts.assumed(10**6, 10**5, shape.vocab_size, 500)
    return plan(request, imagine(request.config.gpu).hardware, data, SFT(), shape)


def shrunk_8b(folder):
    widths = {key: LLAMA_8B[key] // SHRINK for key in ("vocab_size", "hidden_size", "intermediate_size")}
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA_8B | widths)).save_pretrained(folder)
    return Base.open(str(folder))


@pytest.mark.slow
def test_qlora_of_an_8b_model_allocates_what_its_plan_for_8_gb_says(tmp_path):
    made = plan_8b()
    run, shape, tokens = made.execution, made.model, CONTEXT // SHRINK

    network = load_weights(shrunk_8b(tmp_path), "qlora", torch.bfloat16, "cpu")
    add_adapters(network, LoraConfig(rank=LoraConfig.rank // SHRINK))
    small = replace(
        shape, context=tokens, vocab_size=shape.vocab_size // SHRINK, d_head=shape.head_dim // SHRINK
    )
    batch = ExampleBatch([Tokens(np.arange(tokens), np.arange(tokens) > 0)] * run.micro_batch_size)
    with standing_in():
        model = HFModel(network)
        small_run = replace(run, loss_chunk_tokens=run.loss_chunk_tokens // SHRINK)
        model.accelerate(small, small_run, packing=True, device="cuda")
        optimizer = GPTOptimizer(model.parameters(), model.matrices(), made.optimizer)
        with Allocations() as traced:
            traced.note(optimizer.moment_tensors())
            for weight in optimizer.state:  # a run keeps its gradients' buffers between steps
                weight.grad = torch.zeros_like(weight)
            (micro_batch,) = batch.cut(model, run.micro_batch_size).micro_batches
            with model.autocast():
                loss = SFT().loss(model, micro_batch, 0.0)
            loss.backward()
            optimizer.step()

    peak = traced.peak_bytes
    if run.offload_activations:  # on a GPU, the embedding and the blocks' inputs would be in the host
        embedding = network.get_input_embeddings().weight
        layers = checkpointed_layers(run.gradient_checkpointing, shape.n_layer)
        peak -= embedding.nbytes + layers * run.micro_batch_size * tokens * embedding[0].nbytes
    real = peak * SHRINK**2 + made.memory.runtime
    assert made.memory_bytes == pytest.approx(real, rel=0.1) and real < made.capacity_bytes


@pytest.mark.parametrize("arch", ["modern", "gpt2"])
def test_the_flops_behind_every_estimate_of_speed_are_those_of_the_real_model(arch):
    shape = replace(preset_shape("gpt_nano", 1024, arch), context=64)
    model, ids = GPT(shape), torch.zeros(1, shape.context, dtype=torch.long)
    # The math kernel's attention is two plain products, which the counter sees.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        (model(ids) @ model.output_weight.T).sum().backward()
    assert counter.get_total_flops() == shape.context * shape.flops_per_token
