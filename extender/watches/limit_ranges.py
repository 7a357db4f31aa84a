"""The watch on LimitRanges."""

import itertools
from collections.abc import Mapping

from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.kube.mirror import Mirror
from gpuslice.kube.watch import list_all
from gpuslice.objects import names
from gpuslice.objects.pod import Metadata, Pod
from gpuslice.requests.limit_ranges import NO_RANGES, Entry, LimitRange, Ranges, entries_of

# The API server names here the resources that it has given a default.
_DEFAULTED = "kubernetes.io/limit-ranger"


class LimitRangeHandler(Mirror[LimitRange]):
    def __init__(self, api: Api, aliases: Mapping[str, str]) -> None:
        super().__init__()
        self._api, self._aliases = api, aliases
        # By namespace, and then by uid.
        self._entries: dict[str, dict[str, list[Entry]]] = {}
        self._ranges: dict[str, Ranges] = {}

    def ranges_in(self, namespace: str) -> Ranges:
        if namespace in self._entries and namespace not in self._ranges:
            self._ranges[namespace] = Ranges(itertools.chain(*self._entries[namespace].values()))
        return self._ranges.get(namespace, NO_RANGES)

    def must_read(self, namespace: str, pod: Pod) -> bool:
        """Tells whether the API server has seen a LimitRange before the watch has."""
        defaulted = pod.metadata.annotations.get(_DEFAULTED)
        if namespace in self._entries or not defaulted:
            return False
        return any(key in defaulted for key in (*names.LIMIT_AMOUNTS, *self._aliases))

    async def ranges_for(self, namespace: str, pod: Pod) -> Ranges:
        if not self.must_read(namespace, pod):
            return self.ranges_in(namespace)
        found = await list_all(self._api, paths.namespaced(namespace, "limitranges"), LimitRange)
        return Ranges.of(found, self._aliases)

    def put(self, limit_range: LimitRange) -> None:
        about, entries = limit_range.metadata, entries_of(limit_range, self._aliases)
        self.remove(about)
        if entries:
            self._entries.setdefault(about.namespace, {})[about.uid] = entries

    def remove(self, about: Metadata) -> None:
        self._ranges.pop(about.namespace, None)
        others = self._entries.pop(about.namespace, {})
        others.pop(about.uid, None)
        if others:
            self._entries[about.namespace] = others
