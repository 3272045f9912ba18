"""Draws the README's chart: small bar charts, each with its own linear scale."""

from collections.abc import Iterator
from html import escape

from benchmarks.figures import Figure, Results, Samples
from benchmarks.subjects import CONFIGS

PANELS = {
    Figure.FRESH: "Start a sandbox, run a command, close",
    Figure.START: "Start and run a first command",
    Figure.HUMANEVAL_PYTHON: "Run HumanEval's 164 programs",
    Figure.PANDAS: "Start and run a small pandas job",
    Figure.EXECUTE: "Run a command",
    Figure.READ: "Read a 4 KB file",
}
CAPTION = "Medians of one run on one machine. Shorter is better, and each panel has its own scale."

# Use mid-tones on a transparent background, so that the chart is readable on both light and dark pages.
_INK, _OURS, _OTHERS = "#757d88", "#2f81f7", "#9aa1ab"
_LINE, _LABEL, _LONGEST_BAR, _PANEL = 22, 146, 200, 420


def draw(results: Results) -> str:
    """Return the text of an SVG file, with a panel for each figure of `PANELS` that was measured."""
    parts, top = [], 0
    figures = [figure for figure in PANELS if figure in results]
    for first in range(0, len(figures), 2):
        pair = figures[first : first + 2]
        for column, figure in enumerate(pair):
            parts += [f'<g transform="translate({column * _PANEL} {top})">', *_panel(figure, results[figure]), "</g>"]
        top += _LINE * (2 + max(len(results[figure]) for figure in pair))
    width, height = 2 * _PANEL, top + _LINE
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        f'role="img" font-family="Helvetica, Arial, sans-serif" font-size="13" fill="{_INK}">'
    )
    title = "<title>The speed of Sandyard beside other sandboxes</title>"
    return "\n".join([head, title, *parts, _text(0, top + 12, CAPTION, 'font-size="12"'), "</svg>\n"])


def _panel(figure: Figure, taken: dict[str, Samples]) -> Iterator[str]:
    yield _text(0, 16, PANELS[figure], 'font-size="15" font-weight="bold"')
    medians = sorted((samples.median, name) for name, samples in taken.items())
    for place, (median, name) in enumerate(medians, 1):
        top = 6 + place * _LINE
        length = max(1, round(_LONGEST_BAR * median / medians[-1][0], 1))
        colour, style = (_OURS, f'fill="{_OURS}" font-weight="bold"') if name in CONFIGS else (_OTHERS, "")
        yield _text(0, top + 12, name, style)
        yield f'<rect x="{_LABEL}" y="{top}" width="{length}" height="15" fill="{colour}"/>'
        yield _text(round(_LABEL + length + 6), top + 12, figure.format(median), style)


def _text(x: int, y: int, words: str, style: str) -> str:
    return f'<text x="{x}" y="{y}" {style}>{escape(words)}</text>'
