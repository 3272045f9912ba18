"""Runs one piece of code in a context's language and folder, with the variables of that call."""

from __future__ import annotations

import os
import sys
from contextlib import suppress

from .forms import Forms, show_images

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from sandyard.sandboxes.session.python.program.main import Interpreter

    from .languages import Bash, JavaScript


class Cells:
    def __init__(self, interpreter: Interpreter) -> None:
        self._interpreter = interpreter
        self._has_entered = False
        self._other_language: Bash | JavaScript | None = None
        self._replaced: dict[str, str | None] = {}
        adapters = sys.modules[f"{__package__}.imports"].Adapters
        sys.meta_path.insert(0, adapters({"PIL.Image": lambda module: show_images(module, interpreter.displays)}))

    def run(self, code: str, language: str, cwd: str, env: dict[str, str], count_type: str, node_program: str) -> Any:
        """Run the code, and return its final value. The call's first display is its number, of type `count_type`."""
        interpreter = self._interpreter
        interpreter.displays.display({count_type: interpreter.calls}, raw=True)
        if not self._enter(cwd):
            return None
        if language == "python":
            return self._run_python(code, env)
        from .languages import Bash, JavaScript

        self._other_language = self._other_language or (Bash() if language == "bash" else JavaScript(node_program))
        value, interpreter.exception = self._other_language.run(code, env)
        return value

    def _enter(self, folder: str) -> bool:
        """Change to the context's folder, before its first code only. Return whether the code can run."""
        if not self._has_entered:
            try:
                os.makedirs(folder, exist_ok=True)
                os.chdir(folder)
                self._has_entered = True
            except OSError as error:
                name, value = type(error).__name__, f"The context's cwd {folder} cannot be entered: {error.strerror}"
                self._interpreter.exception = {"name": name, "value": value, "traceback": f"{name}: {value}\n"}
        return self._has_entered

    def _run_python(self, code: str, env: dict[str, str]) -> Any:
        self._interpreter.displays.more_forms = Forms().of
        self._restore_variables()  # An interrupt can cut the previous call's attempt short.
        self._replaced = {name: os.environ.get(name) for name in env}
        try:
            os.environ.update(env)
            value = self._interpreter.evaluate(code)
        finally:
            self._restore_variables()
        last_line = code.rstrip().rpartition("\n")[2]
        return None if last_line.endswith(";") and "#" not in last_line else value

    def _restore_variables(self) -> None:
        for name, value in self._replaced.items():
            if value is None:
                with suppress(KeyError):
                    del os.environ[name]
            else:
                os.environ[name] = value
        self._replaced = {}
