"""Provides the common names of `IPython.display` to code that imports them where IPython is not installed."""

from __future__ import annotations

import builtins
import os

from .contract import SIGNATURES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

__all__ = ["HTML", "JSON", "SVG", "Image", "Javascript", "Latex", "Markdown", "Math", "clear_output", "display"]

display = vars(builtins)["display"]


def clear_output(wait: bool = False) -> None:
    pass


class _DisplayObject:
    _mime_type = ""

    def __init__(self, data: Any = None, *, filename: Any = None, **_: object) -> None:
        if filename or (isinstance(data, (str, os.PathLike)) and os.path.isfile(data)):
            with open(filename or data, "rb") as file:
                data = file.read()
        self.data = data

    def _repr_mimebundle_(self, **_: object) -> dict[str, Any]:
        return {self._mime_type: self.data}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} object>"


class HTML(_DisplayObject):
    _mime_type = "text/html"


class Markdown(_DisplayObject):
    _mime_type = "text/markdown"


class Latex(_DisplayObject):
    _mime_type = "text/latex"


class Math(Latex):
    def __init__(self, data: str) -> None:
        self.data = f"$${data.strip('$')}$$"


class SVG(_DisplayObject):
    _mime_type = "image/svg+xml"


class Javascript(_DisplayObject):
    _mime_type = "application/javascript"


class JSON(_DisplayObject):
    _mime_type = "application/json"


class Image(_DisplayObject):
    def __init__(self, data: Any = None, **options: Any) -> None:
        super().__init__(data, **options)
        if isinstance(self.data, str):
            raise FileNotFoundError(f"No such file: {self.data!r:.200}")
        matching = [name for name, start in SIGNATURES.items() if (self.data or b"").startswith(start)]
        if not matching:
            raise ValueError("Image needs a PNG or a JPEG, as bytes or a file's name")
        self._mime_type = matching[0]
