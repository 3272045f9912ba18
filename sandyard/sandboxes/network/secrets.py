"""Keeps the values of secrets on the host, and substitutes them for their placeholders in request headers."""

import base64
import functools
import re
import ssl
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import certifi
from pydantic import PrivateAttr

from sandyard.sandboxes.errors import ConfigError
from sandyard.sandboxes.network.certificates import Authority
from sandyard.sandboxes.network.http_relay import Headers
from sandyard.sandboxes.settings.config import Config, Secret
from sandyard.sandboxes.settings.host_patterns import HostPattern, Hosts
from sandyard.sandboxes.settings.sources import read_variable
from sandyard.sandboxes.shared import protocol
from sandyard.sandboxes.state import store

MAX_VALUE = 16 << 10
MAX_USES = 16  # Substitutions per secret and request. Without a limit, repeated placeholders could make a request huge.
_HTTP, _HTTPS = 80, 443
_KEPT_CERTIFICATES = 64
_PROXY_VARIABLES = {"http_proxy", "https_proxy", "all_proxy", "no_proxy"}
# A secret cannot use these names. Its placeholder would be overwritten, or would break the shell, the dynamic loader or
# Python.
_RESERVED_VARIABLES = {
    *("PATH", "HOME", "USER", "PWD", "SHELL", "TMPDIR", "IFS", "ENV", "BASH_ENV", "LD_LIBRARY_PATH", "LD_PRELOAD"),
    *("PYTHONHOME", "PYTHONPATH", "PYTHONUNBUFFERED", "PIP_BREAK_SYSTEM_PACKAGES", "UV_COMPILE_BYTECODE"),
    *protocol.CA_VARIABLES,
}
_USUAL_NAME = re.compile(r"[A-Z0-9_]{1,64}|[a-z_]{1,32}")
_BASIC = re.compile(rb"(basic +)((?:[a-z0-9+/]{4})*(?:[a-z0-9+/]{2}==|[a-z0-9+/]{3}=)?)", re.IGNORECASE)


def placeholder(name: str) -> str:
    """Return the text that a sandbox sees instead of a secret's value.

    Snapshots and cached setups contain this text, so it must be the same in every sandbox and every release.
    """
    return f"sandyard-{name}-{store.digest('secret', name)}"


class ClientSecret(Secret):
    """A secret whose value a server's client has sent. No variable is read for it, and the value is never stored."""

    _value: str = PrivateAttr("")

    @classmethod
    def of(cls, value: str, hosts: Sequence[str]) -> Self:
        secret = cls(from_env="VALUE_FROM_A_REMOTE_CLIENT", hosts=tuple(hosts))
        secret._value = value
        return secret


@dataclass(frozen=True)
class _LoadedSecret:
    """A secret's value, and the hosts that may receive it with TLS and without."""

    placeholder: bytes
    value: bytes = field(repr=False)
    over_tls: Hosts
    in_the_clear: Hosts


