"""The messages between a task's tests and its candidate."""

import collections
import enum

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandyard.sandboxes.batch.programs.messages import NotPlainError, decode, encode

scalars = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.integers(-(2**200), 2**200)
    | st.floats(allow_nan=False)
    | st.complex_numbers(allow_nan=False)
    | st.text()
    | st.binary()
)
keys = scalars | st.tuples(scalars, scalars) | st.frozensets(scalars, max_size=1)
values = st.recursive(
    keys | st.sets(keys, max_size=1),  # The order of a larger set may change, and with it the `repr`.
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(keys, inner),
    max_leaves=10,
)


@given(values)
def test_plain_data_keeps_its_value_and_its_types_in_one_line(value):
    message = encode(value)
    assert (repr(decode(message)), b"\n" in message) == (repr(value), False)


def test_unusual_numbers_and_texts_are_kept():
    huge, not_a_number, surrogate, tag = decode(encode([-(7**20_000), float("nan"), "\udc80", {"tuple": [1]}]))
    assert (huge == -(7**20_000), repr(not_a_number), surrogate, tag) == (True, "nan", "\udc80", {"tuple": [1]})


@pytest.mark.parametrize(
    ("value", "plain"),
    [
        (collections.Counter("aa"), {"a": 2}),
        (collections.namedtuple("Point", "x y")(1, 2), (1, 2)),
        (enum.IntEnum("Level", "LOW").LOW, 1),
        (bytearray(b"a"), b"a"),
        ([numpy.int64(3), numpy.float32(0.5), numpy.True_, numpy.float64(2)], [3, 0.5, True, 2.0]),
    ],
)
def test_subclasses_and_numpys_scalars_become_built_in_values(value, plain):
    assert repr(decode(encode(value))) == repr(plain)


def test_other_values_are_refused():
    cycle = []
    cycle.append(cycle)
    for value, words in [(cycle, "contains itself"), ([range(3)], "type range"), (numpy.ones(2), "type ndarray")]:
        with pytest.raises(NotPlainError, match=words):
            encode(value)
