"""A fine-tune's verdict in words: whether its answers come back, what it forgot, and one next step."""

from collections.abc import Mapping, Sequence
from typing import Any

from gptlab.errors import printable
from gptlab.inference.matching import has_exact_answers
from gptlab.reporting.advice import metric_faults
from gptlab.reporting.figures import metric_lines
from gptlab.reporting.terminal import command, print_table
from gptlab.runs.metrics import Metric

HEADINGS = ("", "question", "expected", "the base", "tuned")
SIDES = {"trained": "trained on", "held_out": "held out"}
# In nats a token. docs/performance.md has the runs that these were set by.
SLIGHT, HEAVY = 0.25, 0.8
SMALL_SHEET = 1000  # examples
_SHOWN_ROWS, _SHOWN_CHARACTERS = 3, 160
_RULES = {
    "short": "A match is the same words, whatever the case and punctuation.",
    "labels": "A match is the same label, whatever the case and punctuation.",
    "long": "A match is the same words. Long answers can be right in other words, so overlap (F1) says more.",
    "json": "A match is JSON that parses and is equal, with the same text round it.",
}


def shown_rows(
    side: Mapping[str, Any], title: str, most: int = _SHOWN_ROWS, *, marked: bool = True
) -> list[list[str]]:
    """Wrong and right ones in turn, so that neither hides the other."""
    wrong, right = ([row for row in side["answers"] if row["match"] is matched] for matched in (False, True))
    rows = sorted([*enumerate(wrong), *enumerate(right)], key=lambda pair: pair[0])[:most]
    return [
        [
            f"{title}{', ' * bool(title)}{'right' if row['match'] else 'differs'}" if marked else title,
            _short(row["prompt"], end=True),
            _short(row["expected"]),
            *(
                _short(f"{row[key]}…" if row[stop] == "length" else row[key])
                for key, stop in (("base_answer", "base_stop"), ("answer", "stop"))
            ),
        ]
        for _, row in rows
    ]


def verdict_table(
    summary: Mapping[str, Any], metrics: Sequence[Metric], most: int = _SHOWN_ROWS
) -> tuple[list[str], list[list[str]]]:
    """Its headings and its rows. Where a metric judges the run, no answer is expected back."""
    verdict, exact = summary["verdict"], not judging_metric(summary, metrics)
    sides = ((verdict[name], title) for name, title in SIDES.items() if name in verdict)
    rows = [row for side, title in sides for row in shown_rows(side, title, most, marked=exact)]
    return [heading if exact or heading != "expected" else "in the data" for heading in HEADINGS], rows


def _short(text: str, *, end: bool = False) -> str:
    if len(text := " ".join(text.split())) <= _SHOWN_CHARACTERS:
        return text
    return f"…{text[-_SHOWN_CHARACTERS:]}" if end else f"{text[:_SHOWN_CHARACTERS]}…"


def match_line(side: Mapping[str, Any], *, with_base: bool = True) -> str:
    count, kind = len(side["answers"]), side["kind"]

    def both(key: str) -> str:
        base = side.get(f"base_{key}") if with_base else None
        return f"{side.get(key, 0):.0%}" + ("" if base is None else f" (the base: {base:.0%})")

    parts = [f"{round(side['match'] * count)} of {count} match"]
    if with_base:
        parts[0] += f" (the base: {round(side['base_match'] * count)})"
    parts.append(
        f"accuracy {both('match')}"
        if kind == "labels"
        else f"{both('parses')} parse"
        if kind == "json"
        else f"overlap {both('overlap')}"
    )
    confusions = (
        f"{mix_up['expected']} as {mix_up['answer']!r} ×{mix_up['count']}"
        for mix_up in side.get("confusions", ())
    )
    return "; ".join(parts) + (f"; confused {listed}" if (listed := ", ".join(confusions)) else "")


def rule_line(*sides: Mapping[str, Any]) -> str:
    cut = sum(row["cut"] for side in sides for row in side["answers"])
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


def verdict_lines(summary: Mapping[str, Any], metrics: Sequence[Metric] = ()) -> dict[str, str]:
    """By their labels. The first says it plainly, and the last is the next step."""
    verdict = summary["verdict"]
    sides = {name: verdict[name] for name in SIDES if name in verdict}
    finding, step = _finding(summary, metrics)
    if faults := list(metric_faults(summary, metrics).values()):
        finding = " ".join(dict.fromkeys([finding, *(fault.finding for fault in faults)]))
        step = faults[-1].step
    if judging_metric(summary, metrics):
        sides = {}
    return {
        "verdict": finding,
        **metric_lines(metrics, summary),
        **{SIDES[name]: match_line(side) for name, side in sides.items()},
        **({"judged": rule_line(*sides.values()), "sampling": _sampling_line(verdict)} if sides else {}),
        "forgetting": forgetting_line(summary["forgetting"]),
        "next step": step,
    }


