"""What a report shows: of a run, of several laid over each other, or of a sweep. The result comes first."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gptlab.config.options import show
from gptlab.judging.matching import wilson_interval
from gptlab.reporting import answers, curves
from gptlab.reporting.advice import result_notes
from gptlab.reporting.curves import Views
from gptlab.reporting.figures import (
    BITS_PER_BYTE,
    FORGETTING,
    LOSS,
    MEMORY,
    MFU,
    SPEED,
    TEST_MATCH,
    TIME,
    TOKENS,
    VAL_MATCH,
    Figure,
    figure_of,
    metric_figures,
    outcome_figures,
)
from gptlab.reporting.page import Block, Page, Section, Tile
from gptlab.reporting.results import sweep_lines
from gptlab.reporting.verdict import SIDES, verdict_lines
from gptlab.runs import ranking
from gptlab.runs.folder import RunFolder
from gptlab.runs.metrics import Metric
from gptlab.runs.reading import Damage, RunView
from gptlab.runs.sweep_table import sweep_ranking, swept_keys
from gptlab.training.titles import fast_path_title
from gptlab.units import format_count, format_number

_STATUS = {
    "in progress": "In progress: this page shows the steps so far.",
    "crashed": "Crashed or killed: it left no summary. resume= goes on from its last checkpoint.",
    "interrupted": "Interrupted. resume= goes on with it.",
    "finished": "Finished.",
    "unknown": "How it ended is not known.",
}
_COSTS = (TOKENS, SPEED, MFU, MEMORY)
_MOST_SAMPLES = 8


def run_page(view: RunView) -> Page:
    views = {"": view}
    if view.base:
        tiles, cost_tiles = _fine_tunes_tiles(view), _tiles(view, _COSTS)
    else:
        tiles, cost_tiles = (
            _tiles(view, [*metric_figures(view.metrics), LOSS, BITS_PER_BYTE, TIME, *_COSTS]),
            [],
        )
    sections = []
    if answers.has_verdict(view):
        sections += [
            answers.verdict_section(view),
            answers.fields_section(view),
            *answers.answer_sections(view),
        ]
    notes = result_notes(view.summary, view.metrics) if view.rows else ["No step has been logged yet."]
    advice = [view.summary["advice"]] if view.summary.get("advice") else []
    sections += [
        Section("Learning", notes, curves.learning_plots(views)),
        Section("Speed and memory", advice, curves.cost_plots(views), tiles=cost_tiles),
        _fast_paths("Fast paths", view),
        Section("Samples", blocks=_samples(view), folded=bool(answers.sides_of(view))),
        _plan("The plan", view),
        Section("To repeat it", blocks=[Block("", view.command())]),
    ]
    return Page(str(view.run.path), _status(view), _facts(view), tiles, sections)


def _status(view: RunView) -> str:
    status = _STATUS.get(view.status) or f"Failed: {view.summary.get('error', 'the cause is not recorded.')}"
    return f"A short trial. {status}" if view.plan.get("trial") else status


def _facts(view: RunView) -> dict[str, str]:
    """What was trained, from what, on what and where."""
    plan, settings, data = view.plan, view.settings, view.data_name
    if data and (examples := view.record.get("data", {}).get("examples")):
        data += f" ({format_number(examples, 'example')} trained on)"
    facts = {
        "Base": view.base,
        "Starts from": settings.get("init"),
        "Data": data,
        "Validation data": settings.get("data.val_path"),
        "Test data": settings.get("data.test_path"),
    }
    if view.base:
        facts["Method"] = ", ".join(
            map(str, filter(None, map(settings.get, ("finetune.task", "finetune.method"))))
        )
    if plan.keys() >= {"model", "parameters", "hardware", "precision"}:
        model, device = plan["model"], plan["hardware"]["name"]
        if (devices := view.summary.get("devices", 1)) > 1:
            device = f"{devices} × {device}"
        facts["Model"] = (
            f"{model['n_layer']} layers × {model['d_model']}, {format_count(plan['parameters'])} parameters, "
            f"in {plan['precision']} on {device}"
        )
    return {label: str(fact) for label, fact in facts.items() if fact}


def _tiles(view: RunView, figures: Sequence[Figure]) -> list[Tile]:
    tiles = []
    for figure in figures:
        if (value := view.latest(figure.key)) is not None:
            before = view.summary.get(f"{figure.key}_before")
            detail = f"before: {figure.show(before)}" if isinstance(before, float) else ""
            tiles.append(Tile(figure.label, figure.show(value), detail))
    return tiles


def _fine_tunes_tiles(view: RunView) -> list[Tile]:
    tiles = answers.match_tiles(view) + _tiles(view, metric_figures(view.metrics))
    if "forgetting" in view.summary:
        tiles.append(answers.forgetting_tile(view.summary["forgetting"]))
    is_rewarded = any(metric.is_objective for metric in view.metrics)
    return tiles + _tiles(view, [TIME] if is_rewarded else [LOSS, TIME])


def _plan(title: str, view: RunView) -> Section:
    warnings = [f"Warning: {warning}" for warning in view.plan.get("warnings", ())]
    decisions = view.record.get("decisions", ())
    rows = [[decision["key"], show(decision["value"]), decision["reason"]] for decision in decisions]
    return Section(title, warnings, headings=["setting", "value", "why"], rows=rows)


def _fast_paths(title: str, view: RunView) -> Section:
    rows = [
        [fast_path_title(name), "yes" if path["used"] else "no", path.get("why") or _check_result(path)]
        for name, path in view.summary.get("fast_paths", {}).items()
    ]
    return Section(title, headings=["", "used", "notes"], rows=rows)


def _check_result(path: Mapping[str, Any]) -> str:
    difference, speedup = path.get("gradient_difference"), path.get("speedup")
    if not isinstance(difference, float):
        return ""
    checked = f"checked at the start: its gradient differs by {difference:.2%}"
    return f"{checked}, and a pass is {speedup:.2f}× as fast" if isinstance(speedup, float) else checked


def _samples(view: RunView) -> list[Block]:
    """A fine-tune's answers before training, then samples at even distances from the first to the last."""
    before = view.summary.get("answers_before", ())
    blocks = [Block("before training", f"{answer['prompt']}\n{answer['text']}") for answer in before]
    if not view.samples:
        return blocks
    last, losses = len(view.samples) - 1, dict(zip(*view.series("step", "val_loss"), strict=True))
    for number in sorted({round(place * last / (_MOST_SAMPLES - 1)) for place in range(_MOST_SAMPLES)}):
        step, text = view.samples[number]["step"], view.samples[number]["text"]
        loss = f", validation loss {losses[step]:.3f}" if step in losses else ""
        blocks.append(Block(f"step {step:,}{loss}", text))
    return blocks


