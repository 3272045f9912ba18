"""What a start must not load, on either side, and the guest's stand-ins for it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandyard.sandboxes import guest
from sandyard.sandboxes.guest import lean

JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(st.characters()),
    lambda values: st.lists(values) | st.dictionaries(st.text(), values),
    max_leaves=10,
)


def loaded_by(program, *flags, folder):
    command = [sys.executable, *flags, "-c", f"import sys; {program}; print(*sys.modules)"]
    return set(subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout.split())


@pytest.mark.skipif(sys.platform != "linux", reason="the guest needs Linux")
def test_a_guest_serves_commands_and_files_without_the_slow_modules(tmp_path):
    (tmp_path / "guest").symlink_to(Path(guest.__file__).parent)
    loaded = loaded_by("import guest.main, guest.disk, guest.files", "-S", "-B", folder=tmp_path)
    assert "guest.commands" in loaded
    assert loaded.isdisjoint({"collections", "contextlib", "enum", "functools", "json", "re", "threading", "typing"})


def test_loading_no_settings_loads_no_reader_of_them_and_no_sdk(tmp_path):
    program = "import os, sandyard; os.environ.clear(); sandyard.Config.load()"
    loaded = loaded_by(program, folder=tmp_path)
    assert "sandyard.sandboxes.settings.sources" in loaded
    assert loaded.isdisjoint({"docker", "dotenv", "langchain_core", "pydantic_settings", "rich", "tenacity", "tomllib"})


@given(JSON_VALUES)
def test_lean_json_agrees_with_the_standard_library(value):
    text = lean.to_json(value)
    assert text == json.dumps(value, separators=(",", ":")).encode()
    assert lean.from_json(text) == json.loads(text)


def test_lean_json_refuses_what_json_cannot_hold():
    with pytest.raises(TypeError, match="bytes"):
        lean.to_json({"data": b""})


def test_lean_suppress_lets_other_errors_through():
    with lean.suppress(OSError):
        raise FileNotFoundError
    with pytest.raises(KeyError), lean.suppress(OSError):
        raise KeyError
