"""`sandyard shell`, on a real pseudo-terminal."""

import fcntl
import os
import pty
import select
import signal
import termios
import time
import uuid

import pytest

each_provider = pytest.mark.usefixtures("on_each_provider")
local = pytest.mark.local


class Window:
    """A terminal emulator's end of `sandyard shell box`."""

    def __init__(self, sandyard, size=(30, 100), keys=None):
        self.screen, self.terminal = pty.openpty()
        self.resize(size)
        self.modes_before = termios.tcgetattr(self.terminal)
        self.shown, self._seen = b"", 0
        self.process = sandyard.start(
            "shell",
            "box",
            stdin=keys or self.terminal,
            stdout=self.terminal,
            stderr=self.terminal,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )

    def resize(self, size):
        termios.tcsetwinsize(self.screen, size)

    def type(self, keys):
        os.write(self.screen, keys.encode())

    def expect(self, text):
        """Wait for `text` to be shown, after whatever was last expected."""
        deadline = time.monotonic() + 30
        while (found := self.shown.find(text.encode(), self._seen)) < 0:
            assert time.monotonic() < deadline, self.shown
            self._read()
        self._seen = found + len(text.encode())

    def enter(self, command):
        """Start a command, and wait until the shell has taken it up."""
        self.type(f"echo $((6 * 7))%; {command}\r")
        self.expect("42%")

    def exit_code(self):
        deadline = time.monotonic() + 30
        while self.process.poll() is None:
            assert time.monotonic() < deadline, self.shown
            self._read()
        while self._read():
            pass
        assert b"Traceback" not in self.shown
        assert termios.tcgetattr(self.terminal) == self.modes_before
        return self.process.returncode

    def _read(self):
        data = os.read(self.screen, 65536) if select.select([self.screen], [], [], 0.05)[0] else b""
        self.shown += data
        return data


@pytest.fixture
def window(sandyard, box, monkeypatch):
    monkeypatch.setenv("TERM", "screen")
    window = Window(sandyard)
    yield window
    os.close(window.screen)
    os.close(window.terminal)


@each_provider
def test_a_session_has_the_terminals_kind_size_and_keys(window, box, is_running, wait_until):
    window.enter("echo $TERM $(stty size) é")
    window.expect("screen 30 100 é")

    window.enter("until [ \"$(stty size)\" = '40 120' ]; do sleep 0.05; done; echo re''sized")
    window.resize((40, 120))
    window.expect("resized")

    job, daemon = uuid.uuid4().hex, uuid.uuid4().hex
    window.enter(f"(exec -a {job} sleep 100)")
    wait_until(lambda: is_running(job))
    window.type("\x03")
    wait_until(lambda: not is_running(job))
    window.enter(f"(exec -a {daemon} sleep 100) &")
    wait_until(lambda: is_running(daemon))

    window.enter("exit 7")
    assert window.exit_code() == 7
    assert is_running(daemon)


@local
def test_drawing_passes_but_not_the_title_the_clipboard_or_a_link(window):
    window.enter(r"printf '<\e[5;9H\e]0;title\a\e]52;c;aGk=\a\e]8;;https://example.com\e\\\e[2J>'")
    window.expect("<\x1b[5;9H\x1b[2J>")
    window.enter("exit")
    assert window.exit_code() == 0
    assert b"\x1b]" not in window.shown


@local
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_ends_the_shell_and_puts_the_terminal_back(window, is_running, wait_until, ending):
    job = uuid.uuid4().hex
    window.enter(rf"printf '\e[?1049h\e[?25l'; exec -a {job} sleep 100")
    window.expect("\x1b[?25l")
    wait_until(lambda: is_running(job))
    window.process.send_signal(ending)
    assert window.exit_code() == 128 + ending
    window.expect("\x1b[?25h\x1b[?1049l")
    wait_until(lambda: not is_running(job))


@each_provider
def test_the_loss_of_the_sandbox_is_explained_on_a_working_terminal(window, box):
    window.enter("sleep 100")
    box.destroy()
    assert window.exit_code() == 125
    window.expect("sandyard: Sandbox box is gone")
    assert window.shown.endswith(b"\r\n")


@local
def test_a_terminal_without_a_size_works_and_closing_it_ends_the_shell(sandyard, box):
    window = Window(sandyard, size=(0, 0))
    window.enter("stty size")
    window.expect("24 80")
    os.close(window.terminal)
    os.close(window.screen)
    assert window.process.wait(60) == 128 + signal.SIGHUP


@local
@pytest.mark.parametrize("first_to_notice", ["output", "size", "message"])
def test_a_terminal_that_has_gone_is_a_hang_up_whatever_notices_first(sandyard, box, first_to_notice):
    # The keys come from a second terminal that stays, so neither a signal nor the input's end can come first.
    keyboard, keys = pty.openpty()
    window = Window(sandyard, keys=keys)
    os.write(keyboard, b"printf %s%% $((6 * 7)); read\r")
    window.expect("42%")
    os.close(window.terminal)
    os.close(window.screen)
    if first_to_notice == "output":
        os.write(keyboard, b"echo\r")
    elif first_to_notice == "size":
        window.process.send_signal(signal.SIGWINCH)
    else:
        box.destroy()
    assert window.process.wait(60) == 128 + signal.SIGHUP
    assert termios.tcgetattr(keys) == window.modes_before
    os.close(keyboard)
    os.close(keys)
