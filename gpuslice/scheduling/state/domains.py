"""Groups the nodes into domains, such as zones and racks, by their labels."""

from collections.abc import Callable, Mapping, Sequence, Set

# A domain's value of each of some labels.
Values = tuple[str, ...]

_MOST_KEPT = 32


class NodeDomains:
    def __init__(
        self,
        labels: Mapping[str, Mapping[str, str]],
        topology: Sequence[str],
        tell: Callable[[str, int], None],
    ) -> None:
        """`tell` is given each node with the number of its narrowest domain, or 0."""
        self._labels, self.topology, self._tell = labels, tuple(topology), tell
        self._numbers: dict[Values, int] = {("",) * len(topology): 0}
        self._by_keys: dict[tuple[str, ...], dict[Values, Set[str]]] = {}

    def note_change(self, node: str) -> None:
        self._by_keys = {}
        values = self.values_on(node, self.topology)
        self._tell(node, self._numbers.setdefault(values, len(self._numbers)))

    def values_on(self, node: str, keys: Sequence[str]) -> Values:
        labels = self._labels.get(node, {})
        return tuple(labels.get(key, "") for key in keys)

    def by(self, keys: tuple[str, ...]) -> Mapping[Values, Set[str]]:
        """Groups the nodes that have the last label. Two zones may each have a rack 1."""
        if keys not in self._by_keys:
            # Tenants choose the keys.
            if len(self._by_keys) > _MOST_KEPT:
                self._by_keys = {}
            found: dict[Values, set[str]] = {}
            for node, labels in self._labels.items():
                if keys[-1] in labels:
                    found.setdefault(self.values_on(node, keys), set()).add(node)
            self._by_keys[keys] = {values: frozenset(found[values]) for values in sorted(found)}
        return self._by_keys[keys]
