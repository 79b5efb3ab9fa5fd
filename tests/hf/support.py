"""Tiny random models with real tokenizers, made with no network."""

import json
from itertools import pairwise

import tokenizers
import torch
import transformers

from gptlab.config.compose import FINETUNE, compose
from gptlab.data.tokenizer import train_bpe
from gptlab.runs.resume import new_start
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
SUBJECTS = ["The cat", "A dog", "My neighbour", "Zoë", "The old sailor"]


def make_tokenizer(template=None, *, adds_start=False, size=330):
    model = tokenizers.Tokenizer.from_str(train_bpe([sample_text()], size).model.to_str())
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
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **sizes | changes)
    )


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


def prepared(base, path, *words):
    return SFT().data(new_start(compose(FINETUNE, [f"base={base}", f"data.path={path}", *words])))


def marked(data):
    """Every example as text, with brackets round what carries loss."""
    texts = []
    for ids, labelled in (*data.train, *data.val):
        borders = [0, *(n for n in range(1, len(ids)) if labelled[n] != labelled[n - 1]), len(ids)]
        parts = ((data.chat.tokenizer.decode(ids[a:b]), labelled[a]) for a, b in pairwise(borders))
        texts.append("".join(f"[{text}]" if loss else text for text, loss in parts))
    return sorted(texts)
