"""Loads a candidate, and answers the calls of its tests, which run in another sandbox.

The candidate's code runs in this process and can change all of it. Nothing here is trusted, and nothing here decides a
verdict. The first message asks for the code to be loaded, and each later one holds the arguments of a call.
"""

from __future__ import annotations

import os

from . import messages, script

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_MAX_TEXT = 4000


def main(entry_point: str, preload: list[str]) -> None:
    host = messages.Connection()
    module = script.prepare("__candidate__", preload)  # so that `if __name__ == "__main__":` does not run

    def load() -> None:
        script.execute(module)
        if not callable(vars(module).get(entry_point)):
            raise NameError(f"the program defines no function named {entry_point!r}")

    if host.receive():
        host.send(_answer(load))
    while call := host.receive():
        arguments, keywords = messages.decode(call)
        host.send(_answer(vars(module)[entry_point], *arguments, **keywords))
    os._exit(0)  # Do not wait for threads that the candidate left running.


def _answer(function: Callable[..., object], /, *arguments: object, **keywords: object) -> bytes:
    try:
        value = function(*arguments, **keywords)
    except Exception as error:
        import traceback

        script.drop_our_frames(error)
        text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
        names = [kind.__name__ for kind in type(error).__mro__]
        try:
            return messages.encode(["raised", [names, error.args, text[-_MAX_TEXT:]]])
        except messages.NotPlainError:
            return messages.encode(["raised", [names, (str(error),), text[-_MAX_TEXT:]]])
    try:
        return messages.encode(["returned", value])
    except messages.NotPlainError as error:
        return messages.encode(["not plain", str(error)])
