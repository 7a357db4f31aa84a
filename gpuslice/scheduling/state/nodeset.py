"""Sets of nodes at one bit a node. Thousands of pending pods may each have another."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Set

import numpy as np


class NodeNumbers:
    """Only ever added to, so that a node keeps its bit."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}
        self.names: list[str] = []

    def set_of(self, nodes: Collection[str]) -> "NodeSet":
        found = np.fromiter(map(self.numbers.get, nodes, itertools.repeat(-1)), np.intp, len(nodes))
        if (found < 0).any():
            for name in itertools.filterfalse(self.numbers.__contains__, nodes):
                self.numbers[name] = len(self.names)
                self.names.append(name)
            return self.set_of(nodes)
        flags = np.zeros(len(self.names), np.bool_)
        flags[found] = True
        return NodeSet(self, int.from_bytes(np.packbits(flags, bitorder="little"), "little"))


class NodeSet(Set[str]):
    __slots__ = ("_bits", "_known")

    def __init__(self, known: NodeNumbers, bits: int) -> None:
        self._known = known
        self._bits = bits

    def __contains__(self, name: object) -> bool:
        number = self._known.numbers.get(name) if isinstance(name, str) else None
        return number is not None and bool(self._bits >> number & 1)

    def __iter__(self) -> Iterator[str]:
        packed = self._bits.to_bytes(self._bits.bit_length() // 8 + 1, "little")
        flags = np.unpackbits(np.frombuffer(packed, np.uint8), bitorder="little")
        return map(self._known.names.__getitem__, np.flatnonzero(flags).tolist())

    def __len__(self) -> int:
        return self._bits.bit_count()

    def __eq__(self, other: object) -> bool:
        return self._bits == other._bits if isinstance(other, NodeSet) else super().__eq__(other)

    def __hash__(self) -> int:
        # An int's own hash would be the same for nodes that are 61 apart.
        return hash(hex(self._bits))

    def __and__(self, other: Set[object]) -> Set[str]:
        if isinstance(other, NodeSet):
            return NodeSet(self._known, self._bits & other._bits)
        return super().__and__(other)

    def __or__(self, other: Set[str]) -> Set[str]:  # type: ignore[override]
        more = other if isinstance(other, NodeSet) else other and self._known.set_of(other)
        return NodeSet(self._known, self._bits | more._bits) if isinstance(more, NodeSet) else self

    def __sub__(self, other: Set[object]) -> Set[str]:
        if isinstance(other, NodeSet):
            return NodeSet(self._known, self._bits & ~other._bits)
        return super().__sub__(other) if other else self

    def isdisjoint(self, other: Iterable[object]) -> bool:
        if isinstance(other, NodeSet):
            return not self._bits & other._bits
        return super().isdisjoint(other)

    @classmethod
    def _from_iterable(cls, names: Iterable[str]) -> frozenset[str]:  # type: ignore[override]
        return frozenset(names)
