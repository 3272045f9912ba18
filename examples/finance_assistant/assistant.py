"""Runs the `sandyard` command in this folder, on the scripted model unless you choose a real one.

python assistant.py chat
python assistant.py chat --model PROVIDER:NAME
"""

import os
import sys
from pathlib import Path

import scripted_model

from sandyard import Config, ConfigError
from sandyard.cli import main

os.chdir(Path(__file__).parent)
# sandyard.toml starts the MCP servers with `python`, which must be this Python even if its environment is not active.
os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])

try:
    has_model = any(argument.partition("=")[0] == "--model" for argument in sys.argv) or Config.load().agent.model
except ConfigError as error:
    sys.exit(str(error))
if not has_model:
    print("The model is scripted. Choose a real one with --model PROVIDER:NAME.", file=sys.stderr)
    os.environ["SANDYARD_AGENT__MODEL"] = "scripted"
    os.environ["SANDYARD_AGENT__BASE_URL"] = scripted_model.serve()
main()
