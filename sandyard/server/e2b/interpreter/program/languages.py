"""Runs bash and JavaScript, each in a process that keeps its state from one call to the next."""

from __future__ import annotations

import json
import os
import re

from .child import Child

# An interactive shell survives an interrupt and a syntax error, and runs PROMPT_COMMAND after both. Its first stderr
# is discarded, because it complains there that it has no terminal.
_START_BASH = "exec bash --norc --noprofile --noediting +o history +H -i 3>&2 2>/dev/null"
_SET_UP_BASH = (
    r"""export -n PROMPT_COMMAND PS1 PS2; unset HISTFILE; PS1= PS2=; readonly PROMPT_COMMAND='{ """
    r"""builtin printf "{\"id\": %d, \"status\": %d}\n" "$__call" "$?" >&0; PS1=; } 2>/dev/null'; exec 2>&3 3>&-"""
    "\n"
)
_START_NODE = 'exec node -e "$0" 3<&0 </dev/null'


class _Value:
    """A value of another language, which is already text."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text


class _Language:
    _name = ""

    def __init__(self, *command: str) -> None:
        self._command = ["/bin/sh", "-c", *command]
        self._child: Child | None = None
        self._calls = 0

    def run(self, code: str, env: dict[str, str]) -> tuple[_Value | None, dict[str, str] | None]:
        """Return the code's final value, and its error."""
        if self._child and self._child.process.poll() is not None:
            os.write(2, f"sandyard: {self._name} had ended, so this code runs without the earlier variables\n".encode())
            self._child.kill()
            self._child = None
        is_first, child = not self._child, self._child or Child(self._command)
        self._child, self._calls = child, self._calls + 1
        answer = child.ask(self._calls, self._request(code, env, is_first))
        if answer is None:
            self._child = None
            status = child.process.returncode
            return None, _error("ContextRestarted", f"{self._name} exited with {status}, so its variables are lost")
        if child.was_interrupted:
            if is_first:  # The guest is about to kill every process that this call started.
                child.kill()
            raise KeyboardInterrupt
        error = answer.get("error") or (answer.get("status") and _error("ExitStatus", str(answer["status"])))
        return _Value(answer["text"]) if "text" in answer else None, error or None

    def _request(self, code: str, env: dict[str, str], is_first: bool) -> bytes:
        raise NotImplementedError


class Bash(_Language):
    _name = "bash"

    def __init__(self) -> None:
        super().__init__(_START_BASH)

    def _request(self, code: str, env: dict[str, str], is_first: bool) -> bytes:
        names = [name for name in env if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)]
        assignments = "".join(f"{name}={_quoted(env[name])} " for name in names)
        line = f"__call={self._calls}; {assignments}eval -- {_quoted(code)} </dev/null\n"
        return (_SET_UP_BASH * is_first + line).encode()


class JavaScript(_Language):
    _name = "node"

    def __init__(self, program: str) -> None:
        super().__init__(_START_NODE, program)

    def _request(self, code: str, env: dict[str, str], is_first: bool) -> bytes:
        return json.dumps({"id": self._calls, "code": code, "env": env}).encode() + b"\n"


def _quoted(text: str) -> str:
    """Return text as one word for bash, on one line of ASCII."""
    data = text.replace("\0", "").encode(errors="replace").decode("latin-1")
    return "$'" + re.sub(r"[^ -~]|['\\]", lambda found: f"\\x{ord(found[0]):02x}", data) + "'"


def _error(name: str, value: str) -> dict[str, str]:
    return {"name": name, "value": value, "traceback": f"{name}: {value}\n"}
