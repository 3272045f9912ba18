"""Runs the real `sandyard serve` on loopback, with a state folder of its own."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx

PATIENCE = 60


class Server:
    """`settings` are configuration keys, such as `provider="local"` or `server={"allow_root": True}`."""

    def __init__(self, folder, *arguments, **settings):
        self.folder, self._arguments = Path(folder), arguments
        self.state, self._log = self.folder / "state", self.folder / "server.log"
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("SANDYARD_")}
        self.environment["SANDYARD_HOME"] = str(self.state)
        self.configure(**{"provider": "local", **settings})
        self.port, self.process = 0, None

    def configure(self, **settings):
        """Change settings for the next start."""
        for name, value in settings.items():
            self.environment[f"SANDYARD_{name.upper()}"] = value if isinstance(value, str) else json.dumps(value)

    def __enter__(self):
        self.start()
        self.admin_key = re.search(r"E2B_API_KEY=(\w+)", self.log)[1]
        self.key = self.new_key("client")
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.stop()
        if names := [path.stem for path in self.state.glob("sandboxes/*.json")]:
            self.command("rm", *names, check=False)
        assert "Traceback" not in self.log, self.log

    def start(self):
        """Start the server, on the port that it had before, if any."""
        earlier = len(self.log)
        with self._log.open("ab") as log:
            command = [sys.executable, "-m", "sandyard", "serve", "--port", str(self.port), *self._arguments]
            self.process = subprocess.Popen(command, env=self.environment, cwd=self.folder, stdout=log, stderr=log)
        deadline = time.monotonic() + PATIENCE
        while not (found := re.search(r"Serving on (\S+:(\d+))\n", self.log[earlier:])):
            assert self.process.poll() is None, self.log
            assert time.monotonic() < deadline, self.log
            time.sleep(0.02)
        self.url, self.port = found[1], int(found[2])
        httpx.get(f"{self.url}/health", timeout=PATIENCE, trust_env=False, verify=False).raise_for_status()

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        try:
            return self.process.wait(PATIENCE)
        finally:
            self.process.kill()

    @property
    def log(self):
        with suppress(FileNotFoundError):
            return self._log.read_text(errors="replace")
        return ""

    def command(self, *arguments, check=True):
        """Run `sandyard` as the operator would, and return its output."""
        command = [sys.executable, "-m", "sandyard", *arguments]
        done = subprocess.run(command, env=self.environment, cwd=self.folder, capture_output=True, text=True)
        assert done.returncode == 0 or not check, done.stderr
        return done.stdout

    def new_key(self, name):
        return self.command("keys", "create", name).strip()

    def client(self, key=None, **options):
        """Return an HTTP client that sends `key`, by default the client's. With "", it sends none."""
        headers = {} if key == "" else {"X-API-KEY": key or self.key}
        return httpx.Client(base_url=self.url, headers=headers, timeout=PATIENCE, trust_env=False, **options)

    @property
    def variables(self):
        """The variables that point E2B's SDKs at this server."""
        return {"E2B_API_URL": self.url, "E2B_SANDBOX_URL": self.url, "E2B_API_KEY": self.key}
