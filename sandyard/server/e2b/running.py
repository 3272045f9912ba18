"""Defines `Running`, the connection to an E2B sandbox between its start and its next pause."""

import posixpath
from collections.abc import Callable
from typing import Any, TypeVar

from sandyard.sandboxes.sandbox import Sandbox
from sandyard.server import policy
from sandyard.server.context import Context
from sandyard.server.e2b.records import DEFAULT_USER, Environment
from sandyard.server.errors import Refusal

T = TypeVar("T")


class Running:
    """A connected sandbox, with E2B's rules for users, paths and variables."""

    def __init__(self, context: Context, box: Sandbox, environment: Environment) -> None:
        self.context, self.box = context, box
        self.env = environment.env
        """The client's variables. They are passed with each call, so that they cannot affect the guest or `setup`."""
        self._is_root = box.config.user == "root"
        self._default_user = environment.user or (None if self._is_root else box.config.user) or DEFAULT_USER
        self._workdir = environment.workdir or box.config.workdir
        self._starts_at_home = self._is_root and not environment.workdir and self._workdir == f"/home/{DEFAULT_USER}"
        template = context.settings.templates.get(environment.base)
        has_own_timeout = template and "timeout" in template.limits.model_fields_set
        self.longest_timeout = policy.time_ceiling(box.config if has_own_timeout else context.config, "timeout")
        self._parts: dict[object, Any] = {}

    def part(self, kind: Callable[["Running"], T]) -> T:
        """Return this connection's one instance of a class, such as its table of processes."""
        if kind not in self._parts:
            self._parts[kind] = kind(self)
        part: T = self._parts[kind]
        return part

    def user(self, name: str | None) -> str | None:
        """Return the `user` argument of a `Sandbox` method, for the user that a request names."""
        if self._is_root:
            return name or self._default_user
        if name and name not in (self._default_user, DEFAULT_USER):  # Older SDKs always send the latter.
            raise Refusal(
                400,
                f"This sandbox cannot act as {name!r:.80}. It has only the user {self._default_user!r}, unless the "
                "server's operator sets server.allow_root",
            )
        return None

    def path(self, path: str | None, user: str | None) -> str:
        """Return the absolute form of a path. `~` is the user's home folder.

        A relative or empty path starts there too, unless the template has chosen a working folder.
        """
        name = (self._is_root and user) or self._default_user
        home = "/root" if name == "root" else f"/home/{name}"
        first, _, rest = (path or "").partition("/")
        start = home if first == "~" or self._starts_at_home else self._workdir
        return posixpath.normpath(posixpath.join(start, rest.lstrip("/") if first == "~" else path or ""))