def comparison_page(runs: Sequence[RunView]) -> Page:
    views = dict(zip(_names(runs), runs, strict=True))
    judged = {name: view for name, view in views.items() if answers.has_verdict(view)}
    findings = {name: verdict_lines(view.summary, view.metrics)["verdict"] for name, view in judged.items()}
    tiles, notes = _best_run(views)
    sections = [
        Section("Results", notes, headings=["", *views], rows=_result_rows(views)),
        _compared_fields(judged),
        _differing_settings(views),
        Section("Verdicts", facts=findings),
    ]
    learning, advice, samples = [], [], []
    for name, view in views.items():
        if name in judged:
            shown = [answer for section in answers.answer_sections(view) for answer in section.answers]
            sections.append(Section(f"{name}: answers", answers=shown, folded=True))
        learning += [f"{name}: {note}" for note in result_notes(view.summary, view.metrics)]
        if view.summary.get("advice"):
            advice.append(f"{name}: {view.summary['advice']}")
        samples += [Block(f"{name}: {caption}", text) for caption, text in _samples(view)[-1:]]
    sections += [
        Section("Learning", learning, curves.learning_plots(views)),
        Section("Speed and memory", advice, curves.cost_plots(views)),
    ]
    if len({_used_fast_paths(view) for view in runs}) > 1:
        sections += [_fast_paths(f"{name}: fast paths", view) for name, view in views.items()]
    sections += [
        Section("Samples", blocks=samples, folded=bool(judged)),
        replace(_plan(f"The plan of {next(iter(views))}", runs[0]), folded=True),
        Section("To repeat a run", blocks=[Block(name, view.command()) for name, view in views.items()]),
    ]
    return Page(", ".join(views), "A comparison of runs.", _shared_facts(views), tiles, sections)


