"""What of a sandbox's text may reach a terminal."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandyard.cli.escapes import EscapeFilter, plain
from sandyard.cli.screen import ScreenFilter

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


OFF_SCREEN = {name: HARMFUL[name] for name in HARMFUL.keys() - {"alternate screen", "reset", "character set"}} | {
    "resize the window": "\x1b[8;1;1t",
    "print the screen": "\x1b[i",
    "read the screen": "\x1b[1;1;1;1;1;1*y",
    "raise the window": "\x1b[?1043h",
}


@pytest.mark.parametrize("name", sorted(OFF_SCREEN))
def test_a_full_screen_program_reaches_nothing_but_the_screen(name):
    assert "".join(map(ScreenFilter().feed, f"a{OFF_SCREEN[name]}b")) == "ab"


@pytest.mark.parametrize(
    "code",
    ["\x1b[?1049h", "\x1b[?1000;1006h", "\x1b[3;7H", "\x1b[2J", "\x1b[2;9r", "\x1b(0", "\x1bM", "\x1b[6n", "\a"],
    ids=repr,
)
def test_a_drawing_code_passes_as_soon_as_it_is_whole(code):
    assert "".join(map(ScreenFilter().feed, code)) == code


def test_an_unlisted_mode_cannot_ride_along_with_a_listed_one():
    assert ScreenFilter().feed("\x1b[?1043;25l") == "\x1b[?25l"


def test_only_the_modes_that_were_left_on_are_undone():
    screen = ScreenFilter()
    screen.feed("\x1b[?1049h\x1b[?25l\x1b[?1000h\x1b=\x1b[?1049l")
    assert screen.finish() == "\x1b[?25h\x1b[?1000l\x1b>"


@given(pieces)
def test_no_string_sequence_reaches_the_screen_however_the_stream_is_cut(pieces):
    shown = "".join(map(ScreenFilter().feed, pieces))
    assert shown == ScreenFilter().feed("".join(pieces))
    assert re.sub(r"\x1b\[[0-9;]*[mKPa]|[\r\n\a]", "", shown).isprintable()
