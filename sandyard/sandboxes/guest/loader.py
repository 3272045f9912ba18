"""The first stage: imports the guest from the bundle that the host sent, with no file written anywhere."""

from __future__ import annotations

import marshal
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

PACKAGE = "sandyard_guest"


class BundleImporter:
    """Each module comes as source and as the host's bytecode, which saves compiling where the versions agree."""

    def __init__(self, modules: dict[str, tuple[str, bytes]], can_use_bytecode: bool) -> None:
        self._modules, self._can_use_bytecode = modules, can_use_bytecode

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name not in self._modules:
            return None
        return sys.modules["_frozen_importlib"].ModuleSpec(name, self, is_package=name == PACKAGE)

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        source, bytecode = self._modules[module.__name__]
        code = marshal.loads(bytecode) if self._can_use_bytecode else compile(source, module.__name__, "exec")
        exec(code, vars(module))


def load(modules: dict[str, tuple[str, bytes]], magic: bytes, settings: dict[str, Any]) -> None:
    same_version = magic == sys.modules["_frozen_importlib_external"].MAGIC_NUMBER
    sys.meta_path.insert(0, BundleImporter(modules, same_version))
    __import__(f"{PACKAGE}.main", fromlist=["main"]).main(settings)
