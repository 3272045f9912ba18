"""Shows events to programs: `--json`."""

import dataclasses
import json
from typing import TextIO

from pydantic.alias_generators import to_snake

from sandyard.agent.events import Event

_VERSION = 1


def write_event(stream: TextIO, event: Event) -> None:
    """Write one line of ASCII, which is therefore safe on a terminal too."""
    fields = {"version": _VERSION, "type": to_snake(type(event).__name__), **dataclasses.asdict(event)}
    print(json.dumps(fields, default=str), file=stream, flush=True)
