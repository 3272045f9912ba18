"""Fixtures of the unit tests."""

import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest


@pytest.fixture
def peak_memory() -> Iterator[Callable[[], int]]:
    """Tells the most that Python has held since the test began, in MiB."""
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1] >> 20
    tracemalloc.stop()


@pytest.fixture
def project(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    """An empty current folder."""
    folder = tmp_path.resolve() / "project"
    folder.mkdir()
    monkeypatch.chdir(folder)
    return folder
