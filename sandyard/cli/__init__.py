"""Implements the `sandyard` command. `subcommands` lists its subcommands.

This module imports nothing else until `main` has paused garbage collection.
"""

import gc as collector

__all__ = ["main"]


def main() -> None:
    """Run the command line and exit."""
    # Imported modules live until the process exits, and scanning them would take a tenth of a short run's time.
    collector.disable()
    from sandyard.cli import subcommands

    subcommands.prepare()
    collector.freeze()
    collector.enable()
    subcommands.app(prog_name="sandyard")
