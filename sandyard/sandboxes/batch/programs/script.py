"""Runs a task's Python file after importing the `preload` modules."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType


def main(preload: list[str]) -> None:
    module = prepare("__main__", preload)
    try:
        execute(module)
    except SystemExit:
        raise
    except BaseException as error:
        drop_our_frames(error)
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(1)


def prepare(name: str, preload: list[str]) -> ModuleType:
    """Return an empty module for the file that the first argument names, with `sys` set up as for a script."""
    del sys.argv[0]
    # The modules in `preload` are trusted as the image is, so the task's files must not replace them.
    sys.path[:] = filter(None, sys.path)
    for each in preload:
        __import__(each)
    path = os.path.abspath(sys.argv[0])
    sys.path.insert(0, os.path.dirname(path))
    module = sys.modules[name] = type(sys)(name)
    module.__file__ = path
    return module


def execute(module: ModuleType) -> None:
    path = str(module.__file__)
    with open(path, "rb") as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    exec(code, vars(module))


def drop_our_frames(error: BaseException) -> None:
    """Make an exception's traceback start in the task's own code."""
    while error.__traceback__ and error.__traceback__.tb_frame.f_code.co_filename == "<sandyard>":
        error.__traceback__ = error.__traceback__.tb_next
