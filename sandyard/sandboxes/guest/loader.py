"""Imports the guest's modules from the bundle that the host sent, without writing any file."""

from __future__ import annotations

import marshal
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from importlib.util import MAGIC_NUMBER
    from types import ModuleType
    from typing import Any
else:
    try:  # These private modules are already loaded. Importing the public ones would slow every start.
        from _frozen_importlib import ModuleSpec
        from _frozen_importlib_external import MAGIC_NUMBER
    except ImportError:
        from importlib.machinery import ModuleSpec
        from importlib.util import MAGIC_NUMBER


class BundleImporter:
    """Finds and loads modules in the bundle.

    `contents` holds each module's source, followed by the host's bytecode for it. The bytecode saves compiling, and is
    used if the host and the sandbox have the same version of Python. `index` maps each module's name to three offsets
    in `contents` (source, bytecode and end) and to whether it is a package. Only imported modules are copied out.
    """

    def __init__(
        self, index: dict[str, tuple[int, int, int, bool]], contents: memoryview, can_use_bytecode: bool
    ) -> None:
        self._index, self._contents, self._can_use_bytecode = index, contents, can_use_bytecode

    @property
    def names(self) -> list[str]:
        return list(self._index)

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name not in self._index:
            return None
        return ModuleSpec(name, self, is_package=self._index[name][3])  # type: ignore[arg-type]

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        source, bytecode, end, _ = self._index[module.__name__]
        if self._can_use_bytecode:
            code = marshal.loads(self._contents[bytecode:end])
        else:
            code = compile(bytes(self._contents[source:bytecode]), module.__name__, "exec")
        exec(code, vars(module))


def load(
    read: Callable[[int], memoryview],
    index: dict[str, tuple[int, int, int, bool]],
    size: int,
    magic: bytes,
    settings: object,
    entry: str,
) -> None:
    same_version = magic == MAGIC_NUMBER
    sys.meta_path.insert(0, BundleImporter(index, read(size), same_version))
    __import__(entry, fromlist=["main"]).main(settings)
