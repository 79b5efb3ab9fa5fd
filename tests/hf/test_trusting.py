"""A base or an adapter gives stock transformers' and peft's logits, or is refused."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers

from gptlab import api, evaluate, export, finetune, generate
from gptlab.errors import UserError
from gptlab.hf.frozen import load_base
from gptlab.hf.importing import import_model
from gptlab.inference.api import load_run
from gptlab.model_sources.bases import find_base
from gptlab.runs.folder import RunFolder
from tests.hf.support import QUICK, make_tokenizer, save_base, write_preferences
from tests.support import read_json

pytestmark = pytest.mark.usefixtures("short_verdict")

IDS = torch.arange(310, 330)[None]
AS_IT_IS = [*(word for word in QUICK if not word.startswith("lora.")), "train.max_steps=1"]
ENDS, ROWS = ["embed_tokens", "lm_head"], 333  # as many as the tokenizer has


def edit_json(path, **changes):
    path.write_text(json.dumps(read_json(path) | changes), encoding="utf-8")


def edit_weights(path, change):
    safetensors.torch.save_file(change(safetensors.torch.load(path.read_bytes())), path, {"format": "pt"})


def our_logits(name):
    model = load_base(find_base(str(name)), "cpu", "fp32")
    return model.logits(model(IDS))


@pytest.fixture(scope="module")
def exact_bases(tmp_path_factory):
    """By whether their embeddings are tied. They have no spare rows."""
    folder = tmp_path_factory.mktemp("exact")
    return {
        tied: save_base(folder / str(tied), vocab_size=ROWS, tie_word_embeddings=tied)
        for tied in (False, True)
    }


def save_adapter(folder, base, config, rows=None):
    """Returns peft's model. `rows` resizes the embeddings first. If they grow, two tokens are added."""
    torch.manual_seed(0)
    network, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(base), make_tokenizer()
    if rows:
        tokenizer.add_tokens(["<a>", "<b>"] if rows > len(network.lm_head.weight) else [])
        network.resize_token_embeddings(rows, mean_resizing=False)
    if isinstance(config, dict):
        config = peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "v_proj"]} | config)
    config.task_type = config.task_type or "CAUSAL_LM"
    model = peft.get_peft_model(network, config)
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        weight.data += 0.05 * torch.randn_like(weight)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.eval()


NEW = [ROWS, ROWS + 1]
# The config, whether the base is tied, the rows that it is resized to, and whether it goes on unmerged.
KINDS = {
    "PiSSA": ({"init_lora_weights": "pissa"}, False, None, False),
    "grown, whole tables": ({"modules_to_save": ENDS}, True, ROWS + 2, True),
    "OLoRA": ({"init_lora_weights": "olora"}, False, None, False),
    "MiCA": ({"init_lora_weights": "mica"}, False, None, True),
    "rsLoRA on one layer": ({"layers_to_transform": [1], "use_rslora": True}, False, None, True),
    "patterns": (
        {"target_modules": r".*mlp\.\w+_proj", "rank_pattern": {"up_proj": 4}, "lora_dropout": 0.1},
        *(False, None, True),
    ),
    "DoRA": ({"target_modules": "all-linear", "use_dora": True}, False, None, True),
    "whole modules": ({"modules_to_save": ["lm_head", "norm"]}, False, None, True),
    "tied output layer": ({"target_modules": ["q_proj", "lm_head"]}, True, None, True),
    "tied embedding": ({"target_modules": ["q_proj", "embed_tokens"]}, True, None, True),
    "repeated layers": ({"layer_replication": [(0, 2), (1, 2)]}, False, None, False),
    "tokens": ({"trainable_token_indices": [315, 320]}, True, None, True),
    "grown, tied tokens": ({"trainable_token_indices": NEW}, True, ROWS + 2, True),
    "grown, tokens": ({"trainable_token_indices": dict.fromkeys(ENDS, NEW)}, False, ROWS + 2, True),
    "grown, tokens that are only read": ({"trainable_token_indices": NEW}, False, ROWS + 2, False),
    "grown, frozen": ({}, False, ROWS + 2, False),
    "grown, LoRA on both ends": ({"target_modules": ["q_proj", *ENDS]}, False, ROWS + 2, False),
    "grown and padded": ({"modules_to_save": ENDS}, False, 384, False),
    "shrunk": ({}, None, ROWS, False),
    "IA3": (
        peft.IA3Config(target_modules=["down_proj"], feedforward_modules=["down_proj"]),
        False,
        None,
        False,
    ),
}


