"""The `[providers.remote]` table."""

from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, SecretStr

from sandyard.sandboxes.providers.base import Provider
from sandyard.sandboxes.providers.remote.protocol import MAX_RECONNECT_SECONDS
from sandyard.sandboxes.settings.server import TemplateName
from sandyard.sandboxes.settings.values import Duration, HostFile

KEY_VARIABLE = "SANDYARD_API_KEY"


def _server_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https", "ws", "wss") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not url.isprintable() or any(character in url for character in " @?#"):
        raise ValueError('must be the address of a server, such as "https://sandyard.example.com", with no key in it')
    return url.rstrip("/")


class RemoteOptions(Provider.Options):
    url: Annotated[str, AfterValidator(_server_url)] | None = None
    api_key: SecretStr | None = None
    template: TemplateName | None = None
    """One of the operator's templates. The default is `base`."""
    ca_file: HostFile | None = None
    """The certificates to trust for the server, as PEM, in place of the system's."""
    allow_insecure: bool = False
    """Whether the key may be sent without TLS to an address other than loopback."""
    reconnect_timeout: Annotated[Duration, Field(le=MAX_RECONNECT_SECONDS)] = 20.0
    """How long both ends wait for a cut connection to be made again."""
