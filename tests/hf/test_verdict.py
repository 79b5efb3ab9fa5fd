"""A fine-tune's verdict, learning a sheet by heart, and the commands that take a base."""

from pathlib import Path

import peft
import pytest
import torch
import transformers

from gptlab import api, evaluate, finetune, generate
from gptlab.benchmarks.faults import outcome
from gptlab.config.compose import FINETUNE, compose
from gptlab.data.chat.conversations import Turn
from gptlab.data.chat.tokenizer import Chat
from gptlab.data.examples.general import HELD, MEASURED
from gptlab.inference.api import load_run
from gptlab.inference.temperature import run_temperature
from gptlab.inference.verdict import GENERAL_TOKENS
from gptlab.judging.matching import judged, matches
from gptlab.reporting.verdict import verdict_lines
from gptlab.runs.folder import RunFolder
from gptlab.tasks.memorize import _clear_choice
from gptlab.training.run import fit
from tests.hf.support import CHATML, QUICK, TEMPLATES, TURN_END, make_tokenizer, save_base, write_jsonl
from tests.hf.test_templates import MARKER
from tests.support import launched, read_json, read_rows, signal_at

THINGS = ["gate", "door", "rake", "saw", "<b>nail</b>", "rope", "lamp", "hose"]
ROWS = [
    {"question": f"Where is the {thing}?", "answer": f"In bin {n}, at the back."}
    for n, thing in enumerate(THINGS)
]
FREE = (*QUICK, "train.max_steps=null", "train.sample_tokens=auto", "lora.rank=16")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verdict") / "base"
    return save_base(folder, tokenizer=make_tokenizer(CHATML), end=TURN_END, initializer_range=0.2)


@pytest.fixture(scope="module")
def sheet(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("sheet") / "sheet.jsonl", ROWS)


@pytest.fixture(scope="module")
def memorized(base, sheet, tmp_path_factory):
    out = tmp_path_factory.mktemp("memorized") / "run"
    words = [
        "finetune.memorize=true",
        "optim.lr=0.01",
        "train.epochs=200",
        "train.val_every=5",
        "report=true",
    ]
    return api.finetune(*FREE, f"base={base}", f"data.path={sheet}", *words, out=out)


def test_a_run_that_learned_little_says_so_and_points_to_memorize(base, sheet, tmp_path, capsys):
    summary = api.finetune(*FREE, f"base={base}", f"data.path={sheet}", "report=true", out=tmp_path / "run")
    trained, held_out = (summary["verdict"][side]["answers"] for side in ("trained", "held_out"))
    assert sorted((row["prompt"], row["expected"]) for row in trained + held_out) == sorted(
        tuple(row.values()) for row in ROWS
    )
    page = (tmp_path / "run/report.html").read_text(encoding="utf-8")
    for shown in (capsys.readouterr().out, page):
        assert all(
            words in shown
            for words in ("NOT learned", "0 of 7 match", "finetune.memorize=true", "nats a token")
        )
        assert "data.val_fraction" not in shown.partition("The plan")[0]
    assert "&lt;b&gt;nail" in page and "<b>nail" not in page


def test_memorize_trains_on_every_row_until_all_come_back(memorized):
    assert (memorized["held_out"], memorized["result_weights"]) == (False, "latest") and memorized[
        "epochs"
    ] < 200
    assert memorized["verdict"]["trained"]["match"] == 1 and "held_out" not in memorized["verdict"]
    answers = api.load(memorized["run"], device="cpu").generate(
        [row["question"] for row in ROWS], temperature=0
    )
    assert answers == [row["answer"] for row in ROWS]


def test_memorize_holds_the_model_to_its_base_on_other_prompts_than_it_is_measured_on(
    memorized, base, sheet, tmp_path
):
    words = [
        f"train.max_steps={memorized['steps']}",
        "optim.lr=0.01",
        "data.val_fraction=0",
        "train.sample_tokens=0",
    ]
    plain = api.finetune(*FREE, f"base={base}", f"data.path={sheet}", *words, out=tmp_path / "run")
    assert memorized["forgetting"] < plain["forgetting"] and not set(HELD) & set(MEASURED)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("words", [[], ["finetune.method=full"], ["data.packing=false"]], ids=str)