@pytest.mark.quick_cases(2)
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_gives_pefts_logits_as_a_base_a_run_a_result_and_an_export(
    bases, exact_bases, pairs, tmp_path, kind
):
    config, tied, rows, goes_on = KINDS[kind]
    base = bases["llama"] if tied is None else exact_bases[tied]
    expected = save_adapter(tmp_path / "adapter", base, config, rows)(input_ids=IDS).logits
    torch.testing.assert_close(our_logits(tmp_path / "adapter"), expected, atol=1e-4, rtol=0)

    words = [*AS_IT_IS, f"base={tmp_path / 'adapter'}", f"data.path={pairs}", "optim.lr=0.0001"]
    summary = api.finetune(*words, out=tmp_path / "run")
    tuned = load_run(RunFolder(tmp_path / "run")).logits(IDS)
    assert 1e-4 < (tuned - expected).abs().max() < 0.2  # it began there, and took a small step
    assert (tmp_path / "run/base").exists() != goes_on
    api.export(run=tmp_path / "run", to=tmp_path / "export")
    for stock in (
        peft.AutoPeftModelForCausalLM.from_pretrained(summary["result"]),
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export"),
    ):
        torch.testing.assert_close(stock.eval()(input_ids=IDS).logits, tuned, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"init_lora_weights": "corda"}, "init_lora_weights=corda"),
        ({"alora_invocation_tokens": [5, 6]}, "alora_invocation_tokens"),
        ({"peft_type": "PROMPT_TUNING", "num_virtual_tokens": 4}, "PROMPT_TUNING"),
        ({"task_type": "SEQ_CLS"}, "task_type=SEQ_CLS"),
        ({"target_modules": ["q_proj"]}, "v_proj.*no place"),
        ({"target_modules": ["q_proj", "k_proj", "v_proj"]}, "no weights for .*k_proj"),
        ({"modules_to_save": ["lm_head"]}, "no weights for .*lm_head"),
        ({"r": 4}, "made for another model"),
    ],
)
def test_any_other_adapter_is_refused_with_its_cause(bases, tmp_path, changes, cause):
    save_adapter(tmp_path, bases["llama"], {})
    edit_json(tmp_path / "adapter_config.json", **changes)
    with pytest.raises(UserError, match=cause):
        our_logits(tmp_path)


