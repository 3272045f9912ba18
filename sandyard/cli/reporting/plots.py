"""Draws the page's plots as inline SVG. The style sheet sets their colours."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

from sandyard.cli.reporting import wording
from sandyard.cli.reporting.groups import PassAtK
from sandyard.cli.reporting.markup import element
from sandyard.cli.reporting.spread import Spread, bucket_position, bucket_value

_HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 200, 44, 22, 20, 24
_WIDE, _NARROW = 480, 320
_HISTOGRAM_BARS, _MOST_TICKS, _MOST_LABELLED_BARS = 40, 5, 10

# A position along an axis, from 0 to 1, and its label.
_Tick = tuple[float, str]


class _Bar(NamedTuple):
    value: float
    tooltip: str
    style: str = "bar"
    label: str = ""


def share_bar(share: float, style: str) -> Element:
    """Draw a horizontal bar for a table's cell. A share above zero is always wide enough to see."""
    track = element("rect", width="100%", height="100%", rx=3, class_="track")
    bar = element("rect", width=f"{max(share, 0.01) if share else 0:.2%}", height="100%", rx=3, class_=style)
    return element("svg", track, bar, class_="share", aria_hidden="true")


def pass_at_k_plot(estimates: Sequence[PassAtK], all_groups: int) -> Element:
    """Draw a bar for each k. A bar is faint if it leaves out some groups."""
    step = math.ceil(len(estimates) / _MOST_LABELLED_BARS)
    bars, ticks = [], []
    for index, (k, value, groups) in enumerate(estimates):
        text = "-" if value is None else wording.percent(value)
        tooltip = f"pass@{k}: {text}, over {wording.counted(groups, 'group')}"
        is_labelled = index % step == 0
        bars.append(_Bar(value or 0, tooltip, "bar" if groups == all_groups else "bar partial", text * is_labelled))
        if is_labelled:
            ticks.append(((index + 0.5) / len(estimates), _short(k)))
    percentages = [(quarter / 4, f"{quarter * 25}%") for quarter in range(5)]
    return _bar_chart("pass@k for each k", _WIDE, bars, 1, ticks, percentages)


def pass_rate_plot(bins: Sequence[int]) -> Element:
    """Draw the number of groups in each bin of `Groups.by_pass_rate`."""
    names = ["none", *(f"{low}% to {low + 10}%" for low in range(0, 100, 10)), "all"]
    styles = ["bad", *["bar"] * 10, "good"]
    bars = [
        _Bar(count, f"{wording.counted(count, 'group')} in which {name} of the samples passed", style)
        for count, name, style in zip(bins, names, styles, strict=True)
    ]
    inner = [((1 + tenths) / 12, f"{tenths}0%") for tenths in (2, 4, 6, 8)]
    return _count_chart("Groups by pass rate", _WIDE, bars, [(0.5 / 12, "none"), *inner, (11.5 / 12, "all")])


def histogram(spread: Spread, title: str, *, is_size: bool) -> Element:
    """Draw a spread on a logarithmic axis. The first bar also holds zero, and all values too small to matter."""
    format_value = wording.size if is_size else wording.seconds
    floor = math.floor(bucket_position(1024 if is_size else 0.0001))
    lowest = max(min(spread.buckets, default=floor), floor)
    span = max(max(spread.buckets, default=floor), floor) - lowest + 1
    # Every bar has the same whole number of buckets, or some bars would be taller only because they are wider.
    per_bar = max(math.ceil(span / (_HISTOGRAM_BARS - 2)), 2)
    length = per_bar * _HISTOGRAM_BARS
    start = lowest - (per_bar if spread.zeros else (length - span) // 2)
    counts = [spread.zeros] + [0] * (_HISTOGRAM_BARS - 1)
    for bucket, count in spread.buckets.items():
        counts[max(bucket - start, 0) // per_bar] += count
    edges = [0, *(bucket_value(start + index * per_bar) for index in range(1, _HISTOGRAM_BARS + 1))]
    bars = [
        _Bar(count, f"{wording.counted(count, 'task')} from {format_value(low)} to {format_value(high)}")
        for count, low, high in zip(counts, edges, edges[1:], strict=False)
    ]
    ticks: list[_Tick] = []
    for values in _round_values(is_size):
        placed = (((bucket_position(value) - start) / length, format_value(value)) for value in values)
        if len(ticks := [tick for tick in placed if 0 <= tick[0] <= 1]) <= _MOST_TICKS:
            break
    return _count_chart(f"{title} of the tasks", _NARROW, bars, ticks)


def _round_values(is_size: bool) -> Iterable[list[float]]:
    """Yield lists of values for an axis's labels, each sparser than the one before."""
    if is_size:
        return ([2.0**power for power in range(0, 64, step)] for step in (1, 2, 5, 10, 20))
    dense = [step * 10.0**power for power in range(-6, 20) for step in (1, 2, 5)]
    return [dense, *([10.0**power for power in range(-6, 20, step)] for step in (1, 2, 3, 6))]


def _count_chart(title: str, width: int, bars: Sequence[_Bar], ticks: Sequence[_Tick]) -> Element:
    tallest = max(bar.value for bar in bars)
    step = next(step * 10**power for power in range(20) for step in (1, 2, 5) if 4 * step * 10**power >= tallest)
    steps = max(math.ceil(tallest / step), 1)
    counts = [(index / steps, _short(index * step)) for index in range(steps + 1)]
    return _bar_chart(title, width, bars, steps * step, ticks, counts)


def _bar_chart(
    title: str, width: int, bars: Sequence[_Bar], top: float, x_ticks: Sequence[_Tick], y_ticks: Sequence[_Tick]
) -> Element:
    across, up, base = width - _LEFT - _RIGHT, _HEIGHT - _TOP - _BOTTOM, _HEIGHT - _BOTTOM
    svg = element("svg", viewBox=f"0 0 {width} {_HEIGHT}", role="img", aria_label=title, class_="plot")
    for position, label in y_ticks:
        y = base - position * up
        svg.append(element("line", x1=_LEFT, x2=_LEFT + across, y1=y, y2=y))
        svg.append(element("text", label, x=_LEFT - 6, y=y + 4, text_anchor="end"))
    for position, label in x_ticks:
        x = _LEFT + position * across
        svg.append(element("line", x1=x, x2=x, y1=base, y2=base + 4))
        svg.append(element("text", label, x=x, y=base + 17, text_anchor="middle"))
    slot = across / len(bars)
    thickness = min(slot * 0.84, 56)
    for index, bar in enumerate(bars):
        middle = _LEFT + (index + 0.5) * slot
        height = max(bar.value / top * up, 1.5) if bar.value else 0
        if height:
            box = {"x": middle - thickness / 2, "y": base - height, "width": thickness, "height": height}
            svg.append(element("rect", element("title", bar.tooltip), class_=bar.style, **box))
        if bar.label:
            svg.append(element("text", bar.label, x=middle, y=base - height - 5, text_anchor="middle", class_="value"))
    return svg


def _short(count: int) -> str:
    for factor, suffix in ((10**6, "M"), (10**3, "k")):
        if count >= factor:
            return f"{count / factor:g}{suffix}"
    return str(count)
