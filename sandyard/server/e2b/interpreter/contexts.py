"""Keeps the list of a sandbox's contexts. Each context is one Python session in the sandbox."""

import asyncio
import uuid
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Annotated, Literal

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from sandyard.sandboxes.errors import SandyardError
from sandyard.sandboxes.session.python.extensions import reset_others
from sandyard.sandboxes.shared.protocol import MAX_PYTHON_SESSIONS
from sandyard.server import errors
from sandyard.server.e2b.running import Running
from sandyard.server.errors import Refusal

Language = Literal["python", "javascript", "bash"]
Folder = Annotated[str, Field(max_length=4096, pattern=r"^[^\x00]*$")]

_PROGRAMS: dict[Language, str | None] = {"python": None, "javascript": "node", "bash": "bash"}
MAX_CONTEXTS = MAX_PYTHON_SESSIONS - len(_PROGRAMS)  # besides each language's default context

# The list is stored in the sandbox, so that it lasts as long as the sessions do: the next server finds both.
_FILE = "/tmp/.e2b-contexts.json"
_SESSION_PREFIX = "e2b-"


class CodeContext(BaseModel):
    id: Annotated[str, Field(pattern=r"^[a-z0-9-]{1,50}$")]
    language: Language
    cwd: Folder

    @property
    def session(self) -> str:
        return _SESSION_PREFIX + self.id


_STORED = TypeAdapter[list[CodeContext]](Annotated[list[CodeContext], Field(max_length=MAX_CONTEXTS)])


class Contexts:
    """The contexts of one running sandbox: a default one for each language, and those that clients have created."""

    def __init__(self, running: Running) -> None:
        self._running, self._box = running, running.box
        home = running.path(None, None)
        self._defaults = {each: CodeContext(id=f"default-{each}", language=each, cwd=home) for each in _PROGRAMS}
        self._created: list[CodeContext] | None = None
        self._installed: set[Language] = {"python"}
        self._changing = asyncio.Lock()
        self._turns = defaultdict[str, asyncio.Lock](asyncio.Lock)

    async def listed(self) -> list[CodeContext]:
        """Return the contexts, oldest first. As at E2B, the default one for bash is not among them."""
        languages: list[Language] = ["python", "javascript"] if await self._has("javascript") else ["python"]
        async with self._loaded() as created:
            return [*(self._defaults[each] for each in languages), *created]

    async def default(self, language: str | None) -> CodeContext:
        return await self.find(self._defaults[await self._checked(language)].id)

    async def find(self, id: str) -> CodeContext:
        async with self._loaded():
            return self._require(self._defaults["python"].id if id == "default" else id)

    async def create(self, language: str | None, cwd: str | None) -> CodeContext:
        folder = self._running.path(cwd, None)
        context = CodeContext(id=str(uuid.uuid4()), language=await self._checked(language), cwd=folder)
        async with self._loaded() as created:
            if len(created) >= MAX_CONTEXTS:
                raise Refusal(429, f"This sandbox has {MAX_CONTEXTS} created contexts, which is the limit. Remove one")
            await self._store([*created, context])
            created.append(context)
        return context

    async def remove(self, context: CodeContext) -> None:
        """End a context's session, and forget the context unless it is a default one."""
        async with self._loaded() as created:
            if context in created:
                created.remove(context)
                self._turns.pop(context.id, None)
                with suppress(OSError):  # A full disk must not prevent this.
                    await self._store(created)
        await self._box.areset_python(context.session)

    @asynccontextmanager
    async def turn(self, context: CodeContext) -> AsyncIterator[None]:
        """Wait until the context's earlier code has finished. Refuse if the context has been removed by then."""
        async with self._turns[self._require(context.id).id]:
            self._require(context.id)
            try:
                yield
            finally:
                if context.id not in self._turns:  # The code may have reached the sandbox after the removal did.
                    with suppress(SandyardError):
                        await self._box.areset_python(context.session)

    def _require(self, id: str) -> CodeContext:
        for context in (*self._defaults.values(), *(self._created or ())):
            if context.id == id:
                return context
        raise Refusal(404, f"Context {id!r:.80} not found")

    async def _checked(self, name: str | None) -> Language:
        name = (name or "python").strip().lower()
        for language, program in _PROGRAMS.items():
            if language == {"js": "javascript"}.get(name, name):
                if not await self._has(language):
                    raise Refusal(400, f"This sandbox cannot run {language}, because {program} is not on its PATH")
                return language
        raise errors.unsupported(f"the language {name!r:.80}. It runs {', '.join(_PROGRAMS)}")

    async def _has(self, language: Language) -> bool:
        if language not in self._installed:
            command = f"command -v {_PROGRAMS[language]}"
            found = await self._box.arun(command, env=self._running.env, user=self._running.user(None))
            if found.exit_code == 0:
                self._installed.add(language)
        return language in self._installed

    @asynccontextmanager
    async def _loaded(self) -> AsyncIterator[list[CodeContext]]:
        """Lock and yield the created contexts. The first use reads them, and ends the sessions that are not listed."""
        async with self._changing:
            if self._created is None:
                created = []
                with suppress(OSError, ValidationError):  # The sandbox's code can delete or change the file.
                    stored = await self._box.aread_bytes(_FILE, max_size="1m", user=self._running.user(None))
                    created = _STORED.validate_json(stored)
                kept = [each.session for each in (*self._defaults.values(), *created)]
                await reset_others(self._box, _SESSION_PREFIX, kept)
                self._created = created
            yield self._created

    async def _store(self, created: list[CodeContext]) -> None:
        await self._box.awrite_bytes(_FILE, _STORED.dump_json(created), user=self._running.user(None))
