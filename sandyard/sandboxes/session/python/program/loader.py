"""Imports a program's modules from their source in memory. The host appends a call to `load` to this file."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PACKAGE = "_sandyard"


class _Importer:
    def __init__(self, sources: dict[str, str]) -> None:
        self._sources = {_PACKAGE: "", **{f"{_PACKAGE}.{name}": source for name, source in sources.items()}}

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name not in self._sources:
            return None
        module_spec: Any = type(sys.__spec__)
        return module_spec(name, self, is_package=name == _PACKAGE)

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        # A file in the working folder, such as token.py, must not shadow a standard module that ours imports.
        path, sys.path = sys.path, list(filter(None, sys.path))
        try:
            exec(compile(self._sources[module.__name__], "<sandyard>", "exec", dont_inherit=True), vars(module))
        finally:
            sys.path = path


def load(sources: dict[str, str], name: str) -> Any:
    sys.meta_path.insert(0, _Importer(sources))
    return getattr(__import__(f"{_PACKAGE}.{name}"), name)
