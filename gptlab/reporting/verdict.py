"""A fine-tune's verdict in words: whether its answers come back, what it forgot, and one next step."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from gptlab.errors import printable
from gptlab.judging.matching import has_exact_answers, share_text, verdict_of
from gptlab.reporting.advice import metric_faults
from gptlab.reporting.figures import metric_lines
from gptlab.reporting.terminal import command, print_table
from gptlab.runs.metrics import Metric
from gptlab.units import format_number

HEADINGS = ("", "question", "expected", "the base", "tuned")
SIDES = {"trained": "trained on", "held_out": "held out", "test": "test"}
# `forgetting`, in nats a token. On SmolLM2-135M-Instruct, 0.05 raised the loss on unrelated instructions
# from 2.25 to 2.34, and 0.98 raised it to 3.17.
SLIGHT, HEAVY = 0.25, 0.8
SMALL_SHEET = 1000  # examples
GOOD_MATCH = 0.8  # from this share of right held-out answers on, the next step is to use the model
_SHOWN_ROWS, _SHOWN_CHARACTERS = 3, 160
_LABEL_WIDTH = 12
_RULES = {
    "short": "A match is the same words, whatever the case and punctuation.",
    "labels": "A match is the same label, whatever the case and punctuation.",
    "long": "A match is the same words. Long answers can be right in other words, so overlap (F1) says more.",
    "json": "A match is JSON that parses and is equal, with the same text round it.",
    "facts": "A match holds every number of the expected answer, and two thirds of its other keywords.",
}


def shown_rows(
    side: Mapping[str, Any], title: str, most: int = _SHOWN_ROWS, *, marked: bool = True
) -> list[list[str]]:
    """The cells under `HEADINGS`. Wrong rows come first, and a right one ends them if there is any."""
    wrong = [row for row in side["answers"] if not row["match"]]
    right = [row for row in side["answers"] if row["match"]]
    rows = [*wrong[: most - 1 if right else most], *right][:most]
    return [
        [
            ", ".join(filter(None, [title, _outcome(row)])) if marked else _with_rewards(title, row),
            _short(row["prompt"], end=True),
            _short(row["expected"]),
            _short_answer(row["base_answer"], row["base_stop"]),
            _short_answer(row["answer"], row["stop"]),
        ]
        for row in rows
    ]


def _with_rewards(title: str, row: Mapping[str, Any]) -> str:
    return ", ".join(filter(None, [title, reward_change(row)]))


def reward_change(row: Mapping[str, Any]) -> str:
    """As in "reward 0 → 1", from the base's answer to the tuned one. Empty if no checker has seen the row."""
    if "reward" not in row:
        return ""
    return f"reward {_reward_text(row['base_reward'])} → {_reward_text(row['reward'])}"


def _reward_text(reward: float | None) -> str:
    return "none" if reward is None else f"{reward:.3g}"


def _outcome(row: Mapping[str, Any]) -> str:
    if row["match"]:
        return "right"
    return f"differs in {', '.join(row['wrong_fields'])}" if row.get("wrong_fields") else "differs"


def verdict_table(
    summary: Mapping[str, Any], metrics: Sequence[Metric], most: int = _SHOWN_ROWS
) -> tuple[list[str], list[list[str]]]:
    """The table's headings and its rows. Where a metric judges the run, no answer is expected back."""
    verdict, exact = verdict_of(summary), not judging_metric(summary, metrics)
    rows = []
    for name, title in SIDES.items():
        if name in verdict:
            rows += shown_rows(verdict[name], title, most, marked=exact)
    headings = [heading if exact or heading != "expected" else "in the data" for heading in HEADINGS]
    if not any(row[2] for row in rows):  # a checker needs no expected answers
        return [*headings[:2], *headings[3:]], [[*row[:2], *row[3:]] for row in rows]
    return headings, rows


def _short_answer(text: str, stop: str) -> str:
    return _short(f"{text}…" if stop == "length" else text)


def _short(text: str, *, end: bool = False) -> str:
    """The text on one line, cut to its beginning, or with `end` to its end."""
    text = " ".join(text.split())
    if len(text) <= _SHOWN_CHARACTERS:
        return text
    return f"…{text[-_SHOWN_CHARACTERS:]}" if end else f"{text[:_SHOWN_CHARACTERS]}…"


