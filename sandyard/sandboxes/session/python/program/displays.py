"""Collects a call's rich output: what `display` is given, matplotlib's figures, and the final expression."""

from __future__ import annotations

import binascii
import io
import json
import os
import sys

from . import contract, streams
from .contract import JPEG, PLAIN, PNG, SIGNATURES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Container
    from typing import Any

# The methods with which an object describes itself to Jupyter.
_METHODS = {
    PNG: "_repr_png_",
    JPEG: "_repr_jpeg_",
    "text/html": "_repr_html_",
    "text/markdown": "_repr_markdown_",
    "text/latex": "_repr_latex_",
    "image/svg+xml": "_repr_svg_",
    "application/json": "_repr_json_",
    "application/pdf": "_repr_pdf_",
    "application/javascript": "_repr_javascript_",
}
_LEFT_OUT = (
    f"sandyard: %s was left out, since a call returns at most {contract.MAX_DISPLAYS} displays, {contract.MAX_IMAGES} "
    f"images, {contract.MAX_JSON_VALUES} JSON values and {contract.MAX_DISPLAY_BYTES >> 20} MiB. Save it to a file\n"
)


class Displays:
    """Holds the displays of the current call, within the limits of `contract`."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self.begin(0, prints=False)

    def begin(self, max_text: int, prints: bool) -> None:
        """Start a new call. With `prints`, the text of each display is also written to stdout."""
        self._max_text, self._prints = max_text, prints
        self.more_forms: Callable[[Any], dict[str, Any]] = lambda _: {}  # An extension may replace this.
        self.value = ""
        self.pngs: list[bytes] = []
        self.parts: list[bytes] = []
        self._figures: list[object] = []
        self._bytes = self._images = self._json_values = 0
        self._is_full = False

    def display(
        self,
        *objects: Any,
        raw: bool = False,
        include: Container[str] | None = None,
        exclude: Container[str] | None = None,
        display_id: object = None,
        **_: object,
    ) -> _Handle | None:
        """Show objects in the richest forms that they have, such as an image or HTML."""
        for each in objects:
            if not raw and (show := _method(each, "_ipython_display_")) and not _method(each, "_repr_mimebundle_"):
                show()
                continue
            forms = dict(each) if raw else {**self._forms(each), PLAIN: repr(each), **_bundle(each)}
            wanted = [name for name in forms if (not include or name in include) and name not in (exclude or ())]
            self._add({name: forms[name] for name in wanted})
        return _Handle(self) if display_id else None

    def take_final(self, value: object) -> None:
        """Record the value of the code's final expression."""
        text = contract.shortened(repr(value), self._max_text)
        self.value = "=" + text  # "=" distinguishes an empty repr from no value.
        if not any(value is figure for figure in self._figures):
            self._add({**self._forms(value), **_bundle(value), PLAIN: text}, is_final=True)

    def take_open_figures(self) -> None:
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            for number in pyplot.get_fignums():
                self.display(pyplot.figure(number))

    def close_figures(self) -> None:
        self._figures.clear()
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            pyplot.close("all")

    def adapt_pyplot(self, pyplot: Any) -> None:
        """Make `show` display figures, whichever backend the code chooses."""
        pyplot.show = lambda *_, **__: self.take_open_figures()
        pyplot.Figure.show = lambda figure, *_, **__: self.display(figure)

    def adapt_ipython(self, module: Any) -> None:
        """Replace the functions of `IPython.display` that need a running IPython."""
        replacements: dict[str, Any] = {
            "display": self.display,
            "publish_display_data": lambda data, *_, **__: self.display(data, raw=True),
            "clear_output": lambda wait=False: None,
        }
        vars(module).update({name: function for name, function in replacements.items() if name in vars(module)})

    def _forms(self, value: Any) -> dict[str, Any]:
        figures = sys.modules.get("matplotlib.figure")
        if figures and isinstance(value, getattr(figures, "Figure", ())):
            return {PNG: self._draw(value), **self.more_forms(value)}
        forms = self.more_forms(value)
        for mime_type, name in _METHODS.items():
            if mime_type == JPEG and PNG in forms and self._has_room(len(forms[PNG])):
                continue
            if (content := _call(value, name)) is not None:
                forms[mime_type] = content
        return forms

    def _draw(self, figure: Any) -> bytes:
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            pyplot.close(figure)
        self._figures.append(figure)
        if self._images >= contract.MAX_IMAGES:
            return SIGNATURES[PNG]  # It will be left out, so do not spend time on it.
        png = io.BytesIO()
        figure.savefig(png, format="png", bbox_inches="tight")
        return png.getvalue()

    def _has_room(self, size: int) -> bool:
        return self._bytes + size <= contract.MAX_DISPLAY_BYTES

    def _add(self, forms: dict[str, Any], is_final: bool = False) -> None:
        forms = _normalized(forms)
        if PLAIN in forms and not is_final:
            forms[PLAIN] = contract.shortened(forms[PLAIN], self._max_text)
        is_image = PNG in forms or JPEG in forms
        # A forked child cannot add to the answer.
        if not is_final and ((self._prints and not is_image) or os.getpid() != self._pid):
            streams.flush()
            streams.write(1, contract.as_text(forms, self._max_text) + "\n")
        if len(self.parts) >= contract.MAX_DISPLAYS and not is_final:
            if not self._is_full:
                streams.write(2, _LEFT_OUT % "every further display")
            self._is_full = True
            return
        members = [b'"text/plain":null'] if is_final else []
        has_image = False
        for mime_type, content in forms.items():
            if not (is_final and mime_type == PLAIN) and not (has_image and mime_type in SIGNATURES):
                member = self._encode(mime_type, content)
                has_image = has_image or bool(member and mime_type in SIGNATURES)
                members += [member] if member else []
                if not member and mime_type not in SIGNATURES:
                    streams.write(2, _LEFT_OUT % f"a display's {mime_type}")
        if is_image and not has_image:
            streams.write(2, _LEFT_OUT % "a figure")
        if members:
            self.parts.append(contract.DISPLAY + b"{" + b",".join(members) + b"}")

    def _encode(self, mime_type: str, content: Any) -> bytes | None:
        """Return one form as a member of a JSON object, and count it. Return `None` if it is over a limit."""
        png = content if mime_type == PNG else b""
        if isinstance(content, bytes):
            content = None if png else binascii.b2a_base64(content, newline=False).decode()
        member = json.dumps({mime_type: content}, ensure_ascii=False)[1:-1].encode(errors="replace")
        size = len(png or member)
        images = self._images + (mime_type in SIGNATURES)
        values = self._json_values + (sum(map(member.count, b",[{")) if contract.is_json(mime_type) else 0)
        if not self._has_room(size) or images > contract.MAX_IMAGES or values > contract.MAX_JSON_VALUES:
            return None
        self._bytes, self._images, self._json_values = self._bytes + size, images, values
        self.pngs += [png] if png else []
        return member