DAMAGE = {
    "compiled": (
        lambda weights: {f"_orig_mod.{key}": w for key, w in weights.items()},
        {},
        "_orig_mod.lm_head",
    ),
    "no output layer": (
        lambda weights: {key: w for key, w in weights.items() if "lm_head" not in key},
        *({}, "no weights for lm_head.weight"),
    ),
    "more layers in the config": (dict, {"num_hidden_layers": 3}, "no weights for model.layers.2"),
    "fewer layers in the config": (dict, {"num_hidden_layers": 1}, "no place: model.layers.1"),
    "a bias": (lambda weights: weights | {"lm_head.bias": torch.ones(340)}, {}, "no place: lm_head.bias"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_base_whose_weights_do_not_fit_its_config_is_refused(bases, pairs, tmp_path, capsys, damage):
    change, config, cause = DAMAGE[damage]
    base = shutil.copytree(bases["llama"], tmp_path / "base")
    edit_weights(base / "model.safetensors", change)
    edit_json(base / "config.json", **config)
    assert finetune.main([*QUICK, f"base={base}", f"data.path={pairs}", f"out={tmp_path / 'run'}"]) == 2
    assert cause in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_another_head_in_a_bases_files_does_no_harm(bases, tmp_path):
    base = shutil.copytree(bases["llama"], tmp_path / "base")
    edit_weights(base / "model.safetensors", lambda weights: weights | {"v_head.weight": torch.ones(1, 64)})
    assert our_logits(base).equal(our_logits(bases["llama"]))


def test_a_changed_config_makes_another_base(run_finetune, bases, tmp_path, capsys):
    base = shutil.copytree(bases["llama"], tmp_path / "base")
    words = [f"base={base}", f"data.path={write_preferences(tmp_path / 'rows.jsonl')}", "train.max_steps=1"]
    first = run_finetune(*words)
    edit_json(base / "config.json", rms_norm_eps=0.5)
    # An untrained adapter is its own reference, unless the scores of the earlier base are used again.
    assert run_finetune(*words)["val_loss_before"] == pytest.approx(0.6931, abs=1e-3)
    for word in (f"run={first['run']}", f"base={first['result']}"):
        assert generate.main([word]) == 2 and "rms_norm_eps was 1e-06 and is 0.5" in capsys.readouterr().err
    edit_json(base / "config.json", rms_norm_eps=1e-6, transformers_version="9")
    assert generate.main([f"run={first['run']}", "max_tokens=1"]) == 0


def test_every_verb_takes_the_place_that_a_base_has_moved_to(run_finetune, bases, tmp_path, capsys):
    place = shutil.copytree(bases["llama"], tmp_path / "base")
    edit_json(place / "config.json", note=str(tmp_path))  # so that no other test's copy is this base
    summary = run_finetune(f"base={place}", "train.max_steps=1")
    run = summary["run"]
    for number, (verb, *words) in enumerate(
        [
            (generate, f"run={run}", "max_tokens=1"),
            (evaluate, f"run={run}"),
            (export, f"run={run}", f"to={tmp_path / 'export'}"),
            (finetune, f"resume={run}", "train.max_steps=2", "report=false"),
        ]
    ):
        place = Path(shutil.move(place, tmp_path / f"moved-{number}"))
        assert verb.main(words) == 2 and "add base=FOLDER" in capsys.readouterr().err
        assert (
            verb.main([*words, f"base={bases['qwen3']}"]) == 2 and "not tuned on" in capsys.readouterr().err
        )
        assert verb.main([*words, f"base={place}"]) == 0
        assert find_base(run).place == find_base(summary["result"]).place == str(place)
    assert read_json(Path(summary["result"], "adapter_config.json"))["base_model_name_or_path"] == str(place)
    place = shutil.move(place, tmp_path / "last")
    assert api.load(run, base=place).evaluate().loss == pytest.approx(
        read_json(Path(run, "summary.json"))["val_loss"], rel=1e-4
    )


def test_an_adapter_on_the_hub_is_refused_with_the_way_to_fetch_it(bases, tmp_path, monkeypatch):
    cached = tmp_path / "models--someone--adapter"
    save_adapter(cached / "snapshots" / (commit := "a" * 40), bases["llama"], {})
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    (absent := cached / ".no_exist" / commit).mkdir(parents=True)
    (absent / "config.json").touch()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="hf download someone/adapter --local-dir"):
        find_base("someone/adapter")
    assert find_base(str(cached / "snapshots" / commit)).adapter["r"] == 2


def test_an_imported_model_keeps_an_output_layer_that_its_config_calls_tied(bases, tmp_path):
    base = shutil.copytree(bases["llama"], tmp_path / "base")
    edit_json(base / "config.json", tie_word_embeddings=True)
    expected = transformers.AutoModelForCausalLM.from_pretrained(base)(input_ids=IDS).logits[..., :ROWS]
    imported = load_run(RunFolder(import_model(str(base))))
    torch.testing.assert_close(imported.logits(IDS), expected, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_an_adapter_is_scored_on_a_base_in_8_bits(bases, pairs, tmp_path, ask):
    save_adapter(tmp_path, bases["llama"], {})
    words = [f"base={tmp_path}", f"data.path={pairs}"]
    whole, quantized = ask(evaluate, *words)["loss"], ask(evaluate, *words, "quantize=int8")["loss"]
    assert quantized == pytest.approx(whole, rel=0.01) and quantized != whole
