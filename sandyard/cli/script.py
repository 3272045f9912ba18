"""A file given to `sandyard run`, and the command that starts it."""

import codecs
import os
import posixpath
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from sandyard import ConfigError, Sandbox

# A folder of its own: the working folder may be a mount, where the copy would replace the user's file.
_FOLDER = "/script"

_SHEBANG = re.compile(rb"#![ \t]*(?P<program>\S+)[ \t]*(?P<argument>[^\n]*)")
_INTERPRETERS = {
    ".py": ["python"],
    ".sh": ["bash", "sh"],
    ".bash": ["bash"],
    ".js": ["node"],
    ".mjs": ["node"],
    ".cjs": ["node"],
    ".rb": ["ruby"],
    ".pl": ["perl"],
    ".php": ["php"],
    ".lua": ["lua"],
    ".r": ["Rscript"],
}


@dataclass(frozen=True)
class Script:
    """A program from the host, ready to be copied into a sandbox."""

    path: str
    content: bytes
    launcher: str
    """The shell text that goes before the path."""

    @classmethod
    def read(cls, file: Path) -> Self:
        """Read `file`. Raises `ConfigError` if nothing says how to run it."""
        content = file.read_bytes()
        if b"\0" not in content:
            content = content.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
        path = f"{_FOLDER}/{file.name}"
        return cls(path, content, _launcher(path, content))

    def copy_into(self, box: Sandbox) -> None:
        box.write_bytes(self.path, self.content)

    def command(self, arguments: Sequence[str]) -> str:
        """Return the command that runs the copy, with `arguments` untouched by the shell."""
        return f"{self.launcher} {shlex.join([self.path, *arguments])}"


def _launcher(path: str, content: bytes) -> str:
    if content.startswith(b"\x7fELF"):
        return f"chmod +x {shlex.quote(path)} && exec"
    if shebang := _SHEBANG.match(content):
        program, argument = os.fsdecode(shebang["program"]), os.fsdecode(shebang["argument"].strip())
        # The line was written for the host, and an image may keep the same interpreter elsewhere.
        launcher = f"exec {_first_found([program, posixpath.basename(program)])}"
        return f"{launcher} {shlex.quote(argument)}" if argument else launcher
    if interpreters := _INTERPRETERS.get(posixpath.splitext(path)[1].lower()):
        return f"exec {_first_found(interpreters)}"
    raise ConfigError(
        f"Cannot tell how to run {posixpath.basename(path)}. Start it with a line such as #!/usr/bin/env python, "
        f"or end its name with one of {', '.join(_INTERPRETERS)}."
    )


def _first_found(programs: Sequence[str]) -> str:
    """Return a shell word for the first of `programs` that the sandbox has, or else for the last."""
    *preferred, last = map(shlex.quote, programs)
    lookups = "".join(f"command -v {program} || " for program in preferred)
    return f'"$({lookups}echo {last})"' if preferred else last
