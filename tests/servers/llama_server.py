"""Runs llama.cpp's server on loopback, with the model that scripts/model/prepare.sh downloads."""

import json
import re
import subprocess
from pathlib import Path

from sandyard.testing._probes import eventually

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = ROOT / ".model_cache/llama.cpp/bin/llama-server"
MODEL = ROOT / ".model_cache/model.gguf"
TEMPLATE = ROOT / "scripts/model/chat_template.jinja"


class LlamaServer:
    """A server with one thread and a context of `context` tokens. Its log shows what the model was given."""

    def __init__(self, folder, context):
        self._log, self._context = Path(folder) / "llama-server.log", context

    def __enter__(self):
        command = [PROGRAM, "--model", MODEL, "--jinja", "--chat-template-file", TEMPLATE]
        command += ["--ctx-size", str(self._context), "--parallel", "1", "--threads", "1", "--no-warmup"]
        command += ["--host", "127.0.0.1", "--port", "0", "--offline", "--verbose"]
        with self._log.open("wb") as log:
            # With no environment, the developer's own LLAMA_ARG_* settings do not apply.
            self._process = subprocess.Popen(command, env={"HOME": self._log.parent}, stdout=log, stderr=log)
        try:
            self.base_url = f"{eventually(self._address)}/v1"
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def _address(self):
        assert self._process.poll() is None, self.log[-4000:]
        found = re.search(r"server is listening on (\S+)\n", self.log)
        return found and found[1]

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def prompt_sizes(self):
        """Return the server's count of the tokens in each request, including those that it refused."""
        return [int(count) for count in re.findall(r"new prompt, .* task\.n_tokens = (\d+)", self.log)]

    def prompts(self):
        """Return the text that the model was given for each of its replies, with the chat template applied."""
        return [json.loads(text) for text in re.findall(r'"prompt":("(?:[^"\\]|\\.)*"),"has_new_line"', self.log)]