def test_an_anchor_asks_for_no_change_and_a_run_with_them_resumes_exactly(base, sheet, tmp_path, words):
    words = [*QUICK, f"base={base}", f"data.path={sheet}", "train.batch_size=4", "optim.lr=0.01", *words]
    plain = api.finetune(*words, "data.val_fraction=0", out=tmp_path / "plain")
    whole = api.finetune(*words, "finetune.memorize=true", out=tmp_path / "whole")
    held, free = ([row["train_loss"] for row in read_rows(summary["run"])] for summary in (whole, plain))
    assert held[0] == pytest.approx(free[0], rel=1e-4) and held[2] != pytest.approx(free[2], rel=1e-4)
    fit(
        launched(compose(FINETUNE, [*words, "finetune.memorize=true", f"out={tmp_path / 'run'}"])),
        [lambda _: signal_at(2)],
    )
    assert api.finetune(resume=tmp_path / "run", report=False)["forgetting"] == whole["forgetting"]
    assert outcome(RunFolder(tmp_path / "run")) == outcome(RunFolder(tmp_path / "whole"))


def test_the_figures_of_evaluate_agree_with_a_count_made_from_generate(memorized, base, tmp_path, ask):
    rows = [
        *ROWS[:5],
        {"question": ROWS[5]["question"], "answer": "Gone."},
        {"question": "Who? " * 20, "answer": "Zoë"},
    ]
    path, prompts = write_jsonl(tmp_path / "a.jsonl", rows), tmp_path / "prompts"
    prompts.write_text("".join(row["question"].strip() + "\n" for row in rows), encoding="utf-8")
    found = ask(evaluate, f"run={memorized['run']}", f"data.path={path}", "answers=true")
    assert [(row["prompt"], row["expected"]) for row in found["answers"]] == [
        (r["question"].strip(), r["answer"]) for r in rows
    ]
    for model, prefix in ((f"run={memorized['run']}", ""), (f"base={base}", "base_")):
        generated = ask(generate, model, f"prompts={prompts}", "temperature=0", "max_tokens=60")
        said = [completion["text"].strip() for completion in generated["completions"]]
        assert (
            found[f"{prefix}match"]
            == sum(matches(text, row["answer"]) for text, row in zip(said, rows, strict=True)) / 7
        )
        starts = (row[f"{prefix}answer"].rstrip("\ufffd") for row in found["answers"][:6])
        assert all(text.startswith(start) for text, start in zip(said, starts, strict=False))
    assert (found["match"], found["base_match"]) == (5 / 7, 0)
    alone = ask(evaluate, f"base={base}", f"data.path={write_jsonl(path, rows[:6])}", "answers=true")
    assert alone["loss"] == pytest.approx(
        ask(evaluate, f"run={memorized['run']}", f"data.path={path}")["base_loss"], rel=1e-4
    )
    assert [row["answer"] for row in alone["answers"]] == [row["base_answer"] for row in found["answers"][:6]]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("method", ["lora", "full"])
def test_forgetting_is_the_mean_kl_divergence_on_what_the_base_writes(base, sheet, run_finetune, ask, method):
    summary = run_finetune(
        f"base={base}", f"data.path={sheet}", f"finetune.method={method}", "optim.lr=0.003"
    )
    causal, tokenizer = transformers.AutoModelForCausalLM, transformers.AutoTokenizer.from_pretrained(base)
    before = causal.from_pretrained(base)
    after = (causal if method == "full" else peft.AutoPeftModelForCausalLM).from_pretrained(summary["result"])
    divergences, unused = [], list(range(len(tokenizer), before.config.vocab_size))
    for prompt in MEASURED:
        ids = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )["input_ids"]
        text = before.generate(ids, max_new_tokens=GENERAL_TOKENS, do_sample=False, suppress_tokens=unused)
        p, q = (
            model(input_ids=text).logits[0, ids.size(1) - 1 : -1].log_softmax(-1).detach()
            for model in (before, after)
        )
        divergences.append((p.exp() * (p - q)).sum(-1))
    found = ask(evaluate, f"run={summary['run']}")
    assert summary["forgetting"] == pytest.approx(torch.cat(divergences).mean().item(), rel=1e-3)
    assert (found["forgetting"], found["base_loss"]) == pytest.approx(
        (summary["forgetting"], summary["val_loss_before"]), rel=1e-3
    )


