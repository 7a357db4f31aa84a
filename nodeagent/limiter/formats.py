"""The Python side of formats.h. Amounts are bytes, and times seconds on the monotonic clock."""

import secrets
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

LIBRARY = "libgpuslice.so"

_TERMS = struct.Struct("=96s4q")
_ADVICE = struct.Struct("=4q")
_ACCOUNT = struct.Struct("=4q")
_AMOUNT = struct.Struct("=q")
_NS = 1e9
# The top two bits of a container's number, which is signed.
_PRIORITY_BITS = {"normal": 0, "high": 1 << 62, "low": -1 << 63}

ACCOUNT_BYTES = _ACCOUNT.size + 1024 * 8
FAIR_QUEUE_BYTES = 128 * (4 + 16 * 2) * 8


class Limits(NamedTuple):
    gpu: str
    share: int
    limit: int
    cores: int


class Advice(NamedTuple):
    unseen: int = 0
    withheld: int = 0
    patience: float = 0


class Account(NamedTuple):
    """What the limiter has counted on one GPU."""

    bytes: int
    refunds: int
    # When it last waited for memory that the driver refused. 0: it does not wait.
    starved_at: float
    # The size of that allocation.
    starved_for: int = 0
    # 0: it has launched nothing.
    launched_at: float = 0


def encode_limits(gpus: Iterable[Limits], priority: str = "normal") -> bytes:
    container = _PRIORITY_BITS[priority] | (secrets.randbits(62) or 1)
    return b"".join(
        _TERMS.pack(gpu.encode()[:95], container, *amounts) + bytes(_ADVICE.size)
        for gpu, *amounts in gpus
    )


def encode_advice(position: int, advice: Advice, until: float) -> tuple[bytes, int]:
    """Returns it with its offset in the file of limits."""
    fields = int(until * _NS), advice.unseen, advice.withheld, int(advice.patience * _NS)
    return _ADVICE.pack(*fields), position * (_TERMS.size + _ADVICE.size) + _TERMS.size


def encode_amounts(position: int, amounts: Sequence[int | None]) -> list[tuple[bytes, int]]:
    """Returns the share, the limit and the cores, each with its offset in the file of limits."""
    first = position * (_TERMS.size + _ADVICE.size) + _TERMS.size - len(amounts) * _AMOUNT.size
    given = ((n, amount) for n, amount in enumerate(amounts) if amount is not None)
    return [(_AMOUNT.pack(amount), first + n * _AMOUNT.size) for n, amount in given]


def decode_account(content: bytes) -> Account | None:
    """The container can have written anything."""
    if len(content) != ACCOUNT_BYTES:
        return None
    refunds, starved_at, starved_for, slots = _ACCOUNT.unpack_from(content)
    words = memoryview(content)[_ACCOUNT.size :].cast("q")
    counted, starved = sum(words[:-1][: max(slots, 0)]), starved_at / _NS if starved_for else 0
    return Account(counted, refunds, starved, starved_for, words[-1] / _NS)
