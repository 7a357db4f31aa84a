"""One check of a self-test. tests/hardware imports this where msgspec may be missing."""

from dataclasses import dataclass
from typing import Literal

Outcome = Literal["passed", "failed", "skipped"]


@dataclass(frozen=True)
class Check:
    check: str
    outcome: Outcome
    detail: str
    remedy: str = ""
