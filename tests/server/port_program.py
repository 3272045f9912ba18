"""A web server that `test_e2b_ports.py` runs in a sandbox. It prints its port."""

import base64
import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote_to_bytes

WEBSOCKET_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        route, _, argument = self.path[1:].partition("?")
        if route == "raw":
            self.wfile.write(unquote_to_bytes(argument))
        elif route == "wait":
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\nwaiting")
            self.note_end(argument)
        elif route == "socket":
            self.echo_frames(argument)
        else:
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            headers = {name.lower(): value for name, value in self.headers.items()}
            seen = {"method": self.command, "path": self.path, "headers": headers, "size": len(body)}
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + json.dumps(seen).encode())

    do_POST = do_GET

    def do_PUT(self):
        """Send each chunk of the body back as soon as it arrives."""
        self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        while line := self.rfile.readline():
            self.wfile.write(line + self.rfile.read(int(line, 16) + 2))

    def note_end(self, name):
        try:
            self.rfile.read()
        finally:
            open(name, "w").close()

    def echo_frames(self, name):
        """Send each short frame back. The text `bye` gets a close, `cut` nothing, and `bad` an invalid frame."""
        accept = base64.b64encode(hashlib.sha1((self.headers["sec-websocket-key"] + WEBSOCKET_GUID).encode()).digest())
        self.wfile.write(
            b"HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Accept: %s\r\n"
            b"Sec-WebSocket-Protocol: two\r\nSet-Cookie: a=1; Domain=localhost\r\n\r\n\x81\x05hello" % accept
        )
        while True:
            kind, length, *mask = self.rfile.read(6)
            data = bytes(byte ^ mask[index % 4] for index, byte in enumerate(self.rfile.read(length & 127)))
            if data == b"cut":
                return
            special = {b"bye": b"\x88\x06\x0f\xa1done", b"bad": b"\x81\x01\xff", b"two": b"\x01\x01a\x89\x00\x80\x01b"}
            if kind != 0x8A:
                self.wfile.write(special.get(data, bytes([kind, len(data)]) + data))
            if kind == 0x88:
                with open(name, "w") as file:
                    file.write(str(int.from_bytes(data[:2], "big")))
                return

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    ThreadingHTTPServer.request_queue_size = 256
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    print(server.server_port, flush=True)
    server.serve_forever()
