"""How a `Result` looks in Jupyter."""

import base64
import html
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sandyard.sandboxes.results import Result


def as_html(result: "Result") -> str:
    """The sandbox's text is escaped, and kept from MathJax, which would make links of it. Figures are PNGs alone."""
    status = [
        f"exit code {result.exit_code}",
        f"{result.duration:.2f} s",
        *([f"hit the {result.limit} limit"] if result.limit else []),
        *(["the Python session restarted"] if result.restarted else []),
    ]
    parts = [
        *(f"<pre>{html.escape(text)}</pre>" for text in (result.output, result.value) if text),
        *(f'<img alt="Figure" src="data:image/png;base64,{base64.b64encode(png).decode()}">' for png in result.images),
        f"<div><small>{html.escape(', '.join(status))}</small></div>",
    ]
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
