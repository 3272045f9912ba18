"""Shared code asks a provider what it can do, and never checks which provider it is."""

import ast
from pathlib import Path

import pytest

import sandyard
from sandyard.sandboxes.settings.provider_names import provider_names

PACKAGE = Path(sandyard.__file__).parent
NAMES = provider_names()
EXEMPT = ["testing", "sandboxes/settings/provider_names.py", *(f"sandboxes/providers/{name}" for name in NAMES)]
# In these, the words name the server's protocols and a kind of sub-agent. The adapters can use only public names.
EXEMPT += ["server/activity.py", "agent/graph.py", "adapters"]


def name_checks(source):
    """Return the lines that compare with a provider's name, choose one, or put one in a collection."""
    lines = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare | ast.MatchValue | ast.IfExp | ast.Tuple | ast.List | ast.Set | ast.Dict):
            children = ast.iter_child_nodes(node)
            lines |= {child.lineno for child in children if isinstance(child, ast.Constant) and child.value in NAMES}
    return sorted(lines)


def test_shared_code_does_not_check_a_providers_name():
    files = [path for path in PACKAGE.rglob("*.py") if not any(path.is_relative_to(PACKAGE / each) for each in EXEMPT)]
    assert PACKAGE / "sandboxes/providers/registry.py" in files
    assert [f"{path}:{line}" for path in files for line in name_checks(path.read_bytes())] == []


@pytest.mark.parametrize(
    "source",
    [
        "box.provider == 'local'",
        "name not in ('auto', 'docker')",
        "LOGINS = {'modal': '~/.modal.toml'}",
        "'docker' if image else name",
        "match name:\n    case 'kubernetes': pass",
    ],
)
def test_each_form_of_check_is_found(source):
    assert name_checks(source)