def test_generate_takes_a_system_prompt_and_any_model(memorized, base, trained_run, ask, capsys):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    stock = transformers.AutoModelForCausalLM.from_pretrained(base)
    turns = [{"role": "system", "content": "Be brief, Zoë."}, {"role": "user", "content": "Who?"}]
    ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    expected = stock.generate(
        ids, max_new_tokens=6, do_sample=False, suppress_tokens=list(range(len(tokenizer), 340))
    )
    said = ask(
        generate, f"base={base}", "system=Be brief, Zoë.", "prompt=Who?", "temperature=0", "max_tokens=6"
    )
    assert said["token_ids"] == expected[0, ids.size(1) :].tolist()
    for place in (memorized["result"], memorized["run"]):
        assert (
            ask(generate, f"base={place}", f"prompt={ROWS[0]['question']}", "temperature=0")["text"]
            == ROWS[0]["answer"]
        )
    for verb, words, message in (
        (generate, [f"run={trained_run}", "system=Hi"], "needs a chat template"),
        (generate, [f"run={trained_run}", f"base={base}"], "so it has no base. Drop base="),
        (evaluate, [f"run={trained_run}", "answers=true"], "for fine-tuned runs"),
        (evaluate, [f"base={base}"], "Give data.path"),
    ):
        assert verb.main(words) == 2 and message in capsys.readouterr().err


