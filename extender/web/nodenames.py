"""The scheduler's list of nodes. Making thousands of strings of it would be a third of a filter."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

_LONG_BYTES = 2048
_decoder = msgspec.json.Decoder(list[str] | None)


class _Undecoded(Sequence[str]):
    def __init__(self, text: bytes, count: int) -> None:
        self._text = text
        self._count = count

    @functools.cached_property
    def _names(self) -> list[str]:
        return self._text[2:-2].decode().split('","')

    def __len__(self) -> int:
        return self._count

    def __contains__(self, name: object) -> bool:
        return f'"{name}"'.encode() in self._text

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __getitem__(self, index: Any) -> Any:
        return self._names[index]


def node_names(written: msgspec.Raw) -> Sequence[str] | None:
    """Left as text if it is long and written as the scheduler writes it."""
    text = bytes(written)
    if len(text) > _LONG_BYTES and text.isascii() and b"\\" not in text:
        count = text.count(b'","') + 1
        if text[:2] + text[-2:] == b'[""]' and text.count(b'"') == 2 * count:
            return _Undecoded(text, count)
    names: list[str] | None = _decoder.decode(text)
    return names
