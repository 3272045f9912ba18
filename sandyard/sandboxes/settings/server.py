"""The `[server]` table. It is defined here so that any program can read it without importing the server."""

from typing import Annotated

from pydantic import Field, PositiveInt, StringConstraints

from sandyard.sandboxes.settings.section import Section
from sandyard.sandboxes.settings.tables import Limits, ModuleName, NonEmpty, Requirement
from sandyard.sandboxes.settings.values import Duration, HostFile, Image, SandboxPath, Size, Text, Variables

TemplateName = Annotated[str, StringConstraints(to_lower=True, pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$")]
_Domain = Annotated[str, StringConstraints(to_lower=True, pattern=r"^[A-Za-z0-9][A-Za-z0-9.-]*(:[0-9]{1,5})?$")]


class ServerTemplate(Section):
    """A `[server.templates.NAME]` table: an environment that clients can ask for by name.

    Each key that is given overrides the setting of the same name.
    """

    image: Image | None = None
    dockerfile: HostFile | None = None
    system_packages: tuple[NonEmpty, ...] = ()
    packages: tuple[Requirement, ...] = ()
    requirements: HostFile | None = None
    preload: tuple[ModuleName, ...] = ()
    user: NonEmpty | None = None
    setup: tuple[Text, ...] = ()
    env: Variables = Field(default_factory=dict, repr=False)
    workdir: SandboxPath | None = None
    limits: Limits = Limits()


class ServerSettings(Section):
    """The settings of `sandyard serve`."""

    domain: _Domain | None = None
    """The domain whose subdomains lead to the sandboxes' ports. The default is `localhost`, with the server's port."""

    allow_root: bool = False
    """Whether clients may run commands as root."""

    allow_images: tuple[NonEmpty, ...] = ()
    """Patterns for the images that clients may name, such as `"python:*"`."""

    allow_builds: bool = False
    """Whether clients may build templates, in a sandbox that starts as root. It needs `allow_root` too."""

    allow_public_traffic: bool = False
    """Whether a sandbox's ports may be reached without its token."""

    max_ttl: Duration = 86400.0
    """The longest lifetime that a client may ask for."""

    max_sandboxes: PositiveInt = 500
    """How many sandboxes may run at once."""

    sandboxes_per_key: PositiveInt = 100
    """How many sandboxes each key may run at once."""

    snapshots_per_key: PositiveInt = 100
    """How many snapshots, built templates and paused sandboxes each key may keep, together."""

    max_connections: PositiveInt = 4096
    """How many connections may be open at once."""

    requests_per_key: PositiveInt = 1024
    """How many requests each key and its sandboxes may have in progress, including streams."""

    max_body: Size = 16 << 20
    """The largest body of a request. An upload is streamed, and is limited by the sandbox's disk instead."""

    drain_timeout: Duration = 30.0
    """How long requests may take to finish once the server has been told to stop."""

    templates: dict[TemplateName, ServerTemplate] = Field(default_factory=dict)
    """Named environments. `base` and `code-interpreter-v1` exist even if they are not listed."""
