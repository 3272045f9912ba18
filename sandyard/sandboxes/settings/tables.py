"""The tables within `Config`: limits, mounts, network access, secrets and builds."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from sandyard.sandboxes.settings.host_patterns import Pattern
from sandyard.sandboxes.settings.section import Section
from sandyard.sandboxes.settings.units import format_size
from sandyard.sandboxes.settings.values import (
    FolderOrUrl,
    HostPath,
    IndexUrl,
    Size,
    Text,
    TextWithoutCredentials,
    TimeLimit,
)

_MIN_MEMORY = 32 << 20
_MAX_PATTERN = 1024


def _exclusion(pattern: str) -> str:
    if not pattern.strip("./") or pattern.startswith("!") or ".." in pattern.split("/") or len(pattern) > _MAX_PATTERN:
        raise ValueError(
            f'{pattern!r:.80} must be a pattern such as "*.log" or "build/cache": at most {_MAX_PATTERN} characters, '
            'with no ".." and no leading "!"'
        )
    return pattern


def _reject_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _shell_name(name: str) -> str:
    # The message omits the name, because the user may have given the secret itself by mistake.
    if not (name.isascii() and name.isidentifier()):
        raise ValueError('must be the name of a variable, such as "MY_TOKEN": letters, digits and "_"')
    return name


def _module_name(name: str) -> str:
    if len(name) > 100 or not all(part.isidentifier() for part in name.split(".")):
        raise ValueError('must be the name of a module, such as "pandas" or "matplotlib.pyplot"')
    return name


ShellName = Annotated[str, AfterValidator(_shell_name)]
ModuleName = Annotated[str, AfterValidator(_module_name)]
NonEmpty = Annotated[Text, Field(min_length=1)]
Requirement = Annotated[TextWithoutCredentials, Field(min_length=1)]


class Limits(Section):
    """The resources that one sandbox may use.

    A size is a number of bytes, or text such as `"512m"`. A duration is a number of seconds, or text such as `"5m"`.
    """

    memory: Size = 1 << 30
    """The memory that all of the sandbox's processes may use together. The minimum is `"32m"`."""

    cpus: Annotated[float, BeforeValidator(_reject_bool), Field(ge=0.01, le=4096)] = 1.0
    """The number of CPUs, which may be a fraction. The minimum is 0.01."""

    pids: Annotated[int, Field(ge=16, le=1 << 22)] = 256
    """The most processes and threads that can exist at once. The minimum is 16."""

    disk: Annotated[Size, Field(ge=1 << 20)] = 1 << 30
    """The space for files outside the mounts. The minimum is `"1m"`."""

    timeout: TimeLimit = 120.0
    """How long each command may run. `math.inf` or `"inf"` means no timeout."""

    output: Size = 1 << 20
    """How much of each command's output is kept. Longer output keeps its start and its end."""

    cpu_time: TimeLimit | None = None
    """How much CPU time each command may use, together with its children. By default there is no limit."""

    @field_validator("memory")
    @classmethod
    def _enough_to_start(cls, memory: int) -> int:
        if memory < _MIN_MEMORY:
            raise ValueError(f'{format_size(memory)} is too little to start. Give "32m" or more, with its unit')
        return memory


class Mount(Section):
    """A folder on the host that is visible inside the sandbox.

    By default the folder is shared. Depending on the provider, it is then either bind-mounted or synced by copying.
    `exclude` and `max_size` do not apply to a bind mount, which always shows the whole folder.
    """

    source: HostPath
    """The folder on the host. If the mount is shared and writable, and the folder does not exist, it is created."""

    read_only: bool = False
    """Whether the sandbox is prevented from changing the host's files."""

    exclude: tuple[Annotated[Text, AfterValidator(_exclusion)], ...] = ()
    """Patterns for paths that are not synced or copied, such as `"*.log"` or `"build/cache"`."""

    max_size: Size = 1 << 30
    """The largest total size that a synced or copied folder may have, in bytes or as text such as `"2g"`."""

    mode: Literal["shared", "copy"] = "shared"
    """With `"copy"`, the sandbox gets a private copy at its start, and the host's folder never changes."""

    def __init__(self, source: str | os.PathLike[str] | None = None, read_only: bool = False, **fields: Any) -> None:
        super().__init__(**{**({} if source is None else {"source": source}), "read_only": read_only, **fields})

    # This `__init__` exists only to accept positional arguments. Tell pydantic not to call it during validation.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    def _at(self, source: str) -> Self:
        """Return a copy of this mount with a different source folder."""
        return self.model_copy(update={"source": Path(source)})

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, given: Any) -> Any:
        return {"source": given} if isinstance(given, str | os.PathLike) else given

    @model_validator(mode="after")
    def _copy_is_writable(self) -> Self:
        if self.mode == "copy" and self.read_only:
            raise ValueError("a copy cannot be read_only, and never changes the host's folder. Remove read_only")
        return self


class Network(Section):
    """The network access of a sandbox. By default it has none. `allow` and `direct` cannot be combined."""

    allow: tuple[Pattern, ...] = ()
    """The hosts that the sandbox may reach through a proxy, such as `"example.com"` or `"*.example.org:8443"`."""

    direct: bool = False
    """Whether the sandbox gets the provider's ordinary network, unfiltered, including private addresses."""

    @model_validator(mode="after")
    def _allow_or_direct(self) -> Self:
        if self.allow and self.direct:
            raise ValueError("allow has no effect when direct = true. Set direct = false, or allow = []")
        return self


class Secret(Section):
    """A credential that commands can use in requests without being able to read it.

    The sandbox gets a placeholder, and the proxy on the host replaces that with the real value in requests to `hosts`.
    This object stores only the name of the variable that contains the value.
    """

    from_env: ShellName
    """The name of the variable that contains the value, in the host's environment or in `.env`."""

    hosts: tuple[Pattern, ...]
    """The hosts that may receive the value. These need not also be listed in `network.allow`."""

    @field_validator("hosts")
    @classmethod
    def _require_hosts(cls, hosts: tuple[str, ...]) -> tuple[str, ...]:
        if not hosts or any(host.partition(":")[0] == "*" for host in hosts):
            raise ValueError('must name the hosts that may receive it, as in ["api.example.com"], and never "*"')
        return hosts


class BuildSettings(Section):
    """How images and packages are built and cached."""

    index: IndexUrl | None = Field(default=None, repr=False)
    """The URL of the index that Python packages come from. By default, the user's uv or pip settings decide."""

    find_links: tuple[FolderOrUrl, ...] = Field(default=(), repr=False)
    """Folders of wheels, or pages that link to wheels. Unless `index` is also set, no index is used with them."""

    cache_size: Size = 20 << 30
    """The size above which the least recently used entries are removed from the cache, unless they are needed."""
