"""Reads a command's `Result` for the frameworks that raise an error at a timeout."""

from sandyard import Result

_TIMED_OUT = 124


def timed_out(result: Result, timeout: float) -> bool:
    """Return whether the command was killed at its timeout. If it hit another limit too, `limit` names only that."""
    return result.limit == "timeout" or bool(
        result.limit and result.exit_code == _TIMED_OUT and result.duration > timeout
    )