def _sampling_line(verdict: Mapping[str, Any]) -> str:
    kind = verdict.get("kind") or verdict.get("trained", {}).get("kind", "")
    if verdict["memorized"] or has_exact_answers(kind):
        return "These answers are greedy, and so are those of generate and of an export."
    return "These answers are greedy. generate and an export vary theirs, unless given temperature=0."


def _finding(summary: Mapping[str, Any], metrics: Sequence[Metric]) -> tuple[str, str]:
    verdict, run = summary["verdict"], summary["run"]
    trained, held_out = verdict.get("trained"), verdict.get("held_out")
    longer = f"Train for longer, as with train.epochs={2 * max(1, round(summary.get('epochs', 1)))}."
    use = (
        f"Try it: {command('generate', run=run, chat='true')}"
        if trained
        else f"Try it: {command('generate', run=run)}"
    )
    improved = summary.get("val_loss", 0) < summary.get("val_loss_before", 0)
    if summary.get("trial"):
        return "A short trial says little about what would be learned.", "Give train.epochs, or use gpu=auto."
    if metric := judging_metric(summary, metrics):
        if fault := metric_faults(summary, metrics).get(metric.name):
            return fault
        held = summary.get("held_out", True)
        finding, step = metric.sentence(metric.verdict or "", summary[metric.val_key], held_out=held), use
    elif verdict.get("text_in_chat_model"):
        finding = f"It predicts text like yours {'better' if improved else 'no better'} than before, and is "
        finding += "still a chat model. Plain text teaches a manner and not facts."
        step = "To have it answer questions on these texts, train on questions with their answers."
    elif not trained or trained["kind"] == "long":
        finding = f"It predicts text like yours {'better' if improved else 'no better'} than before."
        if trained and trained["match"] > 0.5:
            finding = "Most of the answers that it trained on come back word for word."
        elif trained:
            finding += " Its answers are not yours word for word, so read them."
        step = use if improved else "Check what was read, with `prepare dump=FILE`."
    elif trained["match"] < 0.5:
        finding = "Most answers are NOT learned, even of the rows that it trained on."
        facts = trained["kind"] == "short" and verdict["examples"] <= SMALL_SHEET and not verdict["memorized"]
        step = (
            "If it must give these very answers, run it again with finetune.memorize=true."
            if facts
            else longer
        )
        if verdict["examples"] > SMALL_SHEET and improved and trained["kind"] == "short":
            step = f"If other wordings are right too, that is no fault. {use}"
        return finding, step
    elif not held_out:
        every = trained["match"] == 1
        finding = f"{'All' if every else 'Most'} of the answers that were checked come back."
        step = (
            f"Ask in other words too: {command('generate', run=run, chat='true')}"
            if every
            else f"Look for questions that have two answers. {longer}"
        )
    elif held_out["match"] < trained["match"] / 2:
        finding = "It gives the answers that it trained on, but mostly not those of other rows."
        step = "Add varied rows. If each is a fact of its own, learn them all with finetune.memorize=true."
    else:
        finding = "It gives most of the answers that it trained on, and carries that over to other rows."
        step = (
            f"Export it: {command('export', run=run, to='my-model')}"
            if held_out["match"] >= 0.8
            else "Add rows like those that it got wrong."
        )
    if summary["forgetting"] >= HEAVY and not verdict["memorized"]:
        step = "If it must also talk of other things, halve optim.lr, or train for fewer epochs."
    return finding, step


def print_verdict(summary: Mapping[str, Any], metrics: Sequence[Metric]) -> None:
    headings, rows = verdict_table(summary, metrics)
    if rows:
        print()
        print_table(headings, rows, lines=True)
    print(
        "\n"
        + "\n".join(
            printable(f"  {label:<12}{line}") for label, line in verdict_lines(summary, metrics).items()
        )
    )


def print_comparison(found: Mapping[str, Any], metrics: Sequence[Metric] = (), *, with_base: bool) -> None:
    """What `evaluate` adds to the loss."""
    lines = {}
    if "answers" in found:
        rows = shown_rows(found, "", 10)
        print_table(
            HEADINGS if with_base else (*HEADINGS[:3], "answer"),
            rows if with_base else [row[:-1] for row in rows],
            lines=True,
        )
        lines = {"answers": match_line(found, with_base=with_base), "judged": rule_line(found)}
    for group, line in metric_lines(metrics, found, prefix="").items():
        loss = found.get(f"{group}_loss")  # the task's own, where it is not the likelihood of the answers
        lines[group] = line if loss is None else f"loss {loss:.4f}, {line}"
    if "forgetting" in found:
        lines |= {
            "the base": f"loss {found['base_loss']:.4f}",
            "forgetting": forgetting_line(found["forgetting"]),
        }
    for label, line in lines.items():
        print(printable(f"  {label:<12}{line}"))
