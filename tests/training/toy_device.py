"""Run features on a second device whose tensors refuse to meet the host's, as a GPU's do.

The device cannot be unregistered, so this is a program of its own. It prints each feature's error, if any.
"""

import json
import traceback
from types import SimpleNamespace

import numpy as np
import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from gptlab.data.batches import TrainingSteps, ValidationWindows
from gptlab.data.examples.batch import ExampleBatch
from gptlab.data.examples.store import Tokens
from gptlab.engine.generation import Sampling, TextModel
from gptlab.optim.optimizer import GPTOptimizer
from gptlab.runs.saver import Saver
from gptlab.tasks.pretrain import Pretrain
from tests.hf.support import accelerated, adapted, loss_and_gradient
from tests.support import make_plan, randomised, small_shape

aten = torch.ops.aten
MAY_MIX = (aten.copy_.default, aten.index.Tensor, aten.index_put_.default, aten._index_put_impl_.default)


class Backend(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, *_):
        return torch.get_rng_state()

    def set_rng_state(self, *_):
        pass

    def device(self, *_):
        return torch.device("cpu")


_setup_privateuseone_for_python_backend("toy", Backend())
TOY = torch.device("toy:0")


class Toy(torch.Tensor):
    def __new__(cls, host):
        shape = {"strides": host.stride(), "storage_offset": host.storage_offset(), "dtype": host.dtype}
        (made := torch.Tensor._make_wrapper_subclass(cls, host.shape, **shape, device=TOY)).host = host
        return made

    def tolist(self):
        return self.host.tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, _types, given, named):
        on_host = [
            t for t in tree_leaves((given, named)) if isinstance(t, torch.Tensor) and not isinstance(t, Toy)
        ]
        if any(tensor.ndim for tensor in on_host) and not (operator in MAY_MIX and isinstance(given[0], Toy)):
            assert operator is aten.copy_.default, f"{operator} mixes the host's tensors with the device's"
        inner, inner_named = tree_map_only(Toy, lambda toy: toy.host, (given, named))
        leaves = (named.get("device") or TOY).type == "cpu" or (
            operator is aten.copy_.default and on_host and on_host[0] is given[0]
        )
        result = operator(*inner, **inner_named | ({"device": "cpu"} if "device" in named else {}))
        if leaves or result is None:
            return result
        return return_and_correct_aliasing(operator, given, named, tree_map_only(torch.Tensor, Toy, result))


LIBRARY = torch.library.Library("aten", "IMPL")
for name in ("empty.memory_format", "empty_strided", "arange", "arange.start", "arange.start_step"):
    packet, _, overload = name.partition(".")
    make = getattr(getattr(aten, packet), overload or "default")
    LIBRARY.impl(
        name, lambda *given, make=make, **named: Toy(make(*given, **named | {"device": "cpu"})), "PrivateUse1"
    )
LIBRARY.impl("_copy_from", lambda source, target, *_: (target.host.copy_(source), target)[1], "PrivateUse1")
torch.inference_mode = torch.no_grad  # a tensor subclass cannot make views in inference mode
torch.__future__.set_overwrite_module_params_on_conversion(True)


def pretraining(device, *words, arch="modern", boundary=None, checkpointing=False, offload=False):
    model, task = randomised(small_shape(arch)).to(device), Pretrain()
    model.gradient_checkpointing = checkpointing
    optimizer = GPTOptimizer(
        model.parameters(), model.matrices(), make_plan(*words).optimizer, offload=offload
    )
    tokens, losses = np.random.default_rng(0).integers(50, size=200), []
    for batch in ValidationWindows(
        tokens, seq_len=16, batch_size=4, part_tokens=200, boundary_token=boundary
    ):
        optimizer.zero_grad()
        for micro_batch in batch.to(device).cut(model, 2).micro_batches:
            losses.append(task.loss(model, micro_batch, 0.1))
            losses[-1].backward()
        optimizer.step()
        # A save copies everything to the host, and a resume brings it back.
        saved = Saver(None, keep=1, before=None, after=None)._copy({"optimizer": optimizer.state_dict()})
        assert all(t.device.type == "cpu" for t in tree_leaves(saved) if isinstance(t, torch.Tensor))
        optimizer.load_state_dict(saved["optimizer"])
    assert not offload or all(state["exp_avg"].is_cpu for state in optimizer.state.values())
    return [loss.item() for loss in losses]


def preloading(device):
    facts = SimpleNamespace(sources=[SimpleNamespace(train_tokens=99, weight=1)], fingerprint="a")
    data = SimpleNamespace(facts=facts, train=lambda: np.arange(99, dtype="<u2"))
    steps = TrainingSteps(data, seq_len=8, seed=0, preload=True, global_batch_size=2, sequences=4)
    return steps.on_device(steps[1], device).targets.flatten().tolist()


def fine_tuning(device, *, share=True, **settings):
    model = accelerated(adapted("llama").to(device), share=share, device="cuda", **settings)
    assert model.route.shares == share and model.route.kernel
    assert (
        model.to(device).network.get_input_embeddings().weight.is_cpu or "offload_activations" not in settings
    )
    examples = [Tokens(np.array([1, 2, 3, n, 5, n]), np.arange(6) > 1) for n in (7, 8, 9)]
    loss, gradient = loss_and_gradient(model, ExampleBatch(examples))
    return [loss, gradient.norm().item(), *decoding(device, model.eval())]


def decoding(device, model):
    prompter = SimpleNamespace(decode=lambda ids: "".join(map(chr, ids)), stop_ids=(), vocab_size=50)
    sampling = Sampling(max_tokens=5, temperature=1, seed=0, repetition_penalty=1.2)
    texts = TextModel(model.to(device), prompter).continue_all([[1, 2, 3], [4]], sampling)
    return [token for text in texts for token in text.token_ids]


def mixing(device):
    return (torch.ones(2, device=device) + torch.ones(2)).tolist()


FEATURES = {
    "a tensor left on the host": mixing,
    "Muon": pretraining,
    "document masks": lambda device: pretraining(device, arch="gpt2", boundary=3, checkpointing=0.5),
    "offload": lambda device: pretraining(device, "optim=adamw", offload=True),
    "adamw8bit": lambda device: pretraining(device, "optim=adamw8bit", arch="modern"),
    "preloaded tokens": preloading,
    "KV cache": lambda device: decoding(device, randomised(small_shape()).eval()),
    "shared prefixes": fine_tuning,
    "padded examples": lambda device: fine_tuning(device, share=False, packing=False),
    "offloaded activations": lambda d: fine_tuning(d, gradient_checkpointing=True, offload_activations=True),
}

if __name__ == "__main__":
    errors = {}
    for title, feature in FEATURES.items():
        try:
            np.testing.assert_allclose(feature(TOY), feature(torch.device("cpu")), rtol=1e-3)
        except Exception:
            errors[title] = traceback.format_exc()
    print(json.dumps(errors))