class _Handle:
    """What `display(..., display_id=True)` returns. An update is one more display."""

    def __init__(self, displays: Displays) -> None:
        self.display = self.update = displays.display


def _method(value: object, name: str) -> Any:
    """Return an object's display method. A class has none, and nor has an object that claims to have any attribute."""
    try:
        method = None if isinstance(value, type) else getattr(value, name, None)
        return method if callable(method) and not hasattr(value, "_no_object_has_this_method_") else None
    except Exception:
        return None


def _call(value: object, name: str, **arguments: object) -> Any:
    """Call a display method, and return its content without the metadata. A failure loses only that form."""
    method = _method(value, name)
    try:
        content = method(**arguments) if method else None
    except NotImplementedError:
        return None
    except Exception as error:
        streams.write(2, f"sandyard: {type(value).__name__}.{name} failed with {error!r:.500}\n")
        return None
    return content[0] if isinstance(content, tuple) and len(content) == 2 else content


def _bundle(value: object) -> dict[str, Any]:
    bundle = _call(value, "_repr_mimebundle_", include=None, exclude=None)
    return bundle if isinstance(bundle, dict) else {}


def _normalized(forms: dict[str, Any]) -> dict[str, Any]:
    """Drop the forms whose content does not suit their type, decode images, and put the plain text first."""
    valid = {}
    for mime_type in sorted(filter(contract.is_mime_type, forms), key=lambda name: (name != PLAIN, name != PNG)):
        content = forms[mime_type]
        try:
            if contract.is_json(mime_type):
                valid[mime_type] = json.loads(json.dumps(content, allow_nan=False))
            elif mime_type in SIGNATURES:
                image = binascii.a2b_base64(content) if isinstance(content, str) else bytes(memoryview(content))
                if image.startswith(SIGNATURES[mime_type]):
                    valid[mime_type] = image
            elif isinstance(content, bytes) and mime_type.startswith(("text/", "image/svg")):
                valid[mime_type] = content.decode(errors="replace")
            elif isinstance(content, (str, bytes)):
                valid[mime_type] = content
        except (TypeError, ValueError, RecursionError) as error:
            streams.write(2, f"sandyard: a display's {mime_type} was left out, since it is invalid: {error}\n")
    return valid
