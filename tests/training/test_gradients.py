"""`gpu.*` changes speed and memory, never what is learned: each setting against a plain backward pass."""

import copy
from dataclasses import replace
from unittest import mock

import pytest
import torch
from lightning.pytorch import Callback
from torch._dynamo.utils import counters
from torch.nn import functional as F

from gptlab.config.schema import GpuConfig
from gptlab.data.batches import Steps, Windows
from gptlab.data.examples.packing import IGNORE
from gptlab.hardware.detect import detect
from gptlab.model.accelerate import accelerate, use_fp8
from gptlab.runs.record import RunRecord
from gptlab.tasks.pretrain import Pretrain
from gptlab.training.datamodule import LanguageDataModule
from gptlab.training.module import LanguageModule
from gptlab.training.trainer import make_trainer, quiet_lightning
from tests.support import corpus, make_plan, randomised, relative_error, small_shape

SEQUENCES, TIME, VOCAB = 7, 32, 101
TOLERANCE = {"fp32": 2e-5, "bf16": 5e-2, "fp16": 5e-3}
TF32_TOLERANCE = 3e-3


def random_batch(seed):
    windows = torch.randint(VOCAB, (SEQUENCES, TIME + 1), generator=torch.Generator().manual_seed(seed))
    targets = windows[:, 1:].clone()
    # Passes then hold very different numbers of targets, and one may hold none.
    targets[0, 1:] = targets[1] = targets[4, :20] = IGNORE
    return Windows(windows[:, :-1], targets)


def plain_gradients(model, batch, smoothing):
    model = copy.deepcopy(model).double()
    logits = model.logits(model(batch.inputs))
    loss = F.cross_entropy(logits.flatten(0, 1), batch.targets.flatten(), label_smoothing=smoothing)
    loss.backward()
    return loss.item(), {name: parameter.grad for name, parameter in model.named_parameters()}


class Capture(Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        scale = scaler.get_scale() if scaler else 1
        self.gradients = {name: p.grad.cpu() / scale for name, p in module.model.named_parameters()}
        self.loss = module.train_loss.take()


class RandomSteps(Steps):
    def read(self, first, count):
        return random_batch(first // SEQUENCES)

    def on_device(self, item, device):
        return item.to(device)


class RandomBatches:
    """As much of a Dataset as the DataModule needs."""

    def __init__(self, count):
        self.count, self.facts = count, corpus(10**6, VOCAB)

    def steps(self, plan, first_sequence):
        return RandomSteps(global_batch_size=SEQUENCES, sequences=self.count * SEQUENCES)

    def validation(self, plan):
        return []


def run_steps(device, *words, steps=1, chunk_tokens=None):
    """The module, the model as it began, and the last step's gradients. The weights never change."""
    sizes = ["model.n_layer=2", "model.d_model=64", "model.n_head=2", f"train.seq_len={TIME}"]
    fixed = [
        f"train.batch_size={SEQUENCES}",
        f"train.max_steps={steps}",
        "gpu.precision=fp32",
        "gpu.compile=false",
    ]
    hardware = detect(GpuConfig(device=device))
    plan = make_plan(*sizes, *fixed, "gpu.cuda_graphs=false", *words, on=hardware, data=corpus(10**6, VOCAB))
    plan = replace(plan, optimizer=replace(plan.optimizer, lr=0.0, embedding_lr=0.0))
    if chunk_tokens:
        plan = replace(plan, execution=replace(plan.execution, loss_chunk_tokens=chunk_tokens))
    model = randomised(plan.model)
    accelerate(trained := copy.deepcopy(model), plan.execution, device)
    record = RunRecord(
        id="", requested={}, settled={"train": {"sampled_softmax": 0.0}}, data=corpus(10**6, VOCAB)
    )
    module, capture = LanguageModule(Pretrain(), trained, plan, record), Capture()
    with quiet_lightning():
        trainer = make_trainer(plan, [capture])
        trainer.limit_val_batches = 0
        trainer.fit(module, datamodule=LanguageDataModule(RandomBatches(steps), plan, module.clock))
    return module, model, capture


def check_gradients(device, *words, steps=1, chunk_tokens=None):
    module, model, capture = run_steps(device, *words, steps=steps, chunk_tokens=chunk_tokens)
    loss, expected = plain_gradients(model, random_batch(steps - 1), module.plan.label_smoothing)
    tolerance = TOLERANCE[module.plan.execution.precision]
    if device == "cuda":
        tolerance = max(tolerance, TF32_TOLERANCE)
    assert capture.loss == pytest.approx(loss, rel=tolerance)
    for name, gradient in expected.items():
        assert relative_error(capture.gradients[name], gradient) < tolerance, name
    assert module.fast_paths.uses("compiled_layers") == bool(module.plan.execution.compile)
    return module


@pytest.mark.parametrize("arch", ["modern", "gpt2"])
@pytest.mark.parametrize("batch_size", [1, 3, 7])
def test_the_size_of_a_forward_pass_leaves_gradients_unchanged(device, arch, batch_size):
    check_gradients(device, f"model.arch={arch}", f"gpu.batch_size={batch_size}")


@pytest.mark.parametrize("arch", ["modern", "gpt2"])
def test_recompute_leaves_gradients_unchanged(device, arch):
    assert check_gradients(device, f"model.arch={arch}", "gpu.recompute=true").model.gradient_checkpointing


def test_recompute_draws_the_same_dropout(device):
    kept, again = (
        run_steps(device, "model.dropout=0.3", f"gpu.recompute={on}")[2] for on in ("false", "true")
    )
    torch.testing.assert_close(again.gradients, kept.gradients)


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_chunks_of_the_loss_leave_gradients_unchanged(device, smoothing):
    check_gradients(device, f"train.label_smoothing={smoothing}", chunk_tokens=13)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_each_precision_gives_the_same_gradients_with_grouped_heads(device, precision):
    check_gradients(device, f"gpu.precision={precision}", "model.n_kv_head=1", "gpu.batch_size=4")


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["modern", "gpt2"])
def test_compiling_leaves_gradients_and_names_unchanged(device, arch):
    counters.clear()
    words = [f"model.arch={arch}", "gpu.compile=default", "train.label_smoothing=0.1"]
    module = check_gradients(device, *words, steps=3)
    assert not any("_orig_mod" in name for name in module.state_dict())
    # One graph each for a block, the last norm and the loss, however many blocks and steps there are.
    assert counters["stats"]["unique_graphs"] == 3 and not counters["graph_break"]


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "batch_size"), [("reduce-overhead", 3), ("max-autotune", 1)])
def test_each_compile_mode_works_with_accumulation_and_recompute(device, mode, batch_size):
    precision = "bf16" if detect(GpuConfig(device=device)).native_bf16 else "fp32"
    words = [
        f"gpu.compile={mode}",
        f"gpu.precision={precision}",
        "gpu.cuda_graphs=auto",
        "gpu.recompute=true",
    ]
    module = check_gradients(device, *words, f"gpu.batch_size={batch_size}", steps=5)
    assert module.fast_paths.uses("cuda_graphs") == (device == "cuda")


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_cuda_graphs_leave_gradients_unchanged(precision):
    words = ["gpu.cuda_graphs=true", "gpu.batch_size=3", f"gpu.precision={precision}"]
    assert check_gradients("cuda", *words, steps=5).fast_paths.uses("cuda_graphs")


