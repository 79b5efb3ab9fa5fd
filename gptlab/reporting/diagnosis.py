"""A diagnosis as a checklist, and the tables of what fits."""

from dataclasses import asdict
from typing import Any

from gptlab.data.facts import TeacherFacts
from gptlab.diagnosis.catalog import METHODS, CatalogData
from gptlab.diagnosis.diagnosis import Diagnosis, Longest
from gptlab.diagnosis.table import MODELS, TIERS
from gptlab.hardware.facts import Hardware
from gptlab.planning.fitting import DoesNotFit
from gptlab.planning.settings import Memory
from gptlab.reporting.checklist import plan_lines
from gptlab.reporting.terminal import print_table
from gptlab.units import format_bytes, format_count, format_duration, format_number

FITS_LEGEND = (
    "Micro-batch size, and the estimated peak memory. R: with gradient checkpointing. O: with offload."
)
_PARTS = {
    "tokens": "the data",
    "checkpoint": "checkpoint copy",
    "optimizer": "optimizer state",
    "loss": "loss chunks",
}


def print_diagnosis(found: Diagnosis) -> None:
    for section, checks in found.sections.items():
        print(section)
        for check in checks:
            print(f"  [{' ok ' if check.ok else 'FAIL'}] {check.name:<15}{check.finding}")
            if check.remedy:
                print(f"{'':<24}{check.remedy}")
    where = f"Plan for {found.hardware.name}"
    if not found.present:
        where += " (not here, so all of it is an estimate)"
    if isinstance(found.refusal, DoesNotFit):
        print(f"{where}: it does not fit, even at its smallest")
        _print_memory(found.refusal.memory, found.refusal.problem.usable_bytes)
        _print_longest(found.longest)
    if (plan := found.plan) is None:
        return
    print(where)
    for label, line in plan_lines(plan).items():
        print(f"  {label:<11}{line}")
    _print_memory(plan.memory, plan.capacity_bytes)
    _print_longest(found.longest)
    speed, time = f"{format_count(plan.tokens_per_second)} tokens/s", format_duration(plan.seconds)
    if found.speed_range:
        low, high = found.speed_range
        speed = f"about {speed}, from {format_count(low)} to {format_count(high)}"
        shortest, longest = (format_duration(plan.at_rate(rate).seconds) for rate in (high, low))
        time = time if shortest == longest else f"about {time}, from {shortest} to {longest}"
    print(f"  {'speed':<11}{speed} ({found.speed_basis})\n  {'time':<11}{time}")
    if found.teacher:
        print(f"  {'teacher':<11}{_teacher_line(found.teacher)}")


def _print_longest(longest: Longest | None) -> None:
    if not longest:
        return
    line = f"examples of up to {longest.tokens:,} tokens fit"
    if longest.is_models_limit:
        line += ", which is all that the model takes"
    if longest.host_bytes:
        line += f"; that needs {format_bytes(longest.host_bytes)} of the host's memory"
    print(f"  {'longest':<11}{line} (an estimate)")


def _teacher_line(teacher: TeacherFacts) -> str:
    work = (
        f"{teacher.name} first writes about {format_number(teacher.rows, 'row')}, whose lengths are assumed"
    )
    if not teacher.seconds:
        return f"{work}; a server's time is not known"
    return f"{work}; roughly {format_duration(teacher.seconds)} more, if none is cached"


def _print_memory(memory: Memory, capacity_bytes: int) -> None:
    print(f"  {'memory':<11}{format_bytes(memory.total)} of {format_bytes(capacity_bytes)} (an estimate)")
    for part, size in asdict(memory).items():
        if size:
            bar = "#" * round(30 * size / max(capacity_bytes, memory.total))
            print(f"{'':<13}{_PARTS.get(part, part):<16}{format_bytes(size):>9}  {bar}".rstrip())


def fits_rows(cells: list[dict[str, Any]]) -> tuple[list[str], list[list[str]]]:
    def shown(cell: dict[str, Any]) -> str:
        if not cell["fits"]:
            return "no"
        marks = " R" if cell["recompute"] else ""
        if cell["offload"]:
            marks += " O"
        return f"{cell['batch_size']}{marks}, {format_bytes(cell['memory_bytes'])}"

    rows = []
    for model in MODELS:
        row = [cell for cell in cells if cell["model"] == model]
        context = next((f"{cell['seq_len']:,}" for cell in row if cell["fits"]), "")
        rows.append([model, context, *map(shown, row)])
    return ["model", "context", *TIERS], rows


def print_fits(cells: list[dict[str, Any]]) -> None:
    print("\nWhat fits where, with this data's vocabulary")
    print_table(*fits_rows(cells))
    print(FITS_LEGEND)


def catalog_rows(cells: list[dict[str, Any]]) -> tuple[list[str], list[list[str]]]:
    def shown(cell: dict[str, Any] | None) -> str:
        if not (cell and cell["fits"]):
            return "no"
        mark = "*" if cell["cuts"] else ""
        return f"{cell['longest_context']:,}{mark} / {format_duration(cell['epoch_seconds'])}"

    by_key = {(cell["model"], cell["method"]): cell for cell in cells}
    models = {cell["model"]: format_count(cell["parameters"]) for cell in cells}
    rows = [
        [name, size, *(shown(by_key.get((name, method))) for method in METHODS)]
        for name, size in models.items()
    ]
    return ["model", "parameters", *METHODS], rows


def catalog_legend(work: CatalogData, *, cuts: bool = True) -> str:
    mean, longest = f"{work.workload.mean_tokens:,.0f}", f"{work.context:,}"
    legend = (
        "Estimates of the longest example that fits, in tokens, and of the time for one epoch.\n"
        f"That is of {work.examples:,} examples with {mean} tokens on average and up to {longest} "
        f"({work.basis})."
    )
    return f"{legend}\n*: the longest of them would be cut." if cuts else legend


def print_catalog(cells: list[dict[str, Any]], work: CatalogData, hardware: Hardware) -> None:
    print(f"\nWhat can be fine-tuned on {hardware.name}")
    print_table(*catalog_rows(cells))
    print(catalog_legend(work, cuts=any(cell["fits"] and cell["cuts"] for cell in cells)))
