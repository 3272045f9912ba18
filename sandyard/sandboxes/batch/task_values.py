"""Validates the value of each key of a task. Each function raises a `ValueError` that says what to change."""

import itertools
import json
import keyword
import math
import reprlib
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, get_args

from sandyard.sandboxes.batch.grading.comparison import Comparison
from sandyard.sandboxes.settings.config import Limits
from sandyard.sandboxes.settings.units import parse_time_limit

MAX_COLLECTED_NAMES = 100
MAX_METADATA_DEPTH = 50

_CASE = '{"stdin": "1 2", "expected": "3"}'


@dataclass(frozen=True)
class Case:
    """One input for a program, and the output that it should give."""

    expected: str
    stdin: str = ""


def _parse_id(value: object) -> object:
    if (isinstance(value, str) and value) or type(value) is int or (type(value) is float and math.isfinite(value)):
        return value
    raise ValueError(f"expected a number or a non-empty string, not {reprlib.repr(value)}")


def _parse_command(value: object) -> str | list[str]:
    if isinstance(value, list | tuple) and value:
        return [_parse_word(value[0]), *(word if word == "" else _parse_word(word) for word in value[1:])]
    return _parse_word(value)


def _parse_files(value: object) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise ValueError(f'expected names and contents, such as {{"main.py": "print(1)"}}, not {reprlib.repr(value)}')
    return {_parse_word(name): _parse_text(content) for name, content in value.items()}


def _parse_limits(value: object) -> Limits:
    if isinstance(value, Limits):
        return value
    if not isinstance(value, Mapping):
        raise ValueError(f'expected limits and values, such as {{"memory": "2g"}}, not {reprlib.repr(value)}')
    return Limits(**{str(key): limit for key, limit in value.items() if limit is not None})


def _parse_collect(value: object) -> tuple[str, ...]:
    if not isinstance(value, list | tuple) or len(value) > MAX_COLLECTED_NAMES:
        raise ValueError(
            f'expected a list of at most {MAX_COLLECTED_NAMES} paths, such as ["out.csv"], not {reprlib.repr(value)}'
        )
    paths = [PurePosixPath(_parse_word(name)) for name in value]
    for path in paths:
        if path.is_absolute() or not path.parts or ".." in path.parts:
            raise ValueError(f'{reprlib.repr(str(path))} must be a path below the working folder, with no ".."')
    # Refuse a path inside another, even where the host ignores letter case. Collecting the outer path could create a
    # link that the inner one would then follow.
    for outer, inner in itertools.pairwise(sorted(paths, key=_folded)):
        if _folded(inner)[: len(outer.parts)] == _folded(outer):
            raise ValueError(f"{reprlib.repr(str(outer))} already covers {reprlib.repr(str(inner))}; keep one")
    return tuple(map(str, paths))


def _folded(path: PurePosixPath) -> list[str]:
    return unicodedata.normalize("NFD", str(path)).casefold().split("/")


def _parse_word(value: object) -> str:
    """Validate a command, an argument or a path, which must be a non-empty string without NUL characters."""
    text = _parse_text(value)
    if not text or "\0" in text:
        raise ValueError(f"expected a non-empty string with no NUL in it, not {reprlib.repr(value)}")
    return text


def _parse_text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"expected a string, not {reprlib.repr(value)}")
    value.encode()  # This raises for a lone surrogate, which JSON allows but UTF-8 cannot encode.
    return value


def _parse_env(value: object) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise ValueError('expected names and values, such as {"MODE": "test"}')
    variables = {}
    for name, content in value.items():
        if "=" in _parse_word(name):
            raise ValueError(f"the name {reprlib.repr(name)} cannot contain '='")
        if type(content) not in (str, int) or "\0" in str(content):
            raise ValueError(f"the value of {reprlib.repr(name)} must be a string with no NUL in it")
        variables[name] = _parse_text(str(content))
    return variables


def _parse_cases(value: object) -> tuple[Case, ...]:
    if not isinstance(value, list | tuple) or not value:
        raise ValueError(f"expected a list of at least one case, such as [{_CASE}], not {reprlib.repr(value)}")
    cases = []
    for index, case in enumerate(value):
        try:
            cases.append(_parse_case(case))
        except ValueError as error:
            raise ValueError(f"case {index}: {error}") from None
    return tuple(cases)


def _parse_case(value: object) -> Case:
    if not isinstance(value, Mapping):
        raise ValueError(f"expected an object, such as {_CASE}, not {reprlib.repr(value)}")
    for key in value:
        if key not in ("stdin", "expected"):
            raise ValueError(f"unknown key {reprlib.repr(key)}; a case looks like {_CASE}")
    if value.get("expected") is None:
        raise ValueError(f"'expected' is missing; a case looks like {_CASE}")
    return Case(**{key: _parse_text(text) for key, text in value.items() if text is not None})


def _parse_compare(value: object) -> str:
    if not (isinstance(value, str) and value.lower() in get_args(Comparison)):
        raise ValueError(f'expected "lines", "exact" or "tokens", not {reprlib.repr(value)}')
    return value.lower()


def _parse_tolerance(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 1e308:
        raise ValueError(f"expected a number that is 0 or more, such as 1e-6, not {reprlib.repr(value)}")
    return float(value)


def _parse_source(value: object) -> str:
    """Validate Python source. A byte-order mark is dropped, since it comes from reading a file and is not code."""
    return _parse_text(value).removeprefix("\ufeff")


def _parse_entry_point(value: object) -> str:
    name = _parse_text(value)
    if not name.isidentifier() or keyword.iskeyword(name) or len(name) > 1000:
        raise ValueError(f'expected the name of a function, such as "add", not {reprlib.repr(name)}')
    if name == "check":
        raise ValueError("cannot be 'check', which is the name of the function in 'tests'")
    return unicodedata.normalize("NFKC", name)  # as Python does with the names in source code


def _parse_metadata(value: object) -> object:
    """Return a copy, since the caller may change or reuse the object while its task runs."""
    level = [value]
    for _ in range(MAX_METADATA_DEPTH + 1):
        nested = {id(each): each for each in level if isinstance(each, dict | list | tuple)}.values()
        level = [item for each in nested for item in (each.values() if isinstance(each, dict) else each)]
    if nested:
        raise ValueError(f"nested more than {MAX_METADATA_DEPTH} levels deep")
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise ValueError(f"cannot be written as JSON: {error}") from None


PARSERS: dict[str, Callable[[object], Any]] = {
    "id": _parse_id,
    "command": _parse_command,
    "python": _parse_source,
    "files": _parse_files,
    "stdin": _parse_text,
    "env": _parse_env,
    "timeout": parse_time_limit,
    "limits": _parse_limits,
    "collect": _parse_collect,
    "build": _parse_command,
    "cases": _parse_cases,
    "compare": _parse_compare,
    "tolerance": _parse_tolerance,
    "tests": _parse_source,
    "entry_point": _parse_entry_point,
    "group": _parse_id,
    "metadata": _parse_metadata,
}
