"""Times, as people read them."""

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def rough_duration(seconds: float) -> str:
    """Return the largest unit and the one after it, as in `1h30m`: a form that `--ttl` takes."""
    rest = max(round(seconds), 0)
    parts: list[str] = []
    for unit, size in _UNITS.items():
        count, rest = divmod(rest, size)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2]) or "0s"