class SecretInjector:
    """Holds one sandbox's secrets, and inserts them into requests as the proxy's `Interceptor`.

    Raises `ConfigError` if a secret is missing or cannot be sent in a header. The message never shows a value. When
    attaching to a running sandbox, pass the `Authority.dump` of the CA that it trusts as `authority`.
    """

    def __init__(self, config: Config, authority: str | None = None) -> None:
        _require_usable(config)
        self._secrets = {name: _load(name, secret) for name, secret in config.secrets.items()}
        self._own = [name for name, secret in config.secrets.items() if not isinstance(secret, ClientSecret)]
        hosts = (HostPattern.parse(host).host for secret in config.secrets.values() for host in secret.hosts)
        self.authority = Authority.load(authority) if authority else Authority.create(hosts)
        self._as_server = functools.lru_cache(_KEPT_CERTIFICATES)(self.authority.server_context)
        self._spare_roots = certifi.contents()

    @property
    def values(self) -> list[str]:
        """Return the values for the audit log to hide. A client's are left out, since it could hide commands so."""
        return [self._secrets[name].value.decode() for name in self._own]

    @property
    def by_name(self) -> dict[str, str]:
        return {name: self._secrets[name].value.decode() for name in self._own}

    @property
    def placeholders(self) -> dict[str, str]:
        """Return the variables for the guest's settings. A server adds a client's to that client's commands."""
        return {name: placeholder(name) for name in self._own}

    @property
    def trust(self) -> dict[str, str]:
        """Return the certificates that the guest adds to the sandbox's CA bundle."""
        return {"authority": self.authority.certificate, "spare_roots": self._spare_roots}

    def tls_for(self, host: str, port: int) -> tuple[ssl.SSLContext, ssl.SSLContext] | None:
        """Return the TLS contexts for a host that receives a secret, or `None` for any other host.

        Port 80 is never intercepted, because some clients use CONNECT for plain HTTP too.
        """
        if port == _HTTP or not any(loaded.over_tls.admits(host, port) for loaded in self._secrets.values()):
            return None
        return self._as_server(host), self._as_client

    def rewrite(self, host: str, port: int, is_tls: bool, headers: Headers) -> Headers:
        """Replace the placeholders in the headers with the secrets' values.

        A placeholder is left unchanged if its secret may not go to this host, or may not go there unencrypted.
        """
        applicable = [
            loaded
            for loaded in self._secrets.values()
            if (loaded.over_tls if is_tls else loaded.in_the_clear).admits(host, port)
        ]
        if not applicable:
            return headers
        substitution = _Substitution({loaded.placeholder: loaded.value for loaded in applicable})
        return [(name, substitution.in_header(name.lower(), text)) for name, text in headers]

    @functools.cached_property
    def _as_client(self) -> ssl.SSLContext:
        context = ssl.create_default_context()
        context.set_alpn_protocols(["http/1.1"])
        return context


class _Substitution:
    """Replaces the placeholders in one request's headers, at most `MAX_USES` times for each secret."""

    def __init__(self, values: dict[bytes, bytes]) -> None:
        self._values, self._uses_left = values, dict.fromkeys(values, MAX_USES)
        self._placeholders = re.compile(b"|".join(map(re.escape, values)))

    def in_header(self, name: bytes, text: bytes) -> bytes:
        if name == b"host":
            return text
        if name == b"authorization" and (basic := _BASIC.fullmatch(text)):
            return basic[1] + base64.b64encode(self._in_text(base64.b64decode(basic[2])))
        return self._in_text(text)

    def _in_text(self, text: bytes) -> bytes:
        return self._placeholders.sub(self._value_for, text)

    def _value_for(self, found: re.Match[bytes]) -> bytes:
        self._uses_left[found[0]] -= 1
        return self._values[found[0]] if self._uses_left[found[0]] >= 0 else found[0]


def _require_usable(config: Config) -> None:
    # On `local`, the proxy would then listen on the host's loopback, where every user could reach it.
    if config.network.direct:
        raise ConfigError('secrets: cannot be used with network.direct. For any public host, set allow = ["*"]')
    for name in sorted(config.secrets):
        if name in config.env:
            raise ConfigError(f"secrets.{name}: env.{name} sets the same variable. Remove it from env")
        if name in _RESERVED_VARIABLES or name.lower() in _PROXY_VARIABLES:
            raise ConfigError(
                f"secrets.{name}: the sandbox needs ${name} for itself. Give the secret another name; "
                "from_env can stay as it is"
            )


def _load(name: str, secret: Secret) -> _LoadedSecret:
    # The sandbox chooses between HTTP and HTTPS. Send a value unencrypted only to a host whose pattern names an
    # explicit port other than 443.
    unencrypted = [host for host in secret.hosts if HostPattern.parse(host).port not in (None, _HTTPS)]
    return _LoadedSecret(placeholder(name).encode(), _read(name, secret), Hosts(secret.hosts), Hosts(unencrypted))


def _read(name: str, secret: Secret) -> bytes:
    variable = secret.from_env
    value = (secret._value if isinstance(secret, ClientSecret) else read_variable(variable)).strip()
    if not value:
        # The user may have put the token itself in from_env, so show it only if it looks like a variable's name.
        shown = variable if _USUAL_NAME.fullmatch(variable) else "the variable that from_env names"
        raise ConfigError(f"secrets.{name}: it has no value. Set {shown} in the environment or in .env")
    if not (value.isascii() and value.isprintable()) or len(value) > MAX_VALUE:
        raise ConfigError(
            f"secrets.{name}: {variable} cannot be sent in a header. Set it to one line of ASCII, of at most 16 KiB"
        )
    return value.encode()
