"""Runs the template: imports everything once, and then forks a sandbox for each request from the host.

A request is one byte with descriptors. The template reads nothing else, so its memory never holds anything of one
sandbox that the next could inherit.
"""

from __future__ import annotations

import gc
import marshal
import os
import struct
import sys

from sandyard.sandboxes.guest import main as guest
from sandyard.sandboxes.guest.template import isolation, root
from sandyard.sandboxes.guest.template.warm_interpreter import WarmInterpreter
from sandyard.sandboxes.shared import protocol
from sandyard.sandboxes.shared.fast_imports import signal, socket

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from sandyard.sandboxes.shared.protocol import ForkRequest, TemplateSettings

_MOST_DESCRIPTORS = 8
_NOT_FOR_FORKS = ("sandyard.sandboxes.guest.layer", "sandyard.sandboxes.guest.root", "sandyard.sandboxes.guest.loader")


def main(settings: TemplateSettings) -> None:
    """Serve until the host disconnects. This returns only in a forked interpreter whose program has ended."""
    os.umask(0o022)
    bundle: Any = sys.meta_path[0]
    interpreter = WarmInterpreter(settings)
    for name in bundle.names:
        if not name.startswith(_NOT_FOR_FORKS):
            __import__(name)
    layout = root.Layout()
    gc.collect()
    gc.freeze()  # A collection in a fork would otherwise write to, and so copy, most of the template's memory.

    _fork_for_each_request()
    request: ForkRequest = _read_message()
    isolation.enter(request, layout)
    spare = None
    if request["wants_python"]:
        spare = interpreter.split_off()
        if spare is None:  # This process is the spare interpreter.
            interpreter.run_program()
            return
    isolation.drop_capabilities()
    os.write(1, protocol.READY)
    guest.main(_read_message(), spare)


def _fork_for_each_request() -> None:
    """Return in a child, which has the sandbox's channel and stderr, and has joined its cgroups."""
    host = socket.socket(fileno=os.dup(0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # As PID 1, the template inherits every fork's guest.
    os.write(1, protocol.READY)
    while True:
        message, rights, _, _ = host.recvmsg(1, socket.CMSG_SPACE(4 * _MOST_DESCRIPTORS))
        if not message:
            os._exit(0)
        descriptors = [fd for _, _, data in rights for (fd,) in struct.iter_unpack("i", data)]
        try:
            if os.fork() == 0:
                break
        except OSError:  # Closing the descriptors tells the host. The other forks must not end with the template.
            pass
        for fd in descriptors:
            os.close(fd)
    host.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    channel, errors, *cgroups = descriptors
    for number, fd in enumerate((channel, channel, errors)):
        os.dup2(fd, number)
    for fd in cgroups:
        os.write(fd, b"0")
    for fd in descriptors:
        os.close(fd)


def _read_message() -> Any:
    return marshal.loads(_read(int.from_bytes(_read(4), "big")))


def _read(size: int) -> bytes:
    data = b""
    while len(data) < size:
        data += os.read(0, size - len(data)) or os._exit(0)
    return data