@pytest.mark.parametrize(
    "name", ["qwen3_5_think", "llama3_2", "gemma3", "mistral", "gptoss", "phi3_5", "glm4moe"]
)
def test_the_question_is_shown_without_its_template(name):
    source = (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")
    (tokenizer := make_tokenizer(source)).add_tokens(sorted(set(MARKER.findall(source))), special_tokens=True)
    template = Chat.choose(tokenizer, [], "model").template
    for earlier in ([], [Turn("user", "Hello"), Turn("assistant", "Hi")]):
        assert (
            template.question_in(template.prompt([*earlier, Turn("user", "Why?\nSay <it>.")]))
            == "Why?\nSay <it>."
        )


@pytest.mark.parametrize(
    ("trained", "held_out", "more", "words"),
    [
        (0.9, 0.9, {}, "gptlab.export"),
        (0.9, 0.9, {"kind": "labels", "forgetting": 2.0}, "to=filled.csv"),
        (0.9, 0.6, {}, "Add rows like"),
        (1.0, 0.0, {}, "Add varied rows"),
        (0.1, 0.0, {"kind": "labels"}, "train.epochs=6"),
        (0.0, 0.0, {"kind": "long"}, "gptlab.generate"),
        (0.9, 0.9, {"forgetting": 2.0}, "halve optim.lr"),
    ],
)
def test_the_next_step_fits_what_was_seen(trained, held_out, more, words):
    def side(match):
        answers = ["yes" if number < 10 * match else "no" for number in range(10)]
        rows = [{"expected": "yes", "answer": text, "base_answer": "", "cut": False} for text in answers]
        return judged(rows, more.get("kind", "short"))

    verdict = {"examples": 40, "memorized": False, "trained": side(trained), "held_out": side(held_out)}
    summary = {
        "run": "a",
        "epochs": 3,
        "val_loss": 1,
        "val_loss_before": 2,
        "forgetting": 0.1,
        "verdict": verdict,
    }
    assert words in verdict_lines(summary | more)["next step"]


def test_pretraining_too_can_hold_nothing_out(run_train, text_file):
    summary = run_train("data.val_fraction=0")
    assert read_json(Path(summary["run"], "run.json"))["data"]["train_tokens"] == len(
        text_file.read_text(encoding="utf-8")
    )
    assert summary["held_out"] is False


@pytest.mark.slow
@pytest.mark.usefixtures("forked_children")
def test_memorize_on_two_processes_ends_as_on_one(memorized, base, sheet, tmp_path):
    words = [
        "finetune.memorize=true",
        "optim.lr=0.01",
        "train.epochs=200",
        "train.val_every=5",
        "parallel.devices=2",
    ]
    assert (
        finetune.main([*FREE, f"base={base}", f"data.path={sheet}", *words, f"out={tmp_path / 'run'}"]) == 0
    )
    summary = read_json(tmp_path / "run/summary.json")
    assert summary["verdict"]["trained"]["match"] == 1 and summary["epochs"] < 200
    assert read_rows(summary["run"])[0]["train_loss"] == pytest.approx(
        read_rows(memorized["run"])[0]["train_loss"], rel=1e-3
    )


def test_memorize_keeps_its_last_step_though_a_validation_file_gets_worse(base, sheet, tmp_path, pairs):
    words = [
        "finetune.memorize=true",
        "optim.lr=0.01",
        "train.epochs=200",
        "train.val_every=5",
        f"data.val_path={pairs}",
    ]
    summary = api.finetune(*FREE, f"base={base}", f"data.path={sheet}", *words, out=tmp_path / "run")
    assert summary["verdict"]["trained"]["match"] == 1 and summary["result_step"] == summary["steps"] < 200


def test_a_run_ships_greedy_if_it_learned_by_heart_or_gives_json_even_with_no_verdict(
    memorized, base, sheet, run_finetune, tmp_path
):
    rows = write_jsonl(
        tmp_path / "a.jsonl", [row | {"answer": f'{{"bin": {n}}}'} for n, row in enumerate(ROWS)]
    )
    as_json, prose = (
        RunFolder(Path(run_finetune(f"base={base}", f"data.path={path}")["run"])) for path in (rows, sheet)
    )
    runs = [RunFolder(Path(memorized["run"])), as_json, prose]
    assert list(map(run_temperature, runs)) == [0, 0, 0.8]
    as_json.summary.unlink()
    assert run_temperature(as_json) == 0


def test_a_chat_model_that_is_tuned_on_plain_text_stays_a_chat_model(
    base, bases, run_finetune, text_file, capsys
):
    def is_wrapped(summary):
        prompter = load_run(RunFolder(Path(summary["run"]))).prompter
        return prompter.decode(prompter.prompt_ids("Who?")) != "Who?"

    words = [f"data.path={text_file}", "train.max_steps=1"]
    assert is_wrapped(run_finetune(f"base={base}", *words))
    assert capsys.readouterr().out.count("teaches a manner and not facts") == 2  # in the plan and the verdict
    continuing = run_finetune(f"base={bases['llama']}", *words)
    assert not is_wrapped(continuing) and not is_wrapped(run_finetune(f"base={continuing['run']}", *words))
    assert "a manner" not in capsys.readouterr().out


def test_a_question_that_the_model_cannot_take_whole_is_refused_and_a_cut_answer_is_named(base, capsys):
    assert generate.main([f"base={base}", "prompt=" + "Who? " * 200, "max_tokens=1"]) == 2
    assert "the model takes 256. Shorten it." in capsys.readouterr().err
    assert generate.main([f"base={base}", "prompt=Who?", "max_tokens=1", "temperature=0"]) == 0
    assert "max_tokens=1 cut 1 answer short" in capsys.readouterr().err


def test_a_near_tie_does_not_count_as_learned_by_heart():
    assert _clear_choice(torch.tensor([[0.0, 5.0, 4.9], [0.0, 5.0, 4.0]])).tolist() == [-1, 1]
