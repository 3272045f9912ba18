"""Builds images with the daemon, and records each as a cache entry whose files stay in Docker's store."""

import functools
import os
import re
import shutil
import subprocess
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from docker.errors import APIError, NotFound

from sandyard.sandboxes.cache import entries
from sandyard.sandboxes.cache.build import Build
from sandyard.sandboxes.cache.holder import CacheHolder
from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.errors import ProviderError, ProviderUnavailableError
from sandyard.sandboxes.images.builder import Builder, Image
from sandyard.sandboxes.images.recipe import Recipe
from sandyard.sandboxes.providers.docker import images
from sandyard.sandboxes.providers.docker.engine import Engine
from sandyard.sandboxes.providers.docker.legacy_builder import LegacyBuild
from sandyard.sandboxes.settings.provider_names import IMAGE_FILE_PREFIXES
from sandyard.sandboxes.state import store

REPOSITORY = "localhost/sandyard-build"  # With this host, the name can never be pulled from a public registry.
LABEL = "sandyard.build"

_SYNTAX_DIRECTIVE = re.compile(r"\A((?:#.*\n)*?)#\s*syntax\s*=.*\n", re.IGNORECASE)
_GET_NEWER_DOCKER = "A here-document needs Docker 23 or later."
_BOOKKEEPING = re.compile(r"^#\d+ (building with|\[internal\]|transferring|DONE|CACHED).*\n", re.MULTILINE)
_FAILED_STEP = re.compile(r"^ > \[[^\]]*\] (.*):$", re.MULTILINE)


class DockerBuilder(Builder):
    def __init__(self, engine: Engine, options: Any, cache: CacheHolder) -> None:
        self._engine, self._options, self._cache = engine, options, cache
        self.descriptions: dict[str, dict[str, Any]] = {}
        """The daemon's description of each image that was returned, by its digest."""

    async def find(self, name: str) -> Image:
        if name.startswith(IMAGE_FILE_PREFIXES):  # With provider = "auto", this error makes the start try `local`.
            raise ProviderUnavailableError(f'dockerfile: Docker cannot read {name}. Use provider = "local"')
        cancelled = threading.Event()
        found = await background.in_thread(
            lambda: images.provide(self._engine, name, self._options.pull, cancelled), cancelled.set
        )
        return self._noted(name, found)

    async def built(self, recipe: Recipe, bases: Mapping[str, Image]) -> Image:
        found: dict[str, Any] | None = None

        def identify() -> tuple[str, str]:
            digests = {name: base.digest for name, base in bases.items()}
            id = recipe.entry_id(digests, "docker", self._engine.location())
            return id, tag_of(entries.folder(id))

        async def exists() -> bool:
            nonlocal found
            found = await self._engine.call(lambda: images.inspect(self._engine, name))
            return bool(found)

        id, tag = await background.in_thread(identify)
        name = f"{REPOSITORY}:{tag}"
        fill = functools.partial(self._fill, recipe, bases, tag)
        await self._cache.provide(id, recipe.label, fill, provider="docker", is_intact=exists)
        return self._noted(name, found or await self._inspect(name))

    def _noted(self, name: str, description: dict[str, Any]) -> Image:
        self.descriptions[description["Id"]] = description
        config = description.get("Config") or {}
        return Image(name, description["Id"], config.get("User") or "", config.get("OnBuild") or ())

    async def _inspect(self, name: str) -> dict[str, Any]:
        return await self._engine.call(lambda: images.provide(self._engine, name, False, threading.Event()))

    async def _fill(self, recipe: Recipe, bases: Mapping[str, Image], tag: str, build: Build) -> None:
        name, context = f"{REPOSITORY}:{tag}", build.folder / "context"
        names = {key: base.name for key, base in bases.items()}
        try:
            await background.in_thread(lambda: recipe.write_context(context))
            if docker := await background.in_thread(self._find_buildkit):
                await self._run_buildkit(docker, recipe, recipe.dockerfile.rewritten(names), name, build)
            else:
                # The label marks the images of unfinished steps and of earlier stages, so that they can be removed.
                text = recipe.dockerfile.rewritten(names, f"LABEL {LABEL}={tag}")
                legacy = LegacyBuild(self._engine, recipe, build.report)
                run = functools.partial(legacy.run, text, context, name, self._options.build_network)
                await background.in_thread(run, legacy.cancel)
            await background.in_thread(lambda: entries.delete_tree(context))
            image = await self._inspect(name)
            await self._engine.call(lambda: _remove_unnamed(self._engine, tag))
        except BaseException:
            await background.in_thread(lambda: _discard(self._engine, tag))
            raise
        below = (self.descriptions[base.digest] for base in bases.values())
        shared = [base["Size"] for base in below if _layers(image)[: len(_layers(base))] == _layers(base)]
        build.size_elsewhere = max(image["Size"] - max(shared, default=0), 0)

    def _find_buildkit(self) -> str | None:
        """Return the `docker` program if it can build with BuildKit, which the SDK cannot."""
        docker = shutil.which("docker")
        if not docker or self._engine.is_podman or os.environ.get("DOCKER_BUILDKIT", "").lower() in ("0", "false"):
            return None
        asked = subprocess.run([docker, "buildx", "version"], capture_output=True, stdin=subprocess.DEVNULL)
        return docker if asked.returncode == 0 else None

    async def _run_buildkit(self, docker: str, recipe: Recipe, text: str, name: str, build: Build) -> None:
        def write() -> None:
            # BuildKit would pull the parser that a `syntax` line names.
            own_text = text if self._options.pull else _SYNTAX_DIRECTIVE.sub(r"\1", text)
            (build.folder / "Dockerfile").write_text(own_text, "utf-8")
            (build.folder / "Dockerfile.dockerignore").write_text("# The context has been filtered already.\n")

        await background.in_thread(write)
        command = [docker, "build", "--progress=plain", "--load", f"--tag={name}", "--file=Dockerfile"]
        command += [f"--network={self._options.build_network}"] if self._options.build_network else []
        command += [] if recipe.context else ["--no-cache"]  # Removing the entry must give newer system packages.
        # A builder other than the daemon's own would not see the daemon's images.
        env = {key: value for key, value in os.environ.items() if key != "BUILDX_BUILDER"}
        env |= {"BUILDX_NO_DEFAULT_ATTESTATIONS": "1", "BUILDX_GIT_INFO": "0"}
        finished = await build.run([*command, "context"], env=env, cwd=build.folder)
        if finished.exit_code:
            step = _FAILED_STEP.search(finished.output)
            is_too_old = recipe.dockerfile.first_here_document and "unknown instruction" in finished.output
            output = _BOOKKEEPING.sub("", finished.output)
            raise recipe.failure(step[1] if step else None, output, _GET_NEWER_DOCKER if is_too_old else "")