def match_line(side: Mapping[str, Any], *, with_base: bool = True) -> str:
    """As in "29 of 30 match (97%; 95% interval 83–99%); the base: 0; 100% parse (the base: 10%)"."""

    def beside_base(text: str, key: str) -> str:
        return f"{text} (the base: {side[key]:.0%})" if with_base and key in side else text

    parts = [share_text(side["right"], side["count"]).replace(" (", " match (")]
    if with_base:
        parts.append(f"the base: {round(side['base_match'] * side['count']):,}")
    if "passage_match" in side:
        parts.append(
            f"the base with the passage in its prompt: {round(side['passage_match'] * side['count']):,}"
        )
    if side["kind"] == "json":
        parts.append(beside_base(f"{side.get('parses', 0):.0%} parse", "base_parses"))
    elif side["kind"] not in ("labels", "facts"):
        parts.append(beside_base(f"overlap {side['overlap']:.0%}", "base_overlap"))
    if side.get("confusions"):
        parts.append(_confusions(side))
    if side["total"] > side["count"]:
        parts.append(f"a sample of the {side['total']:,} rows")
    if side.get("seen_in_training"):
        parts.append(f"{format_number(side['seen_in_training'], 'prompt')} also in the training data")
    return "; ".join(parts)


def _confusions(scores: Mapping[str, Any]) -> str:
    mix_ups = (
        f"{_short(mix_up['expected'])} as {mix_up['answer']!r} ×{mix_up['count']}"
        for mix_up in scores["confusions"]
    )
    return f"confused {', '.join(mix_ups)}"


def field_lines(side: Mapping[str, Any]) -> dict[str, str]:
    """A line for each field of JSON answers. Its label is indented, so it never clashes with another."""
    lines = {}
    for name, scores in side.get("fields", {}).items():
        share = share_text(scores["right"], scores["count"])
        lines[f"  {name}"] = f"{share}; {_confusions(scores)}" if scores["confusions"] else share
    return lines


def rule_line(*sides: Mapping[str, Any]) -> str:
    cut = sum(side["cut"] for side in sides)
    rule = _RULES[sides[0]["kind"]]
    return f"{rule} Of {cut} long ones, only the beginning was compared." if cut else rule


def forgetting_line(nats: float) -> str:
    if nats < SLIGHT:
        meaning = "slight: on other subjects it answers much as its base does"
    elif nats < HEAVY:
        meaning = "marked: on other subjects its answers have changed, so try a few"
    else:
        meaning = "heavy: it now writes like your data on any subject, and predicts other text far worse"
    return f"{nats:.2f} nats a token from the base on general text, which is {meaning}"


def judging_metric(summary: Mapping[str, Any], metrics: Sequence[Metric]) -> Metric | None:
    """The metric that judges a run whose answers are not meant to come back word for word."""
    return next((metric for metric in metrics if metric.verdict and metric.val_key in summary), None)


def verdict_lines(
    summary: Mapping[str, Any], metrics: Sequence[Metric] = (), *, with_fields: bool = False
) -> dict[str, str]:
    """The verdict's lines, by their labels. The first is the finding, and the last is the next step.

    `with_fields` adds the score of each field after the last side, which is the most telling one.
    """
    verdict = verdict_of(summary)
    finding, step = _finding({**summary, "verdict": verdict}, metrics)
    if faults := list(metric_faults(summary, metrics).values()):
        finding = " ".join(dict.fromkeys([finding, *(fault.finding for fault in faults)]))
        step = faults[-1].step
    lines = {"verdict": finding, **metric_lines(metrics, summary)}
    sides = {title: verdict[name] for name, title in SIDES.items() if name in verdict}
    if sides and not judging_metric(summary, metrics):
        lines |= {title: match_line(side) for title, side in sides.items()}
        if with_fields:
            lines |= field_lines(list(sides.values())[-1])
        lines |= {"judged": rule_line(*sides.values()), "sampling": _sampling_line(verdict)}
    return lines | {"forgetting": forgetting_line(summary["forgetting"]), "next step": step}


def _sampling_line(verdict: Mapping[str, Any]) -> str:
    if verdict["memorized"] or has_exact_answers(verdict.get("kind", "")):
        return "These answers are greedy, and so are those of generate and of an export."
    return "These answers are greedy. generate and an export vary theirs, unless given temperature=0."


