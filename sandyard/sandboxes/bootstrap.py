"""How the guest gets into a sandbox: a few lines on the command line read the rest of it from standard input."""

import functools
import importlib.util
import marshal
import pkgutil
from types import CodeType
from typing import Any

from sandyard.sandboxes import guest
from sandyard.sandboxes.guest.loader import PACKAGE

READY = b"\x06"
_PORTABLE_MARSHAL = 4  # read by every Python from 3.4 on

# It gives up after a minute of silence, in case its owner died without the stream closing.
_FIRST_STAGE = f"""\
import sys
assert sys.version_info >= (3, 8), "Python is older than 3.8"
import _json, ctypes, marshal, os, select
os.write(1, {READY!r})
def read(size):
    data = b""
    while len(data) < size:
        data += select.select([0], [], [], 60)[0] and os.read(0, size - len(data)) or sys.exit(1)
    return data
loader, *arguments = marshal.loads(read(int.from_bytes(read(4), "big")))
exec(loader)
load(*arguments)
"""

PYTHON_ARGUMENTS = ("-I", "-S", "-B", "-X", "utf8", "-c", _FIRST_STAGE)


def bundle(settings: dict[str, Any]) -> bytes:
    """What to send once the first stage has said `READY`. Marshal only ever travels from the host to the guest."""
    modules = guest_modules()
    loader_source, _ = modules[f"{PACKAGE}.loader"]
    body = marshal.dumps((loader_source, modules, importlib.util.MAGIC_NUMBER, settings), _PORTABLE_MARSHAL)
    return len(body).to_bytes(4, "big") + body


@functools.cache
def guest_modules() -> dict[str, tuple[str, bytes]]:
    """The source and the bytecode of each, read once."""
    suffixes = ["", *(f".{module.name}" for module in pkgutil.iter_modules(guest.__path__))]
    return {PACKAGE + suffix: _source_and_bytecode(guest.__name__ + suffix) for suffix in suffixes}


def _source_and_bytecode(name: str) -> tuple[str, bytes]:
    loader: Any = getattr(importlib.util.find_spec(name), "loader", None)
    # The file name is replaced so that no path of the host goes along.
    return loader.get_source(name), marshal.dumps(_renamed(loader.get_code(name), name.rpartition(".")[2]))


def _renamed(code: CodeType, name: str) -> CodeType:
    constants = tuple(_renamed(value, name) if isinstance(value, CodeType) else value for value in code.co_consts)
    return code.replace(co_filename=name, co_consts=constants)