def remove(engine: Engine, folder: Path) -> None:
    """Remove the image of the cache entry in `folder`, and the layers that only it needed."""
    _remove_tagged(engine, tag_of(folder))


def _remove_tagged(engine: Engine, tag: str) -> None:
    if image := images.inspect(engine, name := f"{REPOSITORY}:{tag}"):
        with engine.translated(f"remove the image {name}"), suppress(NotFound):
            engine.api.remove_image(name, force=True, noprune=True)
        _remove_with_parents(engine, image.get("Parent", ""))
    _remove_unnamed(engine, tag)


def tag_of(folder: Path) -> str:
    """Return the tag of an entry's image. Caches that share a daemon get different tags, so each can remove its own."""
    return store.digest(os.path.realpath(folder))


def _layers(description: dict[str, Any]) -> list[str]:
    return description["RootFS"].get("Layers") or []


def _discard(engine: Engine, tag: str) -> None:
    with suppress(ProviderError):  # The error that ended the build says more.
        _remove_tagged(engine, tag)


def _remove_unnamed(engine: Engine, tag: str) -> None:
    with engine.translated("list images"):
        found = engine.api.images(quiet=True, filters={"label": f"{LABEL}={tag}", "dangling": True})
    for id in found:
        _remove_with_parents(engine, id)


def _remove_with_parents(engine: Engine, id: str) -> None:
    """Remove an image and its parents, up to one that Sandyard did not build, that has a name, or that is in use.

    Docker's own pruning would go on to remove a user's base image that has no name.
    """
    while id and (image := images.inspect(engine, id)):
        if image.get("RepoTags") or LABEL not in ((image.get("Config") or {}).get("Labels") or {}):
            return
        with engine.translated("remove an image"):
            try:
                engine.api.remove_image(id, noprune=True)
            except APIError:
                return
        id = image.get("Parent", "")
