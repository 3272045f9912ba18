"""A TCP relay on loopback that cuts its connections when a test says so."""

import socket
import threading
from contextlib import suppress


class CuttingRelay:
    """Passes connections on to `port`.

    With `cut_after`, it cuts each one after that many bytes. While `is_down`, it closes new ones at once.
    """

    def __init__(self, port):
        self.cut_after, self.is_down, self.cuts, self.refusals = None, False, 0, 0
        self._port, self._open, self._silenced = port, set(), set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def cut(self):
        for pair in list(self._open):
            _shut(pair)

    def silence(self):
        """Discard all that the present connections carry, and tell neither end when the other closes."""
        self._silenced |= self._open

    def _accept(self):
        with suppress(OSError):
            while client := self._listener.accept()[0]:
                if self.is_down:
                    self.refusals += 1
                    client.close()
                else:
                    threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        with client, suppress(OSError), socket.create_connection(("127.0.0.1", self._port)) as server:
            self._open.add(pair := (client, server))
            upward = threading.Thread(target=self._copy, args=[pair, client, server], daemon=True)
            upward.start()
            self._copy(pair, server, client)
            upward.join()
            self._open.discard(pair)

    def _copy(self, pair, source, target):
        copied = 0
        with suppress(OSError):
            while data := source.recv(1 << 16):
                copied += len(data)
                if self.cut_after and copied > self.cut_after:
                    self.cuts += 1
                    target.sendall(data[: len(data) // 2])
                    break
                if pair not in self._silenced:
                    target.sendall(data)
        if pair not in self._silenced:
            _shut(pair)


def _shut(pair):
    for each in pair:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