def _finding(summary: Mapping[str, Any], metrics: Sequence[Metric]) -> tuple[str, str]:
    """What the run came to, and the next step."""
    verdict, trained = summary["verdict"], summary["verdict"].get("trained")
    if summary.get("trial"):
        return "A short trial says little about what would be learned.", "Give train.epochs, or use gpu=auto."
    if metric := judging_metric(summary, metrics):
        if fault := metric_faults(summary, metrics).get(metric.name):
            return fault
        value, held_out = summary[metric.val_key], summary.get("held_out", True)
        before = summary.get(f"{metric.val_key}_before")
        finding = metric.sentence(metric.verdict or "", value, held_out=held_out, before=before)
        if before is not None and value <= before:
            step = (
                "Read the samples in the report. If the training reward was still rising, train for longer."
            )
            return f"It has NOT improved. {finding}", step
        step = _try_it(summary)
    elif verdict.get("kind") == "facts":
        finding, step = _finding_on_documents(summary)
    elif "teacher" in summary and not has_exact_answers(verdict.get("kind", "")):
        finding, step = _finding_by_teacher(summary)
    elif not trained or trained["kind"] == "long" or verdict.get("text_in_chat_model"):
        finding, step = _finding_by_loss(summary)
    elif trained["match"] < 0.5:
        return "Most answers are NOT learned, even of the rows that it trained on.", _step_to_learn(summary)
    else:
        finding, step = _finding_by_matches(summary)
    if summary["forgetting"] >= HEAVY and not verdict["memorized"]:
        remedy = "If it must also talk of other things, halve optim.lr, or train for fewer epochs."
        # A model that gives labels or JSON is seldom wanted for anything else.
        step = (
            f"{remedy} If not: {step[0].lower()}{step[1:]}"
            if has_exact_answers(verdict.get("kind", ""))
            else remedy
        )
    return finding, step


def _improved(summary: Mapping[str, Any]) -> bool:
    return summary.get("val_loss", 0) < summary.get("val_loss_before", 0)


def _try_it(summary: Mapping[str, Any]) -> str:
    keys = {"chat": "true"} if summary["verdict"].keys() & SIDES else {}
    return f"Try it: {command('generate', run=summary['run'], **keys)}"


def _train_longer(summary: Mapping[str, Any]) -> str:
    return f"Train for longer, as with train.epochs={2 * max(1, round(summary.get('epochs', 1)))}."


def _finding_by_loss(summary: Mapping[str, Any]) -> tuple[str, str]:
    """For plain text and long answers, which are not expected word for word."""
    trained = summary["verdict"].get("trained")
    prediction = f"It predicts text like yours {'better' if _improved(summary) else 'no better'} than before"
    if summary["verdict"].get("text_in_chat_model"):
        return (
            f"{prediction}, and is still a chat model. Plain text teaches a manner and not facts.",
            "To have it answer questions on these texts, run it again with finetune.task=documents.",
        )
    step = _try_it(summary) if _improved(summary) else "Check what was read, with `prepare dump=FILE`."
    if not trained:
        return f"{prediction}.", step
    if trained["match"] > 0.5:
        return "Most of the answers that it trained on come back word for word.", step
    return f"{prediction}. Its answers are not yours word for word, so read them.", step


def _finding_by_teacher(summary: Mapping[str, Any]) -> tuple[str, str]:
    """A student is not expected to give its teacher's free answers word for word."""
    rows = "held-out prompts" if summary.get("held_out", True) else "the prompts that it trained on"
    before, after = summary.get("val_loss_before", math.nan), summary.get("val_loss", math.nan)
    change = f"its loss on {rows} went from {before:.3f} to {after:.3f}"
    if not _improved(summary):
        return f"It is NOT closer to its teacher: {change}.", "Give more prompts, or a stronger teacher."
    return f"It is closer to its teacher: {change}. Its words are not the teacher's, so read them.", _try_it(
        summary
    )


def _finding_on_documents(summary: Mapping[str, Any]) -> tuple[str, str]:
    verdict, step = summary["verdict"], f"Try it: {command('generate', run=summary['run'], chat='true')}"
    if "passage_match" not in (side := verdict.get("held_out", {})):
        finding = "No wording was held out, so it is not known how well it answers new questions."
    else:
        finding = (
            f"Of questions that it was not trained on, it answers {side['match']:.0%} right. The base alone: "
            f"{side['base_match']:.0%}. The base with the passage in its prompt: {side['passage_match']:.0%}."
        )
        if side["match"] < GOOD_MATCH:
            step = (
                "Read the questions in teacher_rows.jsonl. If they are vague, use a larger finetune.teacher; "
                "if not, raise distill.questions or train.epochs."
            )
    if verdict.get("documents_fit_a_prompt"):
        finding += " These documents would simply fit in the base's prompt, which needs no training."
    return finding, step


