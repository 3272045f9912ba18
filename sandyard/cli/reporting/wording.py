"""Formats the figures and the notes that the terminal and the page both show."""

from collections.abc import Callable

from sandyard.cli.reporting.spread import QUANTILES
from sandyard.cli.reporting.summary import KINDS, Kind, Summary
from sandyard.sandboxes.settings.units import format_size

Row = tuple[str, ...]


def seconds(value: float) -> str:
    if 0 < value < 0.9995:
        return f"{value * 1000:.3g} ms"
    return f"{value:.3g} s" if value < 100 else f"{value:,.0f} s"


def size(value: float) -> str:
    return format_size(round(value))


MEASURE_FORMATS: dict[str, tuple[str, Callable[[float], str]]] = {
    "cpu_time": ("CPU time", seconds),
    "duration": ("Wall time", seconds),
    "peak_memory": ("Peak memory", size),
}
SPREAD_HEADINGS = ("Measure", "Tasks", *QUANTILES)


def percent(share: float) -> str:
    """Format a share as a percentage, which reads 0% or 100% only if it is exactly that."""
    if 0 < share < 0.001:
        return "<0.1%"
    return ">99.9%" if 0.999 < share < 1 else f"{share:.1%}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def kind_name(kind: Kind) -> str:
    return kind.label if kind.graded else f"{kind.label} (ungraded)"


def present_kinds(summary: Summary) -> list[Kind]:
    return [kind for kind in KINDS if summary.counts[kind]]


def headline(summary: Summary) -> str:
    if not summary.tasks:
        return "There are no results."
    groups = f" in {counted(len(summary.groups), 'group')}" if summary.groups.named else ""
    errors = f", {summary.errors:,} could not be run" if summary.errors else ""
    failed = summary.counts.total() - summary.passed
    return f"{counted(summary.tasks, 'task')}{groups}: {summary.passed:,} passed, {failed:,} failed{errors}."


def pass_at_k_rows(summary: Summary) -> list[Row]:
    return [
        (f"{k:,}", "-" if value is None else percent(value), f"{groups:,} of {len(summary.groups):,}")
        for k, value, groups in summary.estimates
    ]


def pass_at_k_notes(summary: Summary) -> list[str]:
    notes = []
    if any(estimate.groups < len(summary.groups) for estimate in summary.estimates):
        notes.append("Each figure covers only the groups that have at least k samples.")
    if unnamed := len(summary.groups) - len(summary.groups.named):
        notes.append(f"A task with no group is a group of its own ({counted(unnamed, 'task')}).")
    if summary.ungraded:
        notes.append(
            f"An ungraded task passes if it exits with 0 and hits no limit ({counted(summary.ungraded, 'task')})."
        )
    return notes


def spread_rows(summary: Summary) -> list[Row]:
    return [
        (title, f"{spread.count:,}", *map(format_value, spread.quantiles().values()))
        for key, (title, format_value) in MEASURE_FORMATS.items()
        if (spread := summary.spreads[key]).count
    ]


def spread_notes(summary: Summary) -> list[str]:
    is_exact = all(spread.is_exact for spread in summary.spreads.values())
    return [] if is_exact else ["The median, p90 and p99 are within 1% of the exact values."]


def error_notes(summary: Summary) -> list[str]:
    if not summary.errors:
        return []
    tasks = counted(summary.errors, "task")
    return [f"{tasks} could not be run. Errors are not verdicts, so the shares and pass@k leave them out."]


def file_notes(summary: Summary) -> list[str]:
    if summary.incomplete_line is None:
        return []
    return [f"Line {summary.incomplete_line} is incomplete, and was left out. The batch may still be running."]