def test_a_compiler_that_fails_is_announced_and_the_step_is_still_right(monkeypatch, caplog):
    def broken(*_, **__):
        raise RuntimeError("the compiler is broken")

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", broken)
    module, model, capture = run_steps("cpu", "gpu.compile=default", "gpu.batch_size=3", steps=2)
    assert not module.fast_paths.uses("compiled_layers")
    assert caplog.text.count("goes on without compiled layers") == 1
    torch.testing.assert_close(
        capture.gradients, plain_gradients(model, random_batch(1), 0)[1], check_dtype=False
    )


@pytest.mark.parametrize("arch", ["modern", "gpt2"])
@pytest.mark.parametrize("recompute", ["false", "true"])
def test_onednns_products_leave_gradients_unchanged(arch, recompute, monkeypatch):
    if not torch.backends.mkldnn.is_available():
        pytest.skip("needs oneDNN")
    monkeypatch.setattr("gptlab.hardware.detect.onednn_is_faster", lambda: True)
    with torch.profiler.profile() as trace:
        check_gradients("cpu", f"model.arch={arch}", f"gpu.recompute={recompute}", "gpu.batch_size=3")
    assert "mkldnn::_linear_pointwise" in {event.name for event in trace.events()}


def test_fp8_gives_nearly_the_same_gradients(device, monkeypatch, caplog):
    """A CPU emulates it."""
    if device == "cuda" and not detect(GpuConfig()).native_fp8:
        pytest.skip("needs a card with fp8")
    found = replace(detect(GpuConfig(device=device)), native_fp8=True)
    monkeypatch.setitem(globals(), "detect", lambda _: found)
    module, model, capture = run_steps(device, "gpu.precision=fp8")
    expected = plain_gradients(model, random_batch(0), 0)[1]
    errors = [relative_error(capture.gradients[name], gradient) for name, gradient in expected.items()]
    assert 0.02 < max(errors) < 0.4 and "does not work" not in caplog.text
    assert module.state_dict().keys() == {f"model.{name}" for name in expected}
    with torch.no_grad():  # a sample has any number of tokens
        assert module.model(torch.zeros(1, 3, dtype=torch.long, device=module.device)).shape[1] == 3


def test_fp8_kernels_that_fail_are_announced_and_left_out(monkeypatch, caplog):
    model = randomised(small_shape())
    monkeypatch.setattr(
        "torchao.float8.float8_linear.Float8Linear.forward", mock.Mock(side_effect=RuntimeError("no"))
    )
    use_fp8(model, "cpu")
    assert "fp8 does not work" in caplog.text and type(model.blocks[0].mlp.up) is torch.nn.Linear


@pytest.mark.slow
def test_the_compiled_optimizer_takes_the_same_steps(run_train, capsys):
    plain, compiled = (run_train(f"gpu.compile={mode}") for mode in ("false", "reduce-overhead"))
    assert compiled["val_loss"] == pytest.approx(plain["val_loss"], abs=1e-4)
    assert "failed" not in capsys.readouterr().err


def test_an_optimizer_that_does_not_compile_is_announced_and_still_steps(monkeypatch, run_train, capsys):
    monkeypatch.setattr(
        "torch._inductor.compile_fx.compile_fx", mock.Mock(side_effect=RuntimeError("broken"))
    )
    plain, compiled = (run_train(f"gpu.compile={mode}") for mode in ("false", "reduce-overhead"))
    assert compiled["val_loss"] == pytest.approx(plain["val_loss"], abs=1e-4)
    assert "Compiling the optimizer failed" in capsys.readouterr().err
