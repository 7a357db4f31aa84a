"""Checks names and labels in the files that people write."""

import re
from collections.abc import Mapping

DNS_NAME = r"[a-z0-9]([a-z0-9-]*[a-z0-9])?(\.[a-z0-9]([a-z0-9-]*[a-z0-9])?)*"
_LABEL = r"[A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?"


def require(field: str, text: str, pattern: str, wanted: str) -> None:
    if len(text) > 320 or not re.fullmatch(pattern, text):
        raise ValueError(f"{field} is {text[:80]!r}; write {wanted}")


def require_labels(whose: str, labels: Mapping[str, str]) -> None:
    for key, value in labels.items():
        require(f"{whose} key", key, f"({DNS_NAME}/)?{_LABEL}", "a key such as example.com/zone")
        require(f"label {key}", value, f"({_LABEL})?", "up to 63 letters, digits, - _ or .")
