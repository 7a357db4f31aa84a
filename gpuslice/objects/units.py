"""Amounts as people type them and as the API server rewrites them."""

import math
import re
from fractions import Fraction

import msgspec

MIB = 1 << 20
ALL_CORES = 100
MAX_MEMORY_MIB = 1 << 24
MILLION = 1_000_000

_AMOUNT = re.compile(
    r"\+?(?P<number>[0-9]{1,24}(?:\.[0-9]{1,12})?(?:[eE][0-9]{1,2})?)\s*+(?P<unit>[a-zA-Z]{0,3}|%)"
)
_SCALES = {"": 1} | {
    letter + binary: (1024 if binary else 1000) ** power
    for power, letter in enumerate("kmgt", start=1)
    for binary in ("", "i")
}


class Memory(msgspec.Struct, frozen=True):
    """Either a size or a part of whichever GPU is chosen."""

    mib: int = 0
    millionths: int = 0

    def on(self, card_mib: int) -> int:
        return self.mib or max(1, card_mib * self.millionths // MILLION)

    def __str__(self) -> str:
        return f"{self.mib} MiB" if self.mib else f"{self.millionths / 10_000:g}%"


WHOLE_GPU = Memory(millionths=MILLION)


def _split(text: str) -> tuple[int | Fraction, str]:
    match = _AMOUNT.fullmatch(text.strip())
    if not match:
        comma = re.search(r"[0-9],[0-9]", text)
        raise ValueError("a comma can be read two ways" if comma else "not a number with a unit")
    if match["number"].isdecimal():
        return int(match["number"]), match["unit"]
    if "." in match["number"] and not match["unit"]:
        raise ValueError("a number with no unit must be whole")
    return Fraction(match["number"]), match["unit"]


def parse_memory(text: str, most_mib: int = MAX_MEMORY_MIB) -> Memory:
    number, unit = _split(text)
    if number == 0:
        raise ValueError("must be more than 0")
    if unit == "%":
        if number > 100:
            raise ValueError("more than a whole GPU")
        return Memory(millionths=math.ceil(number * 10_000))
    if unit == "m":
        raise ValueError("m means thousandths in Kubernetes")
    prefix = unit.lower().removesuffix("b")
    if prefix not in _SCALES:
        raise ValueError(f"unknown unit {unit}")
    value = number * _SCALES[prefix]
    if value >= MILLION:
        mib = -(-value // MIB)
    elif unit.lower() in ("", "k", "ki") and value.denominator == 1:
        mib = int(value)
    else:
        raise ValueError("less than 1 MiB")
    if mib > most_mib:
        raise ValueError(f"more than {most_mib >> 20} TiB")
    return Memory(mib=mib)


def parse_count(text: str) -> int:
    number, unit = _split(text)
    # The API server rewrites 1000 as 1k.
    if unit not in ("", "k") or (value := number * _SCALES[unit]).denominator != 1:
        raise ValueError("not a whole number")
    return int(value)


def parse_cores(text: str) -> int:
    cores = parse_count(text.strip().removesuffix("%"))
    if cores > ALL_CORES:
        raise ValueError("more than 100 percent")
    return cores


def truth_in(text: str) -> bool | None:
    """Returns None if the text is neither true nor false."""
    word = text.strip().lower()
    if word in ("true", "yes", "on", "1"):
        return True
    return False if word in ("false", "no", "off", "0") else None
