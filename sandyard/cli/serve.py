"""Implements `sandyard serve`, which offers sandboxes to other programs and machines over HTTP."""

from pathlib import Path
from typing import Annotated

import typer

from sandyard.cli import options
from sandyard.cli.messages import reporting_failures, say, show
from sandyard.cli.streams import require_unix
from sandyard.sandboxes.errors import needing_extra


@options.with_flag_options
def serve(
    flags: options.SandboxFlags,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Listen on this address.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="Listen on this port.")] = 7600,
    tls_cert: Annotated[Path | None, typer.Option(metavar="FILE", help="Serve HTTPS with this certificate.")] = None,
    tls_key: Annotated[Path | None, typer.Option(metavar="FILE", help="The certificate's private key.")] = None,
    behind_tls_proxy: Annotated[
        bool, typer.Option("--behind-tls-proxy", help="Allow plain HTTP on any address, since a proxy provides TLS.")
    ] = False,
) -> None:
    """Serve sandboxes to a team, over E2B's protocol and others.

    The settings of a sandbox, from the flags and the configuration, are the most that a client can get.
    """
    with reporting_failures():
        require_unix("serve")
        config = flags.load_config()
        with needing_extra("server", "serve"):
            from sandyard.server import main
        main.serve(config, main.Address(host, port, tls_cert, tls_key, behind_tls_proxy), _announce)


def _announce(url: str, admin_key: str | None) -> None:
    say(f"Serving on {url}")
    if admin_key:
        say("This is a new admin key, which is not shown again. `sandyard keys create NAME` makes a key for a client.")
        show([f"export E2B_API_URL={url}", f"export E2B_SANDBOX_URL={url}", f"export E2B_API_KEY={admin_key}"])