def _step_to_learn(summary: Mapping[str, Any]) -> str:
    """For a run that gets most of its own training rows wrong."""
    verdict = summary["verdict"]
    if verdict["trained"]["kind"] == "short":
        if verdict["examples"] <= SMALL_SHEET and not verdict["memorized"]:
            return "If it must give these very answers, run it again with finetune.memorize=true."
        if verdict["examples"] > SMALL_SHEET and _improved(summary):
            return f"If other wordings are right too, that is no fault. {_try_it(summary)}"
    return _train_longer(summary)


def _finding_by_matches(summary: Mapping[str, Any]) -> tuple[str, str]:
    """For a run that gets most of its training rows right. The test split has no say in the next step."""
    verdict, run = summary["verdict"], summary["run"]
    trained, held_out = verdict["trained"], verdict.get("held_out")
    if not held_out and trained["match"] == 1:
        step = f"Ask in other words too: {command('generate', run=run, chat='true')}"
        return "All of the answers that were checked come back.", step
    if not held_out:
        step = f"Look for questions that have two answers. {_train_longer(summary)}"
        return "Most of the answers that were checked come back.", step
    if held_out["match"] < trained["match"] / 2:
        return (
            "It gives the answers that it trained on, but mostly not those of other rows.",
            "Add varied rows. If each is a fact of its own, learn them all with finetune.memorize=true.",
        )
    finding = "It gives most of the answers that it trained on, and carries that over to other rows."
    if held_out["match"] < GOOD_MATCH:
        return finding, "Add rows like those that it got wrong."
    if has_exact_answers(trained["kind"]):
        files: dict[str, Any] = {"data.path": "new.csv", "to": "filled.csv"}
        return finding, f"Fill a table: {command('generate', run=run, **files)}"
    return finding, f"Export it: {command('export', run=run, to='my-model')}"


def _print_lines(lines: Mapping[str, str]) -> None:
    for label, line in lines.items():
        print(printable(f"  {label + ' ':<{_LABEL_WIDTH}}{line}"))


def print_verdict(summary: Mapping[str, Any], metrics: Sequence[Metric]) -> None:
    headings, rows = verdict_table(summary, metrics)
    if rows:
        print()
        print_table(headings, rows, lines=True)
    print()
    _print_lines(verdict_lines(summary, metrics, with_fields=True))


def print_rewards(scores: Mapping[str, Any]) -> None:
    """Print what `evaluate` found with a checker."""
    has_base = "forgetting" in scores
    worst_first = sorted(
        scores.get("answers", ()), key=lambda row: -math.inf if row["reward"] is None else row["reward"]
    )
    rows = [
        [
            _reward_text(row["reward"]),
            _short(row["prompt"], end=True),
            _short_answer(row["answer"], row["stop"]),
        ]
        for row in worst_first[:10]
    ]
    if rows:
        print_table(("reward", "question", "answer"), rows, lines=True)
    line = f"reward {_reward_text(scores['reward'])} over {format_number(scores['rewarded_rows'], 'row')}"
    print(f"{line} (the base: {_reward_text(scores['base_reward'])})" if has_base else line)
    lines = {}
    if len(scores["rewards"]) > 1:
        lines["rewards"] = ", ".join(
            f"{name} {_reward_text(mean)}" for name, mean in scores["rewards"].items()
        )
    if unrewarded := scores["rows"] - scores["rewarded_rows"]:
        lines["left out"] = f"{format_number(unrewarded, 'row')} whose rewards were all None"
    if scores["cut_share"]:
        lines["cut"] = f"{scores['cut_share']:.0%} of the answers reached grpo.max_tokens"
    if has_base:
        lines["forgetting"] = forgetting_line(scores["forgetting"])
    _print_lines(lines)


def print_comparison(scores: Mapping[str, Any], metrics: Sequence[Metric] = (), *, with_base: bool) -> None:
    """Print what `evaluate` found beside the loss."""
    lines = {}
    if "answers" in scores:
        rows = shown_rows(scores, "", 10)
        if with_base:
            print_table(HEADINGS, rows, lines=True)
        else:  # the base's column holds the answers that are judged
            print_table((*HEADINGS[:3], "answer"), [row[:-1] for row in rows], lines=True)
        lines["answers"] = match_line(scores, with_base=with_base)
        lines |= field_lines(scores) | {"judged": rule_line(scores)}
    for group, line in metric_lines(metrics, scores, prefix="").items():
        loss = scores.get(f"{group}_loss")  # the task's loss, where that is not the answers' likelihood
        lines[group] = line if loss is None else f"loss {loss:.4f}, {line}"
    if "forgetting" in scores:
        lines["the base"] = f"loss {scores['base_loss']:.4f}"
        lines["forgetting"] = forgetting_line(scores["forgetting"])
    _print_lines(lines)
