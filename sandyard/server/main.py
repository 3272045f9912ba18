"""Runs the server until it gets a signal, and then lets its requests finish."""

import asyncio
import logging
import math
import resource
import signal
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import filelock
import uvicorn

from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.errors import ConfigError, SandyardError
from sandyard.sandboxes.providers.registry import choose_provider
from sandyard.sandboxes.settings.config import Config
from sandyard.sandboxes.state import paths, store
from sandyard.server import keys, listener, policy
from sandyard.server.app import build_app
from sandyard.server.context import Context

_MOST_FILES = 1 << 20
_FIRST_KEY = "admin"


@dataclass(frozen=True)
class Address:
    """Where the server listens, and who provides TLS."""

    host: str
    port: int
    certificate: Path | None = None
    private_key: Path | None = None
    is_behind_tls_proxy: bool = False


def serve(config: Config, address: Address, announce: Callable[[str, str | None], object]) -> None:
    """Serve until SIGTERM or Ctrl-C. `announce` gets the URL, and the admin key if one has just been made."""
    policy.require_own_provider(config)
    _check_certificate(address)
    may_be_public = bool(address.certificate or address.is_behind_tls_proxy)
    with _only_server(), listener.listen(address.host, address.port, may_be_public=may_be_public) as socket:
        _raise_open_files_limit()
        background.run(
            choose_provider(config)
        )  # A provider that does not work must fail now, not at the first request.
        port = socket.getsockname()[1]
        settings = uvicorn.Config(
            build_app(Context(config, config.server.domain or f"localhost:{port}")),
            http=listener.limited_protocol(config.server.max_connections),
            ws="websockets-sansio",
            ws_max_size=config.server.max_body,
            ws_per_message_deflate=False,
            loop="asyncio",
            lifespan="on",
            ssl_certfile=address.certificate,
            ssl_keyfile=address.private_key,
            proxy_headers=address.is_behind_tls_proxy,
            forwarded_allow_ips="*",
            timeout_keep_alive=listener.IDLE_SECONDS,
            timeout_graceful_shutdown=math.ceil(config.server.drain_timeout),
            server_header=False,
            access_log=False,  # Signed URLs would be in it.
            log_config=None,
        )
        _set_up_logging()
        # After it has stopped, uvicorn raises the signal again. The process must then still close its sandboxes.
        server = uvicorn.Server(settings)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        host = f"[{address.host}]" if ":" in address.host else address.host
        announce(f"{'https' if address.certificate else 'http'}://{host}:{port}", _first_admin_key())
        server.run([socket])


def _set_up_logging() -> None:
    def is_worth_showing(record: logging.LogRecord) -> bool:
        """Leave out the traceback of each request that was cancelled because the server is stopping."""
        return not (record.exc_info and record.exc_info[0] is asyncio.CancelledError)

    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("uvicorn.error").addFilter(is_worth_showing)


def _check_certificate(address: Address) -> None:
    if address.private_key and not address.certificate:
        raise ConfigError("--tls-key: give its certificate too, with --tls-cert")
    if address.certificate:
        try:
            ssl.create_default_context(ssl.Purpose.CLIENT_AUTH).load_cert_chain(
                address.certificate, address.private_key
            )
        except OSError as error:
            raise ConfigError(f"--tls-cert and --tls-key must be a certificate and its key, as PEM: {error}") from None


@contextmanager
def _only_server() -> Iterator[None]:
    try:
        lock = filelock.FileLock(store.folder("locks") / "server", mode=0o600).acquire(blocking=False)
    except filelock.Timeout:
        raise SandyardError(
            f"Another server is using {paths.state_folder()}. Stop it, or set SANDYARD_HOME to another folder"
        ) from None
    with lock:
        yield


def _raise_open_files_limit() -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (_MOST_FILES if hard < 0 else min(hard, _MOST_FILES), hard))


def _first_admin_key() -> str | None:
    if any(key.is_admin or key.name == _FIRST_KEY for key in keys.listed()):
        return None
    return background.run(keys.create(_FIRST_KEY, is_admin=True))