def _names(views: Sequence[RunView]) -> list[str]:
    """The shortest ends of the runs' paths that tell them apart. A sweep's job keeps its sweep's name."""
    paths = [view.run.path.resolve() for view in views]
    for count in range(1, max(len(path.parts) for path in paths)):
        names = [str(Path(*path.parts[-(count + 1 if path.name.isdigit() else count) :])) for path in paths]
        if len(set(names)) == len(paths):
            return names
    return list(map(str, paths))


def _shared_facts(views: Views) -> dict[str, str]:
    all_facts = [_facts(view) for view in views.values()]
    first = all_facts[0] if all_facts else {}
    return {
        label: fact for label, fact in first.items() if all(facts.get(label) == fact for facts in all_facts)
    }


def _used_fast_paths(view: RunView) -> frozenset[str]:
    return frozenset(name for name, path in view.summary.get("fast_paths", {}).items() if path["used"])


def _best_run(views: Views) -> tuple[list[Tile], list[str]]:
    """A tile that names the best of the finished runs, and what to keep in mind about the comparison."""
    finished = {name: view for name, view in views.items() if view.status == "finished"}
    results = {name: view.summary for name, view in finished.items()}
    metric = ranking.ranking_metric(list(results.values()), curves.metrics_of(finished))
    notes = []
    data_facts = [view.record["data"] for view in views.values() if "data" in view.record]
    if len({(facts["tokenizer"], facts["vocab_size"]) for facts in data_facts}) > 1:
        notes.append("The tokenizers differ, so compare bits per byte, not losses.")
        metric = ranking.BITS_PER_BYTE if metric == ranking.LOSS else metric
    if len({(view.data_name, str(view.settings.get("data.val_path"))) for view in views.values()}) > 1:
        notes.append("The runs name different data, so their figures may come from different rows.")
    if len({tuple(known.name for known in view.metrics) for view in finished.values()}) > 1:
        notes.append("The runs learn different tasks, so their losses do not compare.")
        if metric == ranking.LOSS:
            return [], notes
    best = ranking.best_of(results, metric)
    if best is None or len(finished) < 2:
        return [], notes
    return [_best_tile(best, finished[best], metric)], notes + _doubts(best, finished, metric)


def _best_tile(name: str, view: RunView, metric: Metric) -> Tile:
    figure = figure_of(metric)
    return Tile(f"best by {figure.label}", name, _result(view, figure) or "")


def _doubts(best: str, views: Views, metric: Metric) -> list[str]:
    """A note on the runs whose match rate lies within the interval of the best one's."""
    side = answers.sides_of(views[best]).get("held_out")
    if metric != ranking.MATCH or not side:
        return []
    low, _ = wilson_interval(side["right"], side["count"])
    close = [
        name for name, view in views.items() if name != best and view.summary.get("val_match", -1) >= low
    ]
    if not close:
        return []
    others = " and ".join(close) if len(close) <= 2 else f"{len(close)} of the others"
    return [
        f"On {format_number(side['count'], 'held-out row')}, any lead of {best} over {others} may be chance. "
        "A tie goes to the lower validation loss, and the test split is not used to choose."
    ]


def _result(view: RunView, figure: Figure) -> str | None:
    """A figure as text. A match rate has its count and its interval on a second line."""
    value = view.latest(figure.key)
    if value is None:
        return None
    side = answers.sides_of(view).get({VAL_MATCH: "held_out", TEST_MATCH: "test"}.get(figure, ""))
    return f"{figure.show(value)}\n{answers.count_text(side)}" if side else figure.show(value)


