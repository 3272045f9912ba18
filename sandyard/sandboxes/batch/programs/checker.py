"""Runs a task's tests against a candidate that is in another sandbox, and reports the verdict to the host.

The first message from the host holds the tests' source. Every later one comes from the candidate, and is hostile.
"""

from __future__ import annotations

import builtins
import os
import sys
import threading

from . import messages, script

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

_MODULE, _FILE = "__tests__", "<tests>"
_MAX_TEXT = 4000
# What tests raise when they use a value of the wrong type or shape, as `abs(candidate(1) - 2)` does with `None`.
_WRONG_VALUE = (AssertionError, AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError)
# These would end a loop in the tests without a failure, as in `all(map(candidate, inputs))`.
_ENDS_A_LOOP = (StopIteration, StopAsyncIteration)


class Checker:
    """Runs the tests, and stands for the candidate in them."""

    def __init__(self, entry_point: str, decoding_seconds: float) -> None:
        self._entry_point, self._decoding_seconds = entry_point, decoding_seconds
        self._host = messages.Connection()
        self._source: str = messages.decode(self._host.receive())
        sys.modules[_MODULE] = type(sys)(_MODULE)
        self._namespace = vars(sys.modules[_MODULE])
        self._lock = threading.RLock()  # The tests may call from several threads.
        self._is_loaded = False
        self._last_call: tuple[tuple[object, ...], dict[str, object]] | None = None
        self._last_value: list[object] = []  # empty if the last call did not return

    def run(self) -> NoReturn:
        def candidate(*arguments: object, **keywords: object) -> object:
            with self._lock:
                return self._call(arguments, keywords)

        candidate.__name__ = candidate.__qualname__ = self._entry_point
        threading.excepthook = self._on_failed_thread
        try:
            check = self._define_tests(candidate)
            self._load_candidate()
            answer = check(candidate)
            if answer is not None and not answer:
                self._report("wrong_answer", f"check returned {_shown(answer)}")
        except BaseException as error:
            self._report_exception(error)
        if hasattr(answer, "__await__") or hasattr(answer, "__next__") or hasattr(answer, "__anext__"):
            self._report(None, "check must be an ordinary function, not a generator or a coroutine")
        self._report("passed", "")

    def _define_tests(self, candidate: Callable[..., object]) -> Any:
        self._namespace[self._entry_point] = candidate
        # With `optimize=0`, PYTHONOPTIMIZE cannot remove the assertions.
        exec(compile(self._source.encode(), _FILE, "exec", dont_inherit=True, optimize=0), self._namespace)
        self._namespace[self._entry_point] = candidate  # Tests that include a prompt define an empty function.
        if not callable(self._namespace.get("check")):
            self._report(None, "They must define a function check(candidate)")
        return self._namespace["check"]

    def _load_candidate(self) -> None:
        if not self._is_loaded:
            self._is_loaded = True
            try:
                self._ask(b"load")
            except Exception as error:
                self._report_exception(error)

    def _call(self, arguments: tuple[object, ...], keywords: dict[str, object]) -> object:
        self._load_candidate()
        try:
            call = messages.encode([arguments, keywords])
        except messages.NotPlainError as error:
            self._report(None, f"They called the candidate with {error}")
        self._last_call, self._last_value = (arguments, keywords), []
        self._last_value = [self._ask(call)]
        return self._last_value[0]

    def _ask(self, request: bytes) -> object:
        """Return the candidate's value, or raise its exception. Any other answer ends the tests, so none catch it."""
        self._host.send(messages.CALL + request)
        try:
            kind, content = messages.decode(self._host.receive(), self._decoding_seconds)
            if kind == "returned":
                return content
            if kind == "not plain":
                self._report("wrong_answer", "The candidate returned " + content[:_MAX_TEXT])
            error = self._exception_like(*content)
        except Exception:
            self._report("wrong_answer", "The candidate's answer could not be read as plain data")
        raise error

    def _exception_like(self, names: list[str], arguments: tuple[object, ...], traceback: str) -> Exception:
        """Return an exception of the tests' own class or the built-in one that has the first of `names`.

        If there is none, a class of that name is made, which derives from the nearest ancestor that is known.
        """
        own = {name: kind for name, kind in self._namespace.items() if getattr(kind, "__module__", "") == _MODULE}
        known = (own.get(name) or vars(builtins).get(name) for name in names[:100])
        kind: Any = next(filter(_can_stand_for_exception, known), Exception)
        if kind.__name__ != names[0]:
            kind = type(names[0][:100], (kind,), {})
        error: Exception = kind.__new__(kind)  # The constructor may need arguments that we do not have.
        error.args = arguments
        vars(error)["_traceback_in_candidate"] = str(traceback)[-_MAX_TEXT:]
        return error

    def _on_failed_thread(self, failed: threading.ExceptHookArgs) -> None:
        if failed.exc_value and failed.exc_type is not SystemExit:
            self._report_exception(failed.exc_value)

    def _report_exception(self, error: BaseException) -> NoReturn:
        for each in (error, error.__cause__):
            if hasattr(each, "_traceback_in_candidate"):
                self._report("runtime_error", vars(each)["_traceback_in_candidate"])
        import linecache
        import traceback

        linecache.cache[_FILE] = (0, None, self._source.splitlines(keepends=True), _FILE)
        script.drop_our_frames(error)
        text = "".join(traceback.format_exception(type(error), error, error.__traceback__, chain=False))
        is_failed_check = isinstance(error, _WRONG_VALUE) or type(error).__name__ == "Failed"  # pytest's
        self._report("wrong_answer" if is_failed_check and self._last_call else None, text[-_MAX_TEXT:])

    def _report(self, verdict: str | None, message: str) -> NoReturn:
        """Send the verdict, or `None` if the tests are at fault, and exit."""
        import json

        report = {"verdict": verdict, "message": message.strip().encode(errors="replace").decode()}
        if verdict not in ("passed", None) and self._last_call:
            arguments, keywords = self._last_call
            shown = [*map(_shown, arguments), *(f"{name}={_shown(value)}" for name, value in keywords.items())]
            report["input"] = f"{self._entry_point}({', '.join(shown)})"[:_MAX_TEXT]
            report["actual"] = _shown(self._last_value[0]) if self._last_value else None
        with self._lock:
            self._host.send(messages.REPORT + json.dumps(report).encode())
            os._exit(0)


def main(entry_point: str, decoding_seconds: float) -> None:
    Checker(entry_point, decoding_seconds).run()


def _can_stand_for_exception(kind: Any) -> bool:
    needs_arguments = getattr(builtins, "BaseExceptionGroup", ())
    is_exception = isinstance(kind, type) and issubclass(kind, Exception)
    return is_exception and not issubclass(kind, (_ENDS_A_LOOP, needs_arguments))


def _shown(value: object) -> str:
    import reprlib

    class Short(reprlib.Repr):
        def repr_int(self, number: int, level: int) -> str:
            bits = number.bit_length()
            return super().repr_int(number, level) if bits < 10_000 else f"<an integer of {bits} bits>"

    short = Short()
    short.maxlevel, short.maxstring, short.maxother = 4, 200, 200
    short.maxlist = short.maxtuple = short.maxset = short.maxfrozenset = short.maxdict = 20
    return short.repr(value)[:_MAX_TEXT]
