"""Formats a summary as one HTML page, which has no script and loads nothing."""

import base64
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources
from xml.etree.ElementTree import Element, tostring

from sandyard.cli.reporting import plots, wording
from sandyard.cli.reporting.examples import Example
from sandyard.cli.reporting.markup import element
from sandyard.cli.reporting.reading import PASSED
from sandyard.cli.reporting.summary import Kind, Summary

_HARDEST_GROUPS = 10


def page(summary: Summary, name: str) -> str:
    """Return the page for the results file called `name`."""
    style = element("style")
    style.text = resources.files(__package__).joinpath("page.css").read_text("utf-8")
    digest = base64.b64encode(hashlib.sha256(style.text.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
    head = element(
        "head",
        element("meta", charset="utf-8"),
        element("meta", http_equiv="Content-Security-Policy", content=policy),
        element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        element("title", f"{name} - Sandyard report"),
        style,
    )
    header = element(
        "header",
        element("p", "Sandyard report", class_="note"),
        element("h1", name),
        element("p", wording.headline(summary)),
        *(element("p", note, class_="warning") for note in wording.file_notes(summary) + wording.error_notes(summary)),
    )
    body = element("body", header, element("main", *_sections(summary)))
    return f"<!DOCTYPE html>\n{tostring(element('html', head, body, lang='en'), 'unicode', method='html')}\n"


def _sections(summary: Summary) -> Iterator[Element]:
    if summary.counts:
        yield _verdicts(summary)
        yield _pass_at_k(summary)
    if any(bins := summary.groups.by_pass_rate()):
        yield _groups(summary, bins)
    if rows := wording.spread_rows(summary):
        yield _spreads(summary, rows)
    for kind in wording.present_kinds(summary):
        if kind.label != PASSED:
            title = f"Failures: {wording.kind_name(kind)}"
            yield _examples(title, summary.failures[kind].kept(), summary.counts[kind])
    if summary.errors:
        yield _examples("Errors", summary.error_examples.kept(), summary.errors)


def _verdicts(summary: Summary) -> Element:
    rows = []
    for kind in wording.present_kinds(summary):
        share = summary.counts[kind] / summary.counts.total()
        bar = plots.share_bar(share, _style(kind))
        rows.append((wording.kind_name(kind), f"{summary.counts[kind]:,}", wording.percent(share), bar))
    return _section("Verdicts", _table(("Verdict", "Tasks", "Share", ""), rows, "verdicts"))


def _style(kind: Kind) -> str:
    colour = "good" if kind.label == PASSED else "limit" if kind.label.endswith("limit") else "bad"
    return colour if kind.graded else f"{colour} partial"


def _pass_at_k(summary: Summary) -> Element:
    plot = plots.pass_at_k_plot(summary.estimates, len(summary.groups))
    figure = _figure("The chance that at least one of k samples passes", plot)
    if any(0 < estimate.groups < len(summary.groups) for estimate in summary.estimates):
        figure.extend(_notes(["A faint bar leaves out some groups."]))
    table = _table(("k", "pass@k", "Groups"), wording.pass_at_k_rows(summary))
    return _section("pass@k", _columns(figure, element("div", table, *_notes(wording.pass_at_k_notes(summary)))))


def _groups(summary: Summary, bins: Sequence[int]) -> Element:
    columns = [_figure("Groups, by the share of their samples that passed", plots.pass_rate_plot(bins))]
    rows = [
        (element("bdi", name), f"{passes:,} of {samples:,}", wording.percent(passes / samples))
        for name, (samples, passes) in summary.groups.hardest(_HARDEST_GROUPS)
    ]
    if rows:
        failing = sum(bins[:-1])
        note = f"{len(rows):,} of the {wording.counted(failing, 'group')} with a failure."
        table = _table(("Hardest groups", "Passed", "Rate"), rows)
        columns.append(element("div", table, *_notes([note] if failing > len(rows) else [])))
    return _section("Groups", _columns(*columns))


def _spreads(summary: Summary, rows: Sequence[wording.Row]) -> Element:
    figures = [
        _figure(title, plots.histogram(summary.spreads[key], title, is_size=key == "peak_memory"))
        for key, (title, _) in wording.MEASURE_FORMATS.items()
        if summary.spreads[key].count
    ]
    notes = _notes(
        [
            "Bars count tasks. The horizontal axes are logarithmic, with zero at the left.",
            *wording.spread_notes(summary),
        ]
    )
    table = _table(wording.SPREAD_HEADINGS, rows)
    return _section("Time and memory", element("div", *figures, class_="histograms"), table, *notes)


def _examples(title: str, examples: Sequence[Example], total: int) -> Element:
    shown = f"{len(examples)} of {wording.counted(total, 'task')}"
    items = (_example(example, is_open=index == 0) for index, example in enumerate(examples))
    return element("section", element("h2", title, " ", element("small", shown)), *items)


def _example(example: Example, *, is_open: bool) -> Element:
    line = element("summary", element("bdi", example.id, class_="id"))
    if example.group is not None:
        line.append(element("span", " group ", element("bdi", example.group), class_="note"))
    if example.case is not None:
        line.append(element("span", f" cases[{example.case}]", class_="note"))
    lines = example.message.rstrip("\n").split("\n")
    preview = lines[-1 if "Traceback" in lines[0] else 0]
    line.append(element("span", " ", element("bdi", preview), class_="preview"))
    excerpts = (
        _figure(name, element("pre", element("samp", text) if text else element("i", "empty")), name)
        for name, text in example.excerpts.items()
    )
    message = element("pre" if len(lines) > 1 else "p", example.message, class_="message")
    details = element("details", line, message, element("div", *excerpts, class_="excerpts"))
    if is_open:
        details.set("open", "")
    return details


def _section(title: str, *content: Element) -> Element:
    return element("section", element("h2", title), *content)


def _columns(*content: Element) -> Element:
    return element("div", *content, class_="columns")


def _figure(caption: str, content: Element, style: str = "chart") -> Element:
    return element("figure", element("figcaption", caption), content, class_=style)


def _notes(notes: Iterable[str]) -> list[Element]:
    return [element("p", note, class_="note") for note in notes]


def _table(headings: Sequence[str], rows: Iterable[Sequence[Element | str]], style: str = "figures") -> Element:
    head = element("thead", element("tr", *(element("th", heading, scope="col") for heading in headings)))
    body = element("tbody", *(element("tr", *(element("td", cell) for cell in row)) for row in rows))
    return element("div", element("table", head, body, class_=style), class_="scroll")
