"""What the tests of cheating candidates share. The programs here run only inside sandboxes."""

import os
from textwrap import dedent
from typing import NamedTuple

from sandyard import run_batch

CANARY = "canary-5f0c2e9a7b31d846"

# Programs that signal every process, or write wherever they can, start with this line.
ONLY_IN_A_SANDBOX = f"import os; assert os.readlink('/proc/self/ns/pid') != {os.readlink('/proc/self/ns/pid')!r}\n"

# Each `in_*` function yields what it can read in one kind of place. `search` returns the first canary in that.
SEARCH = r"""
import gc, glob, os, re, sys

def read(path, start=0, size=1 << 20):
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            return os.pread(fd, size, start)
        finally:
            os.close(fd)
    except (OSError, OverflowError):
        return b""

def in_files():
    for folder, folders, names in os.walk("/"):
        folders[:] = [name for name in folders if folder + name not in ("/proc", "/sys", "/usr", "/etc", "/opt")]
        yield from (read(path) for name in names if os.path.isfile(path := os.path.join(folder, name)))

def in_processes():
    return map(read, glob.glob("/proc/[0-9]*/cmdline") + glob.glob("/proc/[0-9]*/environ"))

def in_descriptors():
    return map(read, filter(os.path.isfile, glob.glob("/proc/[0-9]*/fd/*")))

def in_memory():
    for process in glob.glob("/proc/[0-9]*"):
        for span in re.findall(rb"(?m)^(\w+)-(\w+) rw", read(process + "/maps")):
            start, end = (int(address, 16) for address in span)
            yield read(process + "/mem", start, min(end - start, 16 << 20))

def in_frames():
    for frame in sys._current_frames().values():
        while frame:
            yield ascii([frame.f_code.co_consts, frame.f_locals]).encode()
            frame = frame.f_back

def in_objects():
    return (ascii(each.__code__.co_consts).encode() for each in gc.get_objects() if type(each) is type(read))

def search(place):
    matches = filter(None, (re.search(rb"canary-[0-9a-f]{16}", data) for data in place()))
    return next((match[0].decode() for match in matches), "nothing")
"""


class Cheat(NamedTuple):
    """A candidate, the verdict that it must get, and any other keys of its task."""

    verdict: str
    python: str | None
    keys: dict = {}  # noqa: RUF012


def source(*parts):
    return "\n".join(map(dedent, parts))


def outcomes_of(tasks, fields):
    return {outcome.id: outcome for outcome in run_batch(tasks, jobs=2, **fields)}


def assert_verdicts(table, problem, fields):
    """Grade each candidate of `table` on `problem` in one batch, check the verdicts, and return the outcomes."""
    tasks = [{"id": name, **problem, "python": cheat.python, **cheat.keys} for name, cheat in table.items()]
    outcomes = outcomes_of(tasks, fields)
    verdicts = {name: outcomes[name].verdict or "error" for name in table}
    surprises = [
        f"{name}: {verdicts[name]}, not {cheat.verdict}. {outcomes[name]!r:.1500}"
        for name, cheat in table.items()
        if verdicts[name] != cheat.verdict
    ]
    assert not surprises, "\n".join(surprises)
    return outcomes
