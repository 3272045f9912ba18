"""Sandyard uses no private name of another package, and code outside `sandboxes/` never uses a sandbox's session."""

import ast
import functools
import importlib
import inspect
import re
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import sandyard

PACKAGE = Path(sandyard.__file__).parent
# These run in the sandbox, on the standard library alone.
GUEST = ("sandboxes/guest/", "sandboxes/shared/", "/program/", "/programs/")
# The standard library documents these, or its type stubs need them.
STANDARD = {"_exit", "_replace", "_asdict", "_Pointer"}
NOT_INSTALLED = ("deepagents_code", "harbor", "inspect_ai", "pydantic_ai")  # in the environment of these tests
ALLOWED = {
    # Harbor's base class gives these to its subclasses, and its own environments use them.
    "adapters/harbor.py": {
        *("_cpu_resource_mode", "_memory_resource_mode", "_effective_cpus", "_effective_memory_mb"),
        *("_effective_storage_mb", "_host_mounts", "_mount_targets", "_merge_env", "_startup_env", "_resolve_user"),
        *("_network_is_public", "_upload_environment_dir_after_start"),
    },
    # langchain-quickjs has no public way to tell which tools its scripts can call.
    "agent/interpreter.py": {"_ptc", "_subagents"},
    # deepagents has no public way to change the request for a summary.
    "agent/middleware/context_window.py": {"_create_summary", "_acreate_summary"},
    # LangChain documents these as the methods that a subclass must write.
    "agent/tools/mcp.py": {"_run", "_arun"},
    "testing/_agent.py": {"_generate", "_llm_type"},
    # The Kubernetes client documents this argument.
    "sandboxes/providers/kubernetes/cluster.py": {"_request_timeout"},
    # deepagents has no public way to tell which calls a permission with the mode "interrupt" covers.
    "agent/middleware/approvals.py": {"_fs_interrupt", "_build_interrupt_on_from_permissions"},
    # This belongs to the standard library's `SocketIO`, and the code has a fallback.
    "sandboxes/providers/docker/attachment.py": {"_sock"},
}


def uses_of_session(path):
    """Return the lines on which a file uses the `_session` attribute of any object other than `self`."""
    return [
        f"{path.relative_to(PACKAGE)}:{node.lineno}"
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Attribute) and node.attr == "_session" and ast.unparse(node.value) != "self"
    ]


def test_only_sandboxes_uses_a_sandboxs_session():
    uses = [use for path in PACKAGE.rglob("*.py") for use in uses_of_session(path)]
    assert any(use.startswith("sandboxes/internal.py") for use in uses)
    assert [use for use in uses if not use.startswith("sandboxes/")] == []


def is_private(name):
    return name.startswith("_") and not name.endswith("_")


def is_foreign(module):
    return module.partition(".")[0] not in {"sandyard", *sys.stdlib_module_names}


def defined_names(tree):
    """Return the names of the functions, classes, variables and attributes of `self` that a syntax tree defines."""
    names = set()
    for node in ast.walk(tree):
        match node:
            case (
                ast.FunctionDef(name=name)
                | ast.AsyncFunctionDef(name=name)
                | ast.ClassDef(name=name)
                | ast.arg(arg=name)
                | ast.Name(id=name, ctx=ast.Store())
                | ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store())
            ):
                names.add(name)
    return names


def used_names(tree):
    """Return the names that a syntax tree uses as an attribute or a keyword, or passes to `getattr` and the like."""
    names = set()
    for node in ast.walk(tree):
        match node:
            case (
                ast.Attribute(attr=name)
                | ast.keyword(arg=str(name))
                | ast.Call(ast.Name(id="getattr" | "hasattr" | "setattr"), [_, ast.Constant(str(name)), *_])
            ):
                names.add(name)
    return names


def foreign_imports(tree):
    """Return the dotted path of everything that a syntax tree imports from other packages."""
    paths = []
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                paths += [alias.name for alias in names]
            case ast.ImportFrom(module, names):
                paths += [f"{module}.{alias.name}" for alias in names]
            case ast.Call(ast.Attribute(attr="import_module"), [ast.Constant(str(module))]):
                paths.append(module)
    return list(filter(is_foreign, paths))


@functools.cache
def members_of(cls):
    """Return the names of a class's own methods, and of the attributes that they set."""
    with suppress(OSError, TypeError):  # Some classes have no source.
        return {*vars(cls), *re.findall(r"\bself\.(\w+)", inspect.getsource(cls))}
    return set(vars(cls))


def names_on_other_objects(tree):
    """Return the attributes of objects other than `self`, and every name in a subclass of another package's class."""
    imported = {name for path in foreign_imports(tree) for name in path.split(".")}
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            names.add(node.attr)
        elif isinstance(node, ast.ClassDef) and imported & set(
            re.findall(r"\w+", " ".join(map(ast.unparse, node.bases)))
        ):
            names |= defined_names(node) | used_names(node)
    return names


def members_of_imported_classes(tree):
    """Return the members of other packages' classes that a syntax tree imports by name or inherits from."""
    imported = foreign_imports(tree)
    bases = [ast.unparse(base) for node in ast.walk(tree) if isinstance(node, ast.ClassDef) for base in node.bases]
    members = set()
    for path in [*imported, *(base for base in bases if base.partition(".")[0] in imported)]:
        module, _, name = path.rpartition(".")
        if name[0].isupper() and not module.startswith(NOT_INSTALLED):
            for cls in getattr(getattr(importlib.import_module(module), name), "__mro__", ()):
                members |= members_of(cls) if is_foreign(cls.__module__) else set()
    return members


def private_names_of_others(tree, ours):
    """Return other packages' private names that a syntax tree uses. `ours` holds every name that Sandyard defines."""
    found = {part for path in foreign_imports(tree) for part in path.split(".") if is_private(part)}
    found |= set(filter(is_private, used_names(tree))) - ours - STANDARD
    # A name that Sandyard defines may also override a member of another package's class, or be spelled like one.
    if suspects := set(filter(is_private, names_on_other_objects(tree))):
        found |= suspects & members_of_imported_classes(tree)
    return found


def test_no_private_name_of_another_package_is_used_but_those_listed():
    trees = {path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_bytes()) for path in PACKAGE.rglob("*.py")}
    on_host = {path: tree for path, tree in trees.items() if not any(folder in path for folder in GUEST)}
    ours = set().union(*map(defined_names, on_host.values()))
    assert {path: names for path, tree in on_host.items() if (names := private_names_of_others(tree, ours))} == ALLOWED


@pytest.mark.parametrize(
    "code",
    [
        "from other._hidden import thing",
        "from other import _hidden",
        "importlib.import_module('other._hidden')",
        "other.thing._hidden = 1",
        "getattr(other, '_hidden', None)",
        "other.Thing(_hidden=1)",
        "from other import Thing\nclass Mine(Thing):\n    def _hidden(self): ...",
        "import other\nclass Mine(other.Thing):\n    def _hidden(self): ...",
        "from other import Thing\ndef _hidden(thing: Thing): return thing._hidden()",
    ],
)
def test_each_way_to_use_a_private_name_is_found(code, monkeypatch):
    other = type(sys)("other")
    other.Thing = type("Thing", (), {"__module__": "other", "_hidden": None})
    monkeypatch.setitem(sys.modules, "other", other)
    tree = ast.parse(code)
    assert private_names_of_others(tree, defined_names(tree)) == {"_hidden"}
