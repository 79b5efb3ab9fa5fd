"""Tokens that a base never learned are trained, kept, resumed and exported."""

import copy
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers

from gptlab import api, finetune
from gptlab.config.compose import FINETUNE, compose
from gptlab.config.schema import LoraConfig
from gptlab.data.examples.batch import ExampleBatch
from gptlab.data.examples.store import Tokens
from gptlab.hf import adapters
from gptlab.hf.base import Base
from gptlab.hf.model import HFModel
from gptlab.hf.weights import QLORA_QUANTIZATION
from gptlab.inference.api import load_run
from gptlab.model_sources import source_for
from gptlab.runs.folder import RunFolder
from gptlab.tasks.sft import SFT
from gptlab.training.run import fit
from tests.hf.support import (
    CHATML,
    QUICK,
    TURN_END,
    accelerated,
    gradient_of,
    loss_and_gradient,
    make_model,
    make_tokenizer,
    prepared,
    save_base,
    stock_loss_and_gradient,
    write_jsonl,
)
from tests.support import launched, read_json, relative_error, signal_at

pytestmark = pytest.mark.usefixtures("short_verdict")

TAGS, IDS = ["<|sun|>", "<|shade|>"], torch.arange(315, 335)[None]
HERBS = ["basil", "mint", "sage", "thyme"]


@pytest.fixture
def tagged(tmp_path):
    rows = ({"question": herb, "answer": f"{TAGS[n % 2]} bed"} for n, herb in enumerate(HERBS))
    return write_jsonl(tmp_path / "tags.jsonl", rows)


def save_with_tags(folder, rows="mean", *, tied=False):
    """Its tokens have neighbours, as learned ones do. `rows` says what the two tags have."""
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": TAGS})
    model = make_model("llama", vocab_size=333 if rows == "none" else 335, tie_word_embeddings=tied)
    for table in (model.model.embed_tokens.weight.data, model.lm_head.weight.data):
        table.mul_(0.4).add_(0.1 * torch.randn(16, 64).repeat(21, 1)[: len(table)])
        unused = {"mean": table[:333].mean(0), "zero": 0, "copies": 0.1 * torch.randn(64)}
        if rows in (*unused, "random"):
            table[333:] = unused.get(rows, 0.1 * torch.randn(2, 64))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("rows", ["mean", "zero", "copies", "random", "none", "learned"])
def test_rows_that_training_never_touched_are_told_from_learned_ones(tmp_path, tagged, rows):
    base = prepared(save_with_tags(tmp_path / "base", rows), tagged).base
    assert base.trained_tokens == (() if rows == "learned" else (333, 334))
    assert base.vocab_size == (335 if rows == "none" else None)


def test_a_chat_models_own_tokens_need_no_rows(tmp_path, pairs):
    base = save_base(tmp_path / "base", tokenizer=make_tokenizer(CHATML), end=TURN_END)
    (base / "model.safetensors").write_bytes(b"never read")
    assert prepared(base, pairs).base.trained_tokens == ()


