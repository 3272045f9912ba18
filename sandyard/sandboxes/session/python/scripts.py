"""Turns a package of ours into one script, so that a sandbox's Python can run it with nothing installed."""

from collections.abc import Container
from importlib import resources
from types import ModuleType

from sandyard.sandboxes.session.python import program


def as_script(package: ModuleType, module: str, only: Container[str] | None = None) -> str:
    """Return a script that ends with an expression for `module`, to which the caller appends a call.

    The script holds the package's modules, or `only` some of them. They must import each other by relative names.
    """
    files = {file.name.removesuffix(".py"): file for file in resources.files(package).iterdir() if file.is_file()}
    names = [name for name in files if name.isidentifier() and name not in ("__init__", "loader")]
    sources = {name: files[name].read_text("utf-8") for name in names if only is None or name in only}
    loader = resources.files(program).joinpath("loader.py").read_text("utf-8")
    return f"{loader}\nload({sources!a}, {module!a})"
