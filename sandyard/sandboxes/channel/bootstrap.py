"""Loads the guest, the program that serves the host's calls, into a sandbox.

The sandbox's Python starts with a short script on its command line, `_FIRST_STAGE`. That script writes `READY`, and
then reads the guest's code and settings from standard input.
"""

import functools
import importlib.util
import marshal
import pkgutil
from collections.abc import Iterator
from types import CodeType
from typing import TYPE_CHECKING, Any, NamedTuple

from sandyard.sandboxes.shared.protocol import READY as READY

if TYPE_CHECKING:
    from sandyard.sandboxes.shared.protocol import GuestSettings, TemplateSettings

GUEST, SHARED = "sandyard.sandboxes.guest", "sandyard.sandboxes.shared"
_PORTABLE_MARSHAL = 4  # Every Python from 3.4 on can read this version of the format.

# The script exits after a minute without input, in case the host process died but the stream stayed open.
_FIRST_STAGE = f"""\
import sys
assert sys.version_info >= (3, 8), "Python is older than 3.8"
import ctypes, marshal, os, select
os.write(1, {READY!r})
def read(size):
    data = rest = memoryview(bytearray(size))
    while rest:
        rest = rest[select.select([0], [], [], 60)[0] and os.readv(0, [rest]) or sys.exit(1):]
    return data
loader, *arguments = marshal.loads(read(int.from_bytes(read(4), "big")))
exec(loader)
load(read, *arguments)
"""

PYTHON_ARGUMENTS = ("-I", "-S", "-B", "-X", "utf8", "-c", _FIRST_STAGE)
# A fork server's template starts as an ordinary Python, and notes which modules such a Python has.
TEMPLATE_ARGUMENTS = ("-c", f"import sys; del sys.path[0]; modules_at_start = set(sys.modules)\n{_FIRST_STAGE}")


def bundle(settings: "GuestSettings") -> bytes:
    """Return the guest's code and settings, to be sent once the first stage has written `READY`."""
    return _bundle(f"{GUEST}.main", settings)


def template_bundle(settings: "TemplateSettings") -> bytes:
    """Return the same code, with the settings that make it the template of a fork server."""
    return _bundle(f"{GUEST}.template.server", settings)


def message(value: Any) -> bytes:
    """Return a value with its length, as a starting guest reads it.

    `marshal` is unsafe on untrusted data, so it is used only from the host to the guest, never the other way.
    """
    data = marshal.dumps(value, _PORTABLE_MARSHAL)
    return len(data).to_bytes(4, "big") + data


def _bundle(entry: str, settings: object) -> bytes:
    source, index, contents = guest_modules()
    return message((source, index, len(contents), importlib.util.MAGIC_NUMBER, settings, entry)) + contents


@functools.cache
def guest_modules() -> tuple[str, dict[str, tuple[int, int, int, bool]], bytes]:
    """Return the loader's source, and the `index` and `contents` that its `BundleImporter` takes."""
    index, contents = {}, bytearray()
    for module in modules(GUEST, SHARED):
        start = len(contents)
        contents += module.source + marshal.dumps(module.code)
        index[module.name] = start, start + len(module.source), len(contents), module.is_package
    source_start, source_end, *_ = index[f"{GUEST}.loader"]
    return contents[source_start:source_end].decode(), index, bytes(contents)


class Module(NamedTuple):
    name: str
    is_package: bool
    source: bytes
    code: CodeType


def modules(*packages: str) -> Iterator[Module]:
    """Yield every module in `packages`, to be sent to a sandbox.

    Their parent packages come first, as empty modules, because the real ones import code that runs only on the host.
    """
    for parent in ("sandyard", "sandyard.sandboxes"):
        yield Module(parent, True, b"", compile("", parent, "exec"))
    for package in packages:
        yield from _walk(package)


def _walk(name: str) -> Iterator[Module]:
    spec: Any = importlib.util.find_spec(name)
    folders = spec.submodule_search_locations
    code = _renamed(spec.loader.get_code(name), name)  # The code's file name would reveal a host path.
    yield Module(name, folders is not None, spec.loader.get_source(name).encode(), code)
    for child in pkgutil.iter_modules(folders or []):
        yield from _walk(f"{name}.{child.name}")


def _renamed(code: CodeType, name: str) -> CodeType:
    constants = tuple(_renamed(value, name) if isinstance(value, CodeType) else value for value in code.co_consts)
    return code.replace(co_filename=name, co_consts=constants)
