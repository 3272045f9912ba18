"""The public names and signatures are those in `public_interface.txt`. Run this file to write that anew.

A line that is added there is a promise, and one that goes may break someone's program.
"""

import dataclasses
import importlib
import inspect
import typing
from abc import ABC
from pathlib import Path

from pydantic import BaseModel

from sandyard import Config, Process, Sandbox, Snapshot
from sandyard.agent.server import make_graph
from sandyard.backends.composite import SandyardBackend
from sandyard.sandboxes.providers.registry import provider_class

PINNED = Path(__file__).with_name("public_interface.txt")
MODULES = ["", ".backends", ".agent", ".sandboxes.providers", ".sandboxes.providers.cloud", ".testing"]
PROVIDERS = ["local", "docker", "kubernetes", "e2b", "modal", "daytona", "remote"]
MADE_BY_US = (Sandbox, Process, Snapshot, SandyardBackend)
PROTOCOLS = ("__enter__", "__aenter__", "__iter__", "__aiter__")
PYDANTICS_OWN = ("model_config", "model_post_init")


def is_ours(value):
    return getattr(value, "__module__", "").startswith("sandyard.")


def signature(function):
    """Without annotations, which each Python prints in its own way."""
    found = inspect.signature(function, follow_wrapped=True)
    public = [each for name, each in found.parameters.items() if name != "self" and not name.startswith("_")]
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in public]))


def visible_bases(kind, public):
    for base in kind.__bases__:
        if is_ours(base) and base not in public:
            yield from visible_bases(base, public)
        elif base not in (object, ABC, BaseModel):
            yield base.__name__


def members(kind, public):
    """Its own, and those that it has from our private bases."""
    inherited = {each for base in kind.__mro__[1:] if base in public for each in base.__mro__}
    owners = [each for each in kind.__mro__ if is_ours(each) and each not in inherited]
    names = {name for owner in owners for name in (*vars(owner), *inspect.get_annotations(owner))}
    for name in sorted(names - set(PYDANTICS_OWN)):
        if name in PROTOCOLS or not name.startswith("_"):
            member = getattr(kind, name, None)
            is_method = inspect.isfunction(member) or inspect.ismethod(member)
            must = " (abstract)" if getattr(member, "__isabstractmethod__", False) else ""
            yield f"    {name}{signature(member) if is_method else ''}{must}"


def describe(name, value, public):
    if not (inspect.isclass(value) and is_ours(value)):
        yield name + (signature(value) if inspect.isfunction(value) else "")
        return
    is_built = value not in MADE_BY_US and (is_ours(value.__init__) or dataclasses.is_dataclass(value))
    bases = dict.fromkeys(visible_bases(value, public))
    yield f"class {name}{signature(value.__init__) if is_built else ''}{' < ' * bool(bases)}{', '.join(bases)}"
    if not value.__module__.startswith("sandyard.testing."):  # Cases come and go.
        yield from members(value, public)


def keys(table, prefix=""):
    for name, field in table.model_fields.items():
        kinds = (field.annotation, *typing.get_args(field.annotation))
        inner = [kind for kind in kinds if isinstance(kind, type(BaseModel))]
        each = "" if inner == [field.annotation] else "*."
        yield from keys(inner[0], f"{prefix}{name}.{each}") if inner else [prefix + name]


def interface():
    modules = [importlib.import_module(f"sandyard{suffix}") for suffix in MODULES]
    public = [getattr(module, name) for module in modules for name in module.__all__]
    for module in modules:
        yield f"\n# {module.__name__}\n"
        for name in sorted(module.__all__):
            yield from describe(name, getattr(module, name), public)
    yield "\n# What create_backend returns\n"
    yield from describe("SandyardBackend", SandyardBackend, public)
    yield "\n# What langgraph.json names\n"
    yield from describe(f"{make_graph.__module__}:make_graph", make_graph, public)
    yield "\n# The keys of the configuration\n"
    yield from sorted(keys(Config))
    for provider in PROVIDERS:
        yield from sorted(keys(provider_class(provider).Options, f"providers.{provider}."))


def as_text():
    return "\n".join(interface()).lstrip() + "\n"


def test_the_public_interface_is_the_pinned_one():
    assert as_text().splitlines() == PINNED.read_text().splitlines(), f"If that is meant, run: python {__file__}"


if __name__ == "__main__":
    PINNED.write_text(as_text())
