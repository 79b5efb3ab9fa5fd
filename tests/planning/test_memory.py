"""The memory formulas against the tensors that the real model and optimizer keep."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from gptlab.benchmarks.texts import PLAIN_MODEL
from gptlab.config.schema import GpuConfig
from gptlab.engine.causal_lm import DTYPES
from gptlab.engine.documents import document_positions
from gptlab.hardware.detect import detect
from gptlab.model.accelerate import accelerate
from gptlab.model.gpt import GPT
from gptlab.optim.optimizer import GPTOptimizer
from gptlab.units import MIB
from tests.support import CPU, H100, corpus, make_plan


def _saved_bytes(plan, sequences):
    device, run = plan.hardware.kind, plan.execution
    model, saved = GPT(plan.model).to(device), {}
    accelerate(model, run, device)

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    ids = torch.ones(sequences, plan.seq_len, dtype=torch.long, device=device)
    ids[:, [23, 55]] = 0  # three documents in each row
    autocast = nullcontext() if run.precision == "fp32" else torch.autocast(device, DTYPES[run.precision])
    with autocast, torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        hidden = model(ids, document_positions(ids, plan.boundary_token))
    assert hidden.requires_grad
    return sum(saved.values())


@pytest.mark.quick_cases(10)
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize(
    "words",
    [
        "model.arch=modern",
        "model.arch=gpt2",
        "model.qk_norm=false",
        "model.n_kv_head=1",
        "model.dropout=0.1",
        "model.dropout=0.1 model.n_kv_head=1",
        "model.dropout=0.1 model.quick_dropout=false",
        "model.arch=gpt2 model.dropout=0.1",
        "data.mask_documents=true",
    ],
)
def test_a_blocks_formula_is_what_the_real_block_keeps(device, precision, words):
    def plan(layers):
        sizes = [f"model.n_layer={layers}", "model.d_model=128", "model.n_head=2", "train.seq_len=64"]
        fixed = [f"gpu.precision={precision}", "gpu.compile=false", "gpu.recompute=false", "model.dropout=0"]
        return make_plan(
            *sizes,
            *fixed,
            *words.split(),
            on=detect(GpuConfig(device=device)),
            data=corpus(10**5, 50, documents=9),
        )

    # Differences leave out the weights, and all that is not in a block.
    one, two = plan(1), plan(2)
    real = (_saved_bytes(two, 2) - _saved_bytes(two, 3) - _saved_bytes(one, 2) + _saved_bytes(one, 3)) / -64
    formula = one.model.block_bytes_per_token(one.execution, device)
    assert formula == pytest.approx(real, rel=0.04 if device == "cpu" else 0.15)


@pytest.mark.parametrize("optimizer", ["muon", "adamw", "adamw8bit"])
@pytest.mark.parametrize("arch", ["modern", "gpt2"])
def test_the_weights_and_moments_are_the_real_ones(arch, optimizer):
    plan = make_plan("model=gpt_micro", f"model.arch={arch}", f"optim={optimizer}", data=corpus(10**5, 1000))
    with torch.device("meta"):
        model = GPT(plan.model)
    states = GPTOptimizer(model.parameters(), model.matrices(), plan.optimizer).state.values()
    assert plan.memory.weights == plan.memory.gradients == sum(p.nbytes for p in model.parameters())
    assert plan.memory.optimizer == pytest.approx(sum(t.nbytes for s in states for t in s.values()), rel=0.02)


# Cases of `bench suite=memory`, with the peaks in MiB that they reached on an AMD EPYC.
@pytest.mark.parametrize(
    ("words", "vocab_size", "sequences", "context", "peak_mib"),
    [
        ("model=gpt_nano", 100, 16, 128, 615),
        ("model=gpt_nano", 100, 64, 256, 1220),
        ("model=gpt_nano gpu.recompute=true gpu.precision=fp32", 100, 64, 256, 1196),
        ("model=gpt_nano", 50257, 8, 128, 833),
        ("model=gpt_micro", 100, 4, 128, 807),
        ("model.n_layer=7 model.d_model=256 model.n_head=4 gpu.recompute=true", 100, 24, 512, 1187),
        ("model=gpt_small optim=adamw", 4096, 1, 256, 2230),
    ],
)
def test_a_cpus_estimate_errs_high_by_at_most_30_percent(words, vocab_size, sequences, context, peak_mib):
    sizes = [f"train.batch_size={sequences}", f"gpu.batch_size={sequences}", f"train.seq_len={context}"]
    fixed = [*PLAIN_MODEL, "gpu.compile=false", "checkpoint.enabled=false"]
    machine = replace(CPU, resident_bytes=484 * MIB, native_bf16=True)
    plan = make_plan(*words.split(), *sizes, *fixed, on=machine, data=corpus(300_000, vocab_size))
    assert 1 <= plan.memory_bytes / MIB / peak_mib <= 1.3


def test_only_a_cpus_estimate_has_a_margin():
    on_cpu, on_gpu = (make_plan("model=gpt_micro", on=machine).memory for machine in (CPU, H100))
    assert on_gpu.margin == 0 < on_cpu.margin
