"""What of a sandbox's text may reach a terminal."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandyard.cli.escapes import EscapeFilter, plain

HARMFUL = {
    "title": "\x1b]0;title\x07",
    "clipboard": "\x1b]52;c;aGk=\x1b\\",
    "link": "\x1b]8;;https://example.com\x1b\\",
    "dcs": "\x1bP$qm\x1b\\",
    "apc": "\x1b_Ga=q\x1b\\",
    "c1 title": "\x9d0;title\x9c",
    "c1 csi": "\x9b2J",
    "report the title": "\x1b[21t",
    "alternate screen": "\x1b[?1049h",
    "remap keys": "\x1b[>4;2m",
    "reset": "\x1bc",
    "character set": "\x1b(0",
    "answerback": "\x05",
}

pieces = st.lists(st.sampled_from([*"\x1b\x1b[]P_\\\x07\x9b\x9c\x9d\x18\x00\r\n0;mK?a ", "\x1b[31m"]), max_size=30)


@pytest.mark.parametrize("sequence", HARMFUL.values(), ids=HARMFUL)
def test_a_harmful_sequence_goes_and_its_neighbours_stay(sequence):
    text = f"a{sequence}b"
    assert plain(text) == "ab"
    assert "".join(map(EscapeFilter().feed, text)) == "ab"


def test_a_stream_keeps_colours_and_progress_bars_but_a_message_does_not():
    text = "\x1b[1;38;5;208m50%\x1b[0m\r\x1b[2K100%\t你好\n"
    assert "".join(map(EscapeFilter().feed, text)) == text
    assert plain(text) == "50%100%\t你好\n"


def test_an_unfinished_sequence_does_not_swallow_the_stream():
    assert EscapeFilter().feed("\x1b]0;never ended\nnext line") == "\nnext line"
    assert EscapeFilter().feed("\x1b]0;" + "x" * 10_000).endswith("x" * 5_000)


def test_colours_are_put_back_only_if_they_were_touched():
    stream = EscapeFilter()
    stream.feed("text")
    assert stream.finish() == ""
    stream.feed("\x1b[8m")
    assert stream.finish() == "\x1b[0m"


@given(pieces)
def test_only_listed_controls_pass_however_the_stream_is_cut(pieces):
    shown = "".join(map(EscapeFilter().feed, pieces))
    assert shown == EscapeFilter().feed("".join(pieces))
    assert re.sub(r"\x1b\[[0-9;]*[mK]|[\r\n]", "", shown).isprintable()
    assert plain("".join(pieces)).replace("\n", "").isprintable()
