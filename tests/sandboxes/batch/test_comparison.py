"""Comparing a program's output with the expected one."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandyard.sandboxes.batch.grading.comparison import EXCERPT_BYTES, first_difference

outputs = st.text("ab \t\r\n", max_size=12).map(str.encode)


@pytest.mark.parametrize(
    ("how", "tolerance", "expected", "actual", "message"),
    [
        ("lines", None, b"1\n2", b"1 \t\r\n2\r\n\r\n", None),
        ("lines", None, b"1\r\n2\r\n", b"1\n2", None),
        ("lines", None, b"", b"\n", None),
        ("lines", None, b"1", b" 1", "Line 1 differs"),
        ("lines", None, b"1\n2", b"1\n\n2", "Line 2 differs"),
        ("lines", None, b"1\n2", b"1\n", "Line 2 is missing"),
        ("lines", None, b"1", b"1\n2", "Line 2 is one too many"),
        ("lines", None, "\ufffd".encode(), b"\xff", "Line 1 differs"),
        ("exact", None, b"1\n", b"1\n", None),
        ("exact", None, b"1\n", b"1", "Byte 2 differs"),
        ("tokens", None, b"1 2\n3", b" 1\n2   3 ", None),
        ("tokens", None, b"1", b"1.0", "Token 1 differs"),
        ("tokens", 0, b"1 0.5", b"1.0 5e-1", None),
        ("tokens", 0, b"100000000000000000000", b"100000000000000000001", "Token 1 differs"),
        ("tokens", 0.1, b"0 1000 -1000", b"0.1 1100 -900", None),
        ("tokens", 0.1, b"0", b"0.11", "Token 1 differs"),
        ("tokens", 0.1, b"1000", b"1101", "Token 1 differs"),
        ("tokens", 0.1, b"nan yes", b"nan yes 1", "Token 3 is one too many"),
        *[("tokens", 1, b"10", cheat, "Token 1 differs") for cheat in (b"nan", b"inf", b"1e9999", b"1_0", b"0xa")],
    ],
)
def test_outputs_match_or_the_difference_is_named(how, tolerance, expected, actual, message):
    difference = first_difference(expected, actual, how, tolerance)
    assert (difference and difference.message) == message


@given(outputs, outputs)
def test_each_comparison_agrees_with_a_plain_definition(expected, actual):
    definitions = {
        "exact": bytes,
        "tokens": bytes.split,
        "lines": lambda data: [line.rstrip() for line in data.rstrip().splitlines()],
    }
    for how, essence in definitions.items():
        assert (first_difference(expected, actual, how, None) is None) == (essence(expected) == essence(actual))


@pytest.mark.parametrize("how", ["lines", "exact", "tokens"])
def test_excerpts_of_large_outputs_are_short_and_show_the_difference(how):
    before, after = b"same\n" * 1000 + b"x" * 100_000, b"y" * 100_000
    difference = first_difference(before + b"WANTED" + after, before + b"GIVEN" + after, how, None)
    assert ("xWANTEDy" in difference.expected, "xGIVENy" in difference.actual) == (True, True)
    assert len(difference.expected) == len(difference.actual) == len("......") + EXCERPT_BYTES
