"""Computes a report's figures in one pass over the results."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from sandyard.cli.reporting.examples import Examples, short_error
from sandyard.cli.reporting.groups import Groups, PassAtK
from sandyard.cli.reporting.reading import MEASURES, PASSED, UNGRADED_LABELS, VERDICTS, Line, ResultsReader
from sandyard.cli.reporting.spread import Spread


class Kind(NamedTuple):
    """One way in which a task can end. Graded and ungraded passes are different kinds."""

    label: str
    graded: bool


KINDS = (*(Kind(label, True) for label in VERDICTS), *(Kind(label, False) for label in UNGRADED_LABELS))


class Summary:
    """The figures of a batch. Its size depends on the number of groups, and not on the number of results."""

    def __init__(self) -> None:
        self.counts: Counter[Kind] = Counter()
        self.failures: defaultdict[Kind, Examples] = defaultdict(Examples)
        self.errors = 0
        self.error_examples = Examples()
        self.groups = Groups()
        self.estimates: list[PassAtK] = []
        self.spreads = {key: Spread() for key in MEASURES}
        self.incomplete_line: int | None = None

    @property
    def tasks(self) -> int:
        return self.counts.total() + self.errors

    @property
    def passed(self) -> int:
        return sum(count for kind, count in self.counts.items() if kind.label == PASSED)

    @property
    def ungraded(self) -> int:
        return sum(count for kind, count in self.counts.items() if not kind.graded)

    def add(self, line: Line) -> None:
        if line.label is None:
            self.errors += 1
            self.error_examples.add(line)
            # The group still counts, so that the report shows that pass@k leaves it out if it has only errors.
            self.groups.add(line.group, samples=0, passes=0)
            return
        kind = Kind(line.label, line.graded)
        self.counts[kind] += 1
        self.groups.add(line.group, samples=1, passes=int(line.label == PASSED))
        if line.label != PASSED:
            self.failures[kind].add(line)
        for key, spread in self.spreads.items():
            if (value := line.record.get(key)) is not None:
                spread.add(value)


def summarise(reader: ResultsReader, ks: Sequence[int]) -> Summary:
    """Read all the results and return their figures, with pass@k for each of `ks`, or for the default values."""
    summary = Summary()
    # `--resume` runs these tasks again, so each counts as an error only if no later line has its id.
    not_started: dict[str, tuple[str | None, str]] = {}
    for line in reader:
        not_started.pop(line.id, None)
        if line.label is None and line.record.get("started") is False:
            not_started[line.id] = line.group, short_error(line)
        else:
            summary.add(line)
    for task_id, (group, error) in not_started.items():
        summary.add(Line(task_id, group, label=None, graded=False, record={"error": error}))
    summary.estimates = summary.groups.estimates(ks)
    summary.incomplete_line = reader.incomplete_line
    return summary
