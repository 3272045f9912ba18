"""How a turn's events look on a terminal, and which part of an error is shown."""

import fcntl
import os
import pty
import re
import socket
import struct
import termios

import pytest
from langchain_openai import ChatOpenAI

from sandyard import SandyardError
from sandyard.agent.error_text import error_message
from sandyard.agent.events import Output, Summary, Text, ToolCall, ToolResult
from sandyard.agent.turns import explain_failure
from sandyard.cli.dialogue.terminal_writer import TerminalWriter
from sandyard.cli.dialogue.transcript import Transcript

COLOUR = re.compile(r"\x1b\[[0-9;]*m")


@pytest.fixture
def show(monkeypatch):
    """Sends events to a terminal of 40 columns, and returns what it received before the summary."""
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 40, 0, 0))

    def send(*events):
        transcript = Transcript(TerminalWriter(stream), TerminalWriter(stream))
        for event in [*events, Summary("c", "done", None, 0, 0, {})]:
            transcript(event)
        received = b""
        while b"(0.0s)" not in received or not received.endswith(b"\n"):
            received += os.read(screen, 65536)
        return received.decode().replace("\r\n", "\n").rpartition("\n\n")[0]

    with open(terminal, "w", encoding="utf-8") as stream:
        yield send
    os.close(screen)


def test_markdown_is_rendered_alike_however_it_is_split(show):
    reply = "# Title\n\nA **bold** word\nand more\n\n- one\n\n- two\n\n```\na\n\n# b\n```\nEnd"
    whole = show(Text(None, reply))
    assert "\x1b[1mbold\x1b[0m" in whole
    assert COLOUR.sub("", whole) == "\nTitle\n\nA bold word\nand more\n\n • one\n • two\n\na\n\n# b\n\nEnd"
    assert show(*(Text(None, character) for character in reply)) == whole


@pytest.mark.parametrize(
    ("reply", "visible"),
    [
        ("[safe](https://example.com/x)", "safe (https://example.com/x)"),
        ("![a](https://example.com/x)", "(https://example.com/x)"),
        ("[a]: https://example.com/x", "[a]: https://example.com/x"),
        ("a\x1b]8;;https://example.com\x07b\x1b[8mc\x9b2J\r\x08d", "abcd"),
        ("&#27;[2J&#13;", "&#27;[2J&#13;"),
        ("<https://example.com/%1b%5b2J%07>", "https://example.com/"),
        ("[link=https://example.com]a[/link]", "[link=https://example.com]a[/link]"),
        ("a\u202eb", "a\\u202eb"),
        ("<div>List<int></div>", "<div>List<int></div>"),
        ("2*3*4 in __init__.py", "2*3*4 in __init__.py"),
    ],
)
def test_a_reply_hides_nothing_and_sends_no_escape_code(show, reply, visible):
    shown = COLOUR.sub("", show(Text(None, reply)))
    assert visible in shown
    assert shown.replace("\n", "").isprintable()


def test_a_wide_table_loses_no_digit(show):
    assert show(Text(None, f"|a|b|\n|-|-|\n|{'7' * 30}|{'7' * 30}|")).count("7") == 60


def test_lines_of_parallel_calls_are_whole_and_each_has_its_number(show):
    shown = show(
        *(ToolCall(None, name, "execute", {"command": name}, is_parallel=True) for name in "ab"),
        Output(None, "one \x1b[", "a"),
        Output(None, "x" * 40 + "\r", "b"),
        Output(None, "2Jtwo\nlast", "a"),
        Output(None, "\nstopped", "b"),
        ToolResult(None, "a", "execute", "ok", False),
    )
    assert COLOUR.sub("", shown).splitlines() == [
        "● #1 execute a",
        "● #2 execute b",
        "  │ #1 one two",
        "  │ #2 " + "x" * 33,
        "  │ #2 " + "x" * 7,
        "  │ #1 last",
        "  └ #1 ok",
        "  │ #2 stopped",
    ]


@pytest.mark.parametrize(
    ("error", "message"),
    [
        ({"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}, "Overloaded"),
        ({"error": "No such model"}, "No such model"),
        ('Error: {"detail": "Not\\nfound"}', "Error: Not found"),
        ("Expected { here", "Expected { here"),
        ("<html><head><title>502 Bad Gateway</title></head></html>", "502 Bad Gateway"),
        ("Traceback (most recent call last):\n  a\nKeyError: 1\n\n" * 2 + "[A note]", "KeyError: 1"),
        ("x" * 9999, "x" * 500 + "…"),
    ],
    ids=range(7),
)
def test_the_message_is_found_in_an_error(error, message):
    assert error_message(error) == message


def test_a_sandyard_error_is_not_shortened():
    assert explain_failure(SandyardError("A sentence.\n" * 100)) == "A sentence.\n" * 100


def test_a_server_that_is_down_is_named_without_its_password():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        model = ChatOpenAI(model="m", api_key="none", base_url=f"http://me:secret@{address}/v1", max_retries=0)
        with pytest.raises(Exception, match="Connection") as failure:
            model.invoke("Hello")
    message = explain_failure(failure.value)
    assert f"model at {address} failed" in message
    assert "refused" in message
    assert not re.search("secret|key", message)
