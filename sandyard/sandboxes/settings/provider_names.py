"""Maps the names of providers to their classes. A class is imported only when it is needed."""

import functools
import pkgutil

from pydantic import BaseModel

from sandyard.sandboxes.errors import ConfigError, ProviderError
from sandyard.sandboxes.settings.section import suggest

# The providers that `provider = "auto"` tries, in order. They need no account, and a sandbox on them costs nothing.
AUTO_PROVIDERS = ("local", "docker")
AUTO_PROVIDERS_FOR_IMAGES = ("docker", "local")
UNPACKS_IMAGES = "local"  # This provider alone reads images from the host's files, and unpacks them into the cache.
USES_SERVER = "remote"  # This provider boots no guest, and has a Sandyard server do that.

# An `image` that starts with one of these is a folder or a file on the host.
IMAGE_FILE_PREFIXES = ("oci:", "docker-archive:")

_ENTRY_POINT_GROUP = "sandyard.providers"

_BASE_CLASS = "sandyard.sandboxes.providers:Provider"
_BUILT_IN = {
    "local": "sandyard.sandboxes.providers.local:LocalProvider",
    "docker": "sandyard.sandboxes.providers.docker:DockerProvider",
    "kubernetes": "sandyard.sandboxes.providers.kubernetes:KubernetesProvider",
    "e2b": "sandyard.sandboxes.providers.e2b:E2BProvider",
    "modal": "sandyard.sandboxes.providers.modal:ModalProvider",
    "daytona": "sandyard.sandboxes.providers.daytona:DaytonaProvider",
    "remote": "sandyard.sandboxes.providers.remote:RemoteProvider",
}
NEED_IMAGE_NAMES = frozenset(_BUILT_IN) - {UNPACKS_IMAGES}


def provider_names() -> list[str]:
    """Return the names of the built-in providers, followed by those that installed packages add."""
    return list(_BUILT_IN | _third_party())


def require_provider(spelling: str, *others: str) -> str:
    """Return a provider's name in lower case. Raise `ConfigError` unless it is registered or is one of `others`."""
    name = spelling.strip().lower()
    if name not in (*others, *_BUILT_IN) and name not in _third_party():
        raise ConfigError(f"there is no provider {spelling!r}. {suggest(name, [*others, *provider_names()])}")
    return name


def import_provider(name: str) -> type:
    """Import the class registered under `name`. Raise `ProviderError` if that fails, or it is not a `Provider`."""
    name = require_provider(name)
    return _import(name, _BUILT_IN.get(name) or _third_party()[name])


@functools.cache
def _import(name: str, target: str) -> type:
    try:
        found = pkgutil.resolve_name(target)
    except (ImportError, AttributeError) as error:
        raise ProviderError(f"The {name} provider cannot be loaded: {error}. Install its package again") from error
    if not (isinstance(found, type) and issubclass(found, pkgutil.resolve_name(_BASE_CLASS))):
        raise ProviderError(f"The {name} provider, {target}, is not a subclass of Provider")
    return found


def options_model(name: str) -> type[BaseModel]:
    """Return the model of a provider's `[providers.NAME]` table."""
    model: type[BaseModel] = import_provider(name).Options  # type: ignore[attr-defined]
    return model


def _third_party() -> dict[str, str]:
    from importlib.metadata import entry_points

    return {entry.name.lower(): entry.value for entry in entry_points(group=_ENTRY_POINT_GROUP)}
