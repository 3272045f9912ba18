"""Says how a program in each language is compiled and run. The flags give the results that SandboxFusion's do."""

from collections.abc import Iterable
from typing import NamedTuple

from sandyard.sandboxes.batch.tasks import PROGRAM_FILE
from sandyard.server import errors


class Language(NamedTuple):
    """The file for the code, and the commands. Python has none, because it is run as a batch's `python` task is."""

    file: str
    run: list[str] | None = None
    compile: list[str] | None = None


PYTHON = Language(PROGRAM_FILE)

_NODE = Language("__main__.js", ["node", "__main__.js"])
_LANGUAGES = {
    "python": PYTHON,
    "bash": Language("__main__.sh", ["bash", "__main__.sh"]),
    "c": Language("__main__.c", ["./__main__"], ["gcc", "__main__.c", "-o", "__main__", "-pthread", "-lm"]),
    "cpp": Language(
        "__main__.cpp", ["./__main__"], ["g++", "-std=c++17", "__main__.cpp", "-o", "__main__", "-pthread"]
    ),
    "nodejs": _NODE,
    "js": _NODE,
}


def find(name: str, files: Iterable[str]) -> Language:
    """Return the language of this name, for a program that comes with `files`."""
    if name == "java":
        path = ["-cp", ":".join([".", *(file for file in files if file.endswith(".jar"))])]
        return Language("Main.java", ["java", *path, "-ea", "Main"], ["javac", *path, "Main.java"])
    if name not in _LANGUAGES:
        raise errors.unsupported(f"the language {name!r:.80}. It has: {', '.join(sorted([*_LANGUAGES, 'java']))}")
    return _LANGUAGES[name]
