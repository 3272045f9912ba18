"""The messages in the guides are those that Sandyard gives. In them, `...` stands for any text."""

import ast
import re
import subprocess
from functools import cache

import manual
import pytest


def pattern(shown):
    return re.compile(".*".join(map(re.escape, shown.split("..."))), re.DOTALL)


@pytest.mark.local
@pytest.mark.parametrize("block", manual.failing_blocks(), ids=str)
def test_command_fails_with_the_message_shown(block, reader):
    [(command, shown)] = manual.commands(block)
    ran = subprocess.run(["bash", "-c", command], stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=300)
    assert ran.returncode != 0
    assert pattern(shown).search(ran.stderr), ran.stderr


@cache
def strings_in_the_source(package):
    """Every string literal of a package, with `{}` for each field of an f-string."""
    return [
        "".join(part.value if isinstance(part, ast.Constant) else "{}" for part in getattr(node, "values", [node]))
        for file in (manual.ROOT / "sandyard" / package).rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.JoinedStr) or (isinstance(node, ast.Constant) and isinstance(node.value, str))
    ]


@pytest.mark.parametrize("quote", manual.quotes(manual.TROUBLESHOOTING))
def test_quoted_message_is_in_the_source(quote):
    """The guide quotes a message, with no command, where one command cannot cause it on a machine that works."""
    assert any(pattern(quote).match(string) for string in strings_in_the_source("sandboxes"))


@pytest.mark.parametrize("quote", manual.quotes(manual.LOCAL_MODELS))
def test_quoted_failure_of_a_model_is_in_the_source(quote):
    assert any(pattern(quote).match(string) for string in strings_in_the_source("agent"))
