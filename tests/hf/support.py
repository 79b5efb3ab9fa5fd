"""Tiny random models with real tokenizers, made with no network."""

import copy
import json
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import numpy as np
import peft
import tokenizers
import torch
import transformers

from gptlab.config.compose import FINETUNE, compose
from gptlab.config.schema import LoraConfig
from gptlab.engine.execution import Execution
from gptlab.hf import adapters
from gptlab.hf.base import Base
from gptlab.hf.model import HFModel
from gptlab.model.shape import BaseShape
from gptlab.model.workload import Workload
from gptlab.runs.resume import new_start
from gptlab.tasks import task_at
from gptlab.tasks.sft import SFT
from tests.support import sample_text

QUICK = (
    "gpu=cpu",
    "gpu.precision=fp32",
    "train.max_steps=4",
    "train.sample_tokens=0",
    "lora.rank=4",
    "report=false",
)
END, START, TURN, TURN_END = "<|endoftext|>", "<s>", "<|im_start|>", "<|im_end|>"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Real chat templates. A machine that only runs `make gpu-check` may lack them.
TEMPLATES = Path(trl.origin).parent / "chat_templates" if (trl := find_spec("trl")) else Path()
LLAMA_8B = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
QWEN_30B_A3B = {"vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 48, "head_dim": 128}
QWEN_30B_A3B |= {"num_attention_heads": 32, "num_key_value_heads": 4, "max_position_embeddings": 40960}
QWEN_30B_A3B |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
SUBJECTS = ["The cat", "A dog", "My neighbour", "Zoë", "The old sailor"]


def make_tokenizer(template=None, *, adds_start=False, size=330):
    trained = tokenizers.ByteLevelBPETokenizer()  # which splits words as GPT-2 does
    trained.train_from_iterator([sample_text()], size, special_tokens=[END], show_progress=False)
    model = tokenizers.Tokenizer.from_str(trained.to_str())
    model.post_processor = None
    model.add_special_tokens([START, TURN, TURN_END])
    if adds_start:
        special = [(START, model.token_to_id(START))]
        model.post_processor = tokenizers.processors.TemplateProcessing(f"{START} $A", special_tokens=special)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=model, eos_token=END, pad_token=END, bos_token=START, chat_template=template
    )


def make_model(family, vocab_size=340, end_token=0, **changes):
    sizes = {
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "vocab_size": vocab_size,
        "eos_token_id": end_token,
        "bos_token_id": None,
        "initializer_range": 0.1,
    }
    if family == "gpt2":
        sizes |= {"n_head": 4, "n_positions": 256, "resid_pdrop": 0, "attn_pdrop": 0, "embd_pdrop": 0}
    elif family != "mamba":
        sizes |= {
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 16,
            "intermediate_size": 128,
            "max_position_embeddings": 256,
        }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if name.endswith("linear_attn.A_log"):  # a new model forgets at once, which would hide a wrong state
            torch.nn.init.uniform_(weight, -4, -1)
    return model


def add_adapters(network, lora):
    config = copy.deepcopy(network.config)
    vars(config).pop("quantization_config", None)
    return adapters.add_adapters(network, Base("tiny", "tiny", config), lora)


def adapted(family, device="cpu", **changes):
    network = make_model(family, **changes).to(device)
    if family != "mamba":
        add_adapters(network, LoraConfig(rank=4))
        for weight in HFModel(network).trained_weights().values():
            torch.nn.init.normal_(weight, std=0.1)
    return network


SHAPE = BaseShape(
    **{
        "name": "tiny",
        "method": "lora",
        "arch": "modern",
        "vocab_size": 340,
        "context": 32,
        "qk_norm": False,
    },
    **{"n_layer": 2, "d_model": 64, "n_head": 4, "n_kv_head": 2, "d_mlp": 128, "all_parameters": 117_568},
    **{"linear_parameters": 73_728, "trainable_parameters": 8192},
    workload=Workload(mean_tokens=20, label_share=0.5, most_step_tokens=10**6, saved_share=0.5),
)


def accelerated(network, *, packing=True, share=False, device=None, spec=SHAPE, **settings):
    usual = {"precision": "fp32", "micro_batch_size": 1, "compile": False, "loss_chunk_tokens": 7}
    model = HFModel(network)
    model.accelerate(spec, Execution(**usual | settings), packing=packing, share=share, device=device)
    return model


def stock_copy(network, base):
    """The same weights in a model that gptlab has not touched."""
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    if any("lora_A" in name for name, _ in network.named_parameters()):
        peft.inject_adapter_in_model(peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear"), model)
    model.load_state_dict(network.state_dict())
    return model


def gradient_of(network):
    return torch.cat([weight.grad.flatten() for weight in network.parameters() if weight.requires_grad])


def stock_loss_and_gradient(network, batch):
    """By transformers and peft alone, one example at a time."""
    network, total = copy.deepcopy(network), 0
    for ids, labelled in batch.examples:
        if count := labelled[1:].sum():
            inputs, labels = torch.tensor(np.stack([ids, np.where(labelled, ids, -100)])).to(network.device)
            total = total + network(input_ids=inputs[None], labels=labels[None]).loss * count
    total.backward()
    return total.item(), gradient_of(network)


def loss_and_gradient(model, batch, micro_batch_size=4):
    model.zero_grad()
    losses = [SFT().loss(model, part, 0.0) for part in batch.cut(model, micro_batch_size).micro_batches]
    sum(losses).backward()
    return sum(losses).item(), gradient_of(model.network)


def save_base(folder, family="llama", tokenizer=None, end=END, **changes):
    tokenizer = tokenizer or make_tokenizer()
    make_model(family, end_token=tokenizer.convert_tokens_to_ids(end), **changes).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def write_pairs(path, count=40):
    rows = (
        {
            "question": f"{n}: {sample_text(1 + n % 4, seed=n)}",
            "answer": SUBJECTS[n % 5] + " sees." * (1 + n % 3),
        }
        for n in range(count)
    )
    return write_jsonl(path, rows)


def write_preferences(path, count=24, *, labelled=False):
    """Pairs, or their answers in turn with labels."""
    rows = [
        {
            "prompt": f"{n}: {sample_text(1 + n % 3, seed=n)}",
            "chosen": SUBJECTS[n % 5] + " sees." * (1 + n % 2),
            "rejected": "no" + " no" * (n % 7),
        }
        for n in range(count)
    ]
    sides = ("chosen", "rejected", "chosen")
    singles = (
        {"prompt": row["prompt"], "completion": row[sides[n % 3]], "label": n % 3 != 1}
        for n, row in enumerate(rows)
    )
    return write_jsonl(path, singles if labelled else rows)


def prepared(base, path, *words):
    start = new_start(compose(FINETUNE, [f"base={base}", f"data.path={path}", *words]))
    return task_at(start).data(start)


def marked(data):
    """Every example as text, with brackets round what carries loss."""
    texts = []
    for ids, labelled in (*data.train, *data.val):
        borders = [0, *(n for n in range(1, len(ids)) if labelled[n] != labelled[n - 1]), len(ids)]
        parts = ((data.chat.tokenizer.decode(ids[a:b]), labelled[a]) for a, b in pairwise(borders))
        texts.append("".join(f"[{text}]" if loss else text for text, loss in parts))
    return sorted(texts)
