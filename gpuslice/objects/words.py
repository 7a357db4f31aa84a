"""Amounts in the sentences that people read."""

from collections.abc import Sequence


def mib(amount: int | None) -> str:
    """Writes MiB always, so that a whole column has one unit."""
    return "-" if amount is None else f"{amount}Mi"


def quantity(amount: int) -> str:
    """Writes the amount as a person would in a request."""
    return f"{amount >> 10}Gi" if amount and not amount % 1024 else mib(amount)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def first_few(names: Sequence[str], most: int = 5) -> str:
    """Lists that many, and counts the rest."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
