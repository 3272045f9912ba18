"""Formats results as Markdown tables, padded so that they are also readable in a terminal."""

from collections.abc import Iterable

from benchmarks.figures import Figure, Results, Samples, rounded
from benchmarks.subjects import CONFIGS
from benchmarks.targets import Verdict


def figure_table(figure: Figure, taken: dict[str, Samples]) -> str:
    """Return the table for one figure. Ratios are relative to the first subject that is not Sandyard."""
    other = next((name for name in taken if name not in CONFIGS), None)
    lines = [[figure, "samples", "median", "p99", *([f"over {other}"] if other else [])]]
    for name, samples in taken.items():
        ratio = [_ratio(samples.median / taken[other].median)] if other else []
        lines.append(
            [name, str(len(samples.values)), figure.format(samples.median), figure.format(samples.p99), *ratio]
        )
    return _table(lines)


def summary_table(results: Results) -> str:
    names = list(dict.fromkeys(name for taken in results.values() for name in taken))
    lines = [["Median (p99)", *names]]
    for figure, taken in results.items():
        lines.append([figure, *(_summary(figure, taken[name]) if name in taken else "" for name in names)])
    return _table(lines)


def verdict_table(verdicts: Iterable[Verdict]) -> str:
    lines = [["Target", "Subject", "Compared with", "At most", "Aim", "Reached", "Verdict"]]
    for verdict in verdicts:
        target = verdict.target
        show = _ratio if target.of else target.figure.format
        title = f"{target.figure}, {target.statistic}" if target.of and target.statistic != "median" else target.figure
        other = target.of if isinstance(target.of, Figure) else target.of.name if target.of else ""
        other += f", after subtracting {target.plus.name}" if target.plus else ""
        if verdict.reached is None:
            outcome = ["", "not measured"]
        else:
            outcome = [show(verdict.reached), "MISSED" if verdict.is_missed else "met"]
        aim = show(target.aim) if target.aim else ""
        lines.append([title, verdict.subject.name, other, show(target.most), aim, *outcome])
    return _table(lines)


def _summary(figure: Figure, samples: Samples) -> str:
    median = figure.format(samples.median)
    return f"{median} ({figure.format(samples.p99)})" if len(samples.values) > 1 else median


def _ratio(ratio: float) -> str:
    return f"1/{rounded(1 / ratio)}" if 0 < ratio < 0.1 else rounded(ratio)


def _table(lines: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines = [lines[0], ["-" * width for width in widths], *lines[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
