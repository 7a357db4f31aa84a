"""What Kubernetes accepts as the key and the value of a label."""

import re

DNS_NAME = r"[a-z0-9]([a-z0-9-]*[a-z0-9])?(\.[a-z0-9]([a-z0-9-]*[a-z0-9])?)*"
LABEL_VALUE = r"[A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?"
LABEL_KEY = f"({DNS_NAME}/)?{LABEL_VALUE}"
LONGEST_KEY = 317


def is_label_key(text: str) -> bool:
    return len(text) <= LONGEST_KEY and bool(re.fullmatch(LABEL_KEY, text))
