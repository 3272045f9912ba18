"""Gives displays the forms that E2B adds to Jupyter's: a data frame's columns, a figure's chart, and JSON."""

from __future__ import annotations

import datetime
import enum
import functools
import json
import math
import sys
import warnings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from sandyard.sandboxes.session.python.program.displays import Displays

DATA, CHART, JSON = "e2b/data+json", "e2b/chart+json", "application/json"

# The totals for one call. They leave room, within the session's limits, for what the code displays itself.
MAX_VALUES = 80_000
MAX_BYTES = 1 << 20
_MOST_SAVED_IMAGES = 8


class Forms:
    """Makes the extra forms of one call. One that fails or is too large is left out, since no code asked for it."""

    def __init__(self) -> None:
        self._values_left, self._bytes_left = MAX_VALUES, MAX_BYTES

    def of(self, value: Any) -> dict[str, Any]:
        values_left = self._values_left
        try:
            forms = self._convert(value)
            size = len(json.dumps(forms))
        except Exception:
            forms, size = {}, 0
        if not forms or size > self._bytes_left:
            self._values_left = values_left
            return {}
        self._bytes_left -= size
        return forms

    def _convert(self, value: Any) -> dict[str, Any]:
        if isinstance(value, (list, dict)):
            return {JSON: self._plain(value, _refuse)}
        if _is_a(value, "pandas", "DataFrame") and value.size <= self._values_left:
            return {DATA: self._plain({name: column.tolist() for name, column in value.items()}, str)}
        if _is_a(value, "matplotlib.figure", "Figure") and _count_points(value) <= self._values_left:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                chart = __import__("e2b_charts").chart_figure_to_dict(value)
            return {CHART: self._plain(chart, str)} if chart else {}
        return {}

    def _plain(self, value: Any, other: Callable[[Any], str]) -> Any:
        """Return a value as JSON can hold it. `other` converts what has no usual form there."""
        self._values_left -= 1
        if self._values_left < 0:
            raise OverflowError
        pandas = sys.modules.get("pandas")
        if value is None or (pandas and (value is pandas.NaT or value is pandas.NA)):
            return None
        if isinstance(value, enum.Enum):
            return self._plain(value.value, other)
        if isinstance(value, (str, int)):
            return value
        if isinstance(value, float):
            return value if math.isfinite(value) else None
        if isinstance(value, (datetime.date, datetime.time)):
            return value.isoformat()
        if isinstance(value, dict):
            return {str(key): self._plain(each, other) for key, each in value.items()}
        if isinstance(value, (list, tuple)):
            return [self._plain(each, other) for each in value]
        if (_is_a(value, "numpy", "generic") or _is_a(value, "numpy", "ndarray")) and value.size <= self._values_left:
            return self._plain(value.tolist(), other)
        return other(value)


def show_images(module: Any, displays: Displays) -> None:
    """Make a PIL image appear in the results when it is shown, and when the user's own code saves it to a path."""
    save = module.Image.save

    @functools.wraps(save)
    def save_and_show(image: Any, fp: Any, *args: Any, **kwargs: Any) -> None:
        save(image, fp, *args, **kwargs)
        is_users_call = sys._getframe(1).f_code.co_filename.startswith("<call ")
        if is_users_call and not hasattr(fp, "write") and len(displays.pngs) < _MOST_SAVED_IMAGES:
            displays.display(image)

    module.Image.save = save_and_show
    module.Image.show = lambda image, *_, **__: displays.display(image)


def _count_points(figure: Any) -> int:
    """Estimate the size of a figure's chart, which is slow to extract if it is large."""
    lines = sum(len(line.get_xydata()) for axes in figure.axes for line in axes.lines)
    return lines + sum(len(each.get_offsets()) for axes in figure.axes for each in axes.collections)


def _is_a(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _refuse(value: object) -> str:
    raise TypeError
