"""Lengths of time, as people write them."""

import re

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_PART = r"([0-9]{1,9}(?:\.[0-9]+)?)([smhdw]|(?:sec|second|min|minute|hr|hour|day|week)s?)"


def parse_duration(text: str) -> int:
    """Returns seconds. Raises ValueError."""
    written = "".join(text.split()).lower()
    if len(written) < 100 and re.fullmatch(f"({_PART})+", written):
        parts = re.findall(_PART + "(?![a-z])", written)
        if 1 <= (seconds := sum(float(n) * _UNITS[unit[0]] for n, unit in parts)) < 1e9:
            return int(seconds)
    raise ValueError("is not a time such as 7d, 12h or 30m")


def written_duration(seconds: float) -> str:
    """Such as 1h30m."""
    left, parts = int(seconds), []
    for unit in "dhms":
        count, left = divmod(left, _UNITS[unit])
        if count:
            parts.append(f"{count}{unit}")
    return "".join(parts) or "0s"
