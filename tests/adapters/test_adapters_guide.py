"""Runs the Python examples of the guide to other frameworks, each with a scripted model."""

import re
from pathlib import Path

import inspect_task
import pytest
from inspect_ai.model import get_model
from pydantic_ai import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

pytestmark = pytest.mark.local

GUIDE = Path(__file__).parents[2] / "docs/guides/other-frameworks.md"


def inspect_model():
    def reply(messages, *_):
        last = messages[-1]
        return inspect_task.reply([last if last.role == "tool" else last.model_copy(update={"content": "uname"})])

    return get_model(inspect_task.MODEL, custom_outputs=reply)


def pydantic_model():
    def reply(messages, _):
        call = ToolCallPart("run_command", {"command": "uname"})
        return ModelResponse([call if len(messages) == 1 else TextPart(str(messages[-1].parts[-1].content))])

    return FunctionModel(reply)


@pytest.mark.parametrize(
    ("code", "model"),
    list(zip(re.findall("(?s)```python\n(.*?)```", GUIDE.read_text()), (inspect_model, pydantic_model), strict=True)),
    ids=["inspect", "pydantic-ai"],
)
def test_example_prints_what_it_shows(code, model, project, monkeypatch):
    monkeypatch.setenv("SANDYARD_PROVIDER", "local")
    monkeypatch.setenv("INSPECT_DISPLAY", "none")
    monkeypatch.setenv("XDG_DATA_HOME", str(project.parent / "data"))
    printed = []
    exec(code, {"model": model(), "print": lambda value: printed.append(str(value))})
    assert printed == re.findall(r"print\(.*  # (.*)", code)
