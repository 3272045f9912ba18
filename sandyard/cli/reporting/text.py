"""Formats a summary for standard output, as tables or as JSON."""

import json
from collections.abc import Iterator, Sequence

from sandyard.cli.reporting import wording
from sandyard.cli.reporting.examples import shortened
from sandyard.cli.reporting.spread import Spread
from sandyard.cli.reporting.summary import KINDS, Summary
from sandyard.cli.tables import table

_JSON_VERSION = 1
_ID_WIDTH = 60


def text_lines(summary: Summary) -> Iterator[str]:
    """Yield the report's lines. Untrusted text appears only in cells, where `table` escapes it."""
    yield wording.headline(summary)
    yield from wording.file_notes(summary)
    counts = [(wording.kind_name(kind), summary.counts[kind]) for kind in wording.present_kinds(summary)]
    verdicts = [(name, f"{count:,}", wording.percent(count / summary.counts.total())) for name, count in counts]
    yield from _section(("Verdict", "Tasks", "Share"), verdicts, [])
    yield from _section(("k", "pass@k", "Groups"), wording.pass_at_k_rows(summary), wording.pass_at_k_notes(summary))
    yield from _section(wording.SPREAD_HEADINGS, wording.spread_rows(summary), wording.spread_notes(summary))
    errors = [(shortened(example.id, _ID_WIDTH), example.message) for example in summary.error_examples.kept()]
    more = [f"... and {summary.errors - len(errors):,} more"] if summary.errors > len(errors) else []
    yield from _section(("Task", "Error"), errors, more + wording.error_notes(summary))


def json_line(summary: Summary) -> str:
    """Return the figures as one line of JSON. Later releases may add keys, but never change them."""
    return json.dumps(
        {
            "version": _JSON_VERSION,
            "tasks": summary.tasks,
            "verdicts": {kind.label: summary.counts[kind] for kind in KINDS if kind.graded},
            "ungraded": {kind.label: summary.counts[kind] for kind in KINDS if not kind.graded},
            "errors": summary.errors,
            "groups": len(summary.groups),
            "pass_at_k": [estimate._asdict() for estimate in summary.estimates],
            **{key: _spread_json(spread) for key, spread in summary.spreads.items()},
            "incomplete_line": summary.incomplete_line,
        }
    )


def _section(headings: Sequence[str], rows: Sequence[wording.Row], notes: Sequence[str]) -> list[str]:
    return ["", *table([heading.upper() for heading in headings], rows), *notes] if rows else []


def _spread_json(spread: Spread) -> dict[str, object] | None:
    return {"count": spread.count, **spread.quantiles(), "exact": spread.is_exact} if spread.count else None