@pytest.mark.parametrize(
    ("family", "changes"),
    [("llama", {"tie_word_embeddings": True}), ("llama", {}), ("gemma2", {}), ("gpt2", {})],
    ids=["tied", "untied", "scaled and capped", "gpt2"],
)
def test_the_rows_get_the_loss_and_the_gradient_that_peft_gives(family, changes):
    network = make_model(family, **changes)
    base = Base("tiny", "tiny", copy.deepcopy(network.config), trained_tokens=(7, 300))
    adapters.add_adapters(network, base, LoraConfig(rank=2))
    for weight in (weight for weight in network.parameters() if weight.requires_grad):
        torch.nn.init.normal_(weight, std=0.1)
    texts = ([5, 7, 9, 300, 7, 4, 8, 300, 2], [300, 3, 7, 7])
    batch = ExampleBatch([Tokens(np.array(ids), np.arange(len(ids)) > 1) for ids in texts])
    stock = copy.deepcopy(network)
    loss, gradient = stock_loss_and_gradient(stock, batch)
    model = accelerated(network)
    assert model.route.plain_head and model.has_linear_head == (family != "gemma2")
    ours = loss_and_gradient(model, batch)
    assert ours[0] == pytest.approx(loss, rel=1e-5) and relative_error(ours[1], gradient) < 1e-4

    model.zero_grad()  # now as a preference's loss takes them, each with a weight of its own
    ids, weights = torch.tensor(texts[0]), torch.linspace(-1, 2, 8)
    (stock(input_ids=ids[None]).logits[0, :-1].log_softmax(-1)[range(8), ids[1:]] * weights).sum().backward()
    ((pack,),) = ExampleBatch([Tokens(ids.numpy(), np.arange(9) > 0)]).cut(model, 1).micro_batches
    (model.token_logprobs(model.at_targets(pack), pack.targets) * weights).sum().backward()
    assert relative_error(gradient_of(network), gradient_of(stock)) < 1e-4
    with model.as_base():
        bare = HFModel(make_model(family, **changes))
        torch.testing.assert_close(model.logits(model.at_targets(pack)), bare(ids[None])[0, :-1])


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("case", ["found, tied", "added", "added, full", "added, qlora"])
@pytest.mark.usefixtures("exact_4_bits")
def test_new_tokens_are_learned_resumed_and_exported(tmp_path, tagged, case):
    if case.startswith("found"):
        words = [f"base={save_with_tags(tmp_path / 'base', tied=True)}"]
    else:
        words = [
            f"base={save_base(tmp_path / 'base', vocab_size=333)}",
            f"finetune.new_tokens={','.join(TAGS)}",
        ]
    method = next((method for method in ("full", "qlora") if method in case), "lora")
    words += [*QUICK, f"data.path={tagged}", f"finetune.method={method}", "data.val_fraction=0"]
    run = tmp_path / "run"
    words += ["train.max_steps=30", "train.val_every=0", "optim.lr=0.005", f"out={run}"]
    fit(launched(compose(FINETUNE, words)), [lambda _: signal_at(5)])
    assert finetune.main([f"resume={run}", "finetune.new_tokens=<c>"]) == 2
    summary = api.finetune(resume=run, report=False)
    tuned = load_run(RunFolder(run), merge=True)
    for number, herb in enumerate(HERBS):
        prompt = torch.tensor([tuned.prompter.prompt_ids(herb)])
        assert tuned.prompter.decode([int(tuned.logits(prompt)[0, -1].argmax())]) == TAGS[number % 2]

    api.export(run=run, to=tmp_path / "export")
    loader = transformers.AutoModelForCausalLM if method == "full" else peft.AutoPeftModelForCausalLM
    for stock, folder in (
        (loader, summary["result"]),
        (transformers.AutoModelForCausalLM, tmp_path / "export"),
    ):
        options = {}
        if method == "qlora" and stock is loader:
            options["quantization_config"] = transformers.BitsAndBytesConfig(**QLORA_QUANTIZATION)
        logits = stock.from_pretrained(folder, **options).eval()(input_ids=IDS).logits
        torch.testing.assert_close(logits, tuned.logits(IDS), atol=1e-4, rtol=0)
        assert transformers.AutoTokenizer.from_pretrained(folder).encode("".join(TAGS)) == [333, 334]
    if method != "full":
        (command,) = api.export(run=run, to=tmp_path / "rows", format="adapter")["commands"]
        exec(shlex.split(command)[-1], loaded := {})
        logits = loaded["model"].eval()(input_ids=IDS).logits
        torch.testing.assert_close(logits, tuned.logits(IDS), atol=1e-4, rtol=0)
    # A second round finds them learned.
    second = prepared(run, tagged).base
    assert not second.trained_tokens and bool(second.adapter) == (method != "full")


def test_the_plan_counts_the_rows(tmp_path, bases, tagged):
    config = compose(FINETUNE, [*QUICK, f"base={bases['llama']}"]).config
    data = prepared(bases["llama"], tagged, "finetune.new_tokens=<|sun|>, <|shade|>")
    without = replace(data, base=replace(data.base, trained_tokens=()))
    shapes = [source_for(config).base_shape(rows, SFT().workload(config, rows)) for rows in (data, without)]
    more = shapes[0].trained_bytes - shapes[1].trained_bytes
    assert more == 2 * 2 * 64 * 4 and data.base.vocab_size is None  # it has spare rows


@pytest.mark.slow
def test_an_adapter_that_lacks_a_needed_token_is_merged_first(run_finetune, tagged):
    first = run_finetune("optim.lr=0.01")
    second = run_finetune(f"base={first['run']}", f"data.path={tagged}", "finetune.new_tokens=<|sun|>")
    config = read_json(Path(second["result"], "adapter_config.json"))
    assert config["trainable_token_indices"] == {"model.embed_tokens": [333], "lm_head": [333]}
    assert config["base_model_name_or_path"] == str(Path(second["run"], "base"))