def _result_rows(views: Views) -> list[list[str | None]]:
    """A row for each figure that any of the runs has, and for the base and the data if they differ."""
    cells: dict[str, list[str | None]] = {"status": [view.status for view in views.values()]}
    for label, names in (
        ("base", [view.base for view in views.values()]),
        ("data", [view.data_name for view in views.values()]),
    ):
        if len(set(names)) > 1:
            cells[label] = names
    for figure in (*outcome_figures(curves.metrics_of(views)), BITS_PER_BYTE, TIME, *_COSTS):
        label = f"{figure.label}, nats a token" if figure == FORGETTING else figure.label
        cells[label] = [_result(view, figure) for view in views.values()]
    return [[label, *row] for label, row in cells.items() if any(row)]


def _compared_fields(views: Views) -> Section:
    """Each field's score, on the most telling side that all the runs with fields have."""
    scored = {}
    for name, view in views.items():
        if sides := {
            key: side["fields"] for key, side in answers.sides_of(view).items() if side.get("fields")
        }:
            scored[name] = sides
    shared = [key for key in reversed(SIDES) if all(key in sides for sides in scored.values())]
    if not scored or not shared:
        return Section("Fields")
    columns = [sides[shared[0]] for sides in scored.values()]
    rows = [
        [field, *(answers.field_score(scores[field]) if field in scores else None for scores in columns)]
        for field in dict.fromkeys(field for scores in columns for field in scores)
    ]
    return Section(f"Fields ({SIDES[shared[0]]})", headings=["", *scored], rows=rows)


def _differing_settings(views: Views) -> Section:
    all_settings = [view.settings for view in views.values()]  # empty for a run whose record is damaged
    rows = []
    for key in dict.fromkeys(key for settings in all_settings for key in settings):
        if len({show(settings.get(key)) for settings in all_settings if settings}) > 1:
            rows.append([key, *(show(settings.get(key)) if settings else "?" for settings in all_settings)])
    notes = [] if rows else ["None." if all(all_settings) else "None that are known."]
    return Section("Settings that differ", notes, headings=["", *views], rows=rows)


def sweep_page(folder: Path, rows: list[dict[str, Any]], damage: Damage) -> Page:
    keys, finished = swept_keys(rows), [row for row in rows if row["status"] == "finished"]
    metric = sweep_ranking(folder, rows)
    views: dict[str, RunView] = {}
    tiles: list[Tile] = []
    notes: list[str] = []
    names = {row["job"]: _job_name(row, keys) for row in rows}
    for job, name in names.items():
        if (run := RunFolder(folder / str(job))).has_begun:
            views[name] = RunView.of(run, damage)
    for row in rows:
        name = names[row["job"]]
        if row["best"] and name in views:
            tiles.insert(0, _best_tile(name, views[name], metric))
            notes = _doubts(name, views, metric)
        if row["fastest"]:
            tiles.append(Tile("fastest", name, f"{SPEED.shown(row)} tokens/s"))
    headings, lines = sweep_lines(folder, rows)
    for row, cells in zip(rows, lines, strict=True):  # a page has room for each rate's count and interval
        for figure in (VAL_MATCH, TEST_MATCH):
            if figure.shown(row) and (view := views.get(names[row["job"]])):
                cells[headings.index(figure.label)] = _result(view, figure)
    sections = [Section("Jobs", notes, headings=headings, rows=lines)]
    for key in keys or ["job"]:
        sections.append(Section(f"Against {key}", plots=curves.sweep_plots(key, keys, finished, metric)))
    sections += [
        Section("Learning", plots=curves.loss_plots(views)),
        Section("To repeat a job", blocks=[Block(name, view.command()) for name, view in views.items()]),
    ]
    status = f"A sweep: {len(finished)} of {len(rows)} jobs finished. Each job's folder has its own page."
    return Page(str(folder), status, _shared_facts(views), tiles, sections)


def _job_name(row: Mapping[str, Any], keys: Sequence[str]) -> str:
    return ", ".join(f"{key}={row[key]}" for key in keys if row[key] is not None) or f"job {row['job']}"
