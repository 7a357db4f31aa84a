"""The watch on LimitRanges."""

import itertools
from collections.abc import Mapping
from typing import NoReturn

from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.kube.watch import list_all, list_and_watch
from gpuslice.objects import names
from gpuslice.objects.pod import Pod
from gpuslice.requests.limit_ranges import NO_RANGES, Entry, LimitRange, Ranges, entries_of

# The API server names here the resources that it has given a default.
_DEFAULTED = "kubernetes.io/limit-ranger"


class LimitRangeHandler:
    def __init__(self, api: Api, aliases: Mapping[str, str]) -> None:
        self._api = api
        self._aliases = aliases
        self._namespaces: dict[str, str] = {}
        # By namespace, and then by uid.
        self._entries: dict[str, dict[str, list[Entry]]] = {}
        self._ranges: dict[str, Ranges] = {}

    async def run(self) -> NoReturn:
        await list_and_watch(self._api, paths.LIMIT_RANGES, LimitRange, self)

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
        return Ranges(entry for each in found for entry in entries_of(each, self._aliases))

    def changed(self, limit_range: LimitRange) -> None:
        about, entries = limit_range.metadata, entries_of(limit_range, self._aliases)
        self._remove(about.uid)
        if entries:
            self._namespaces[about.uid] = about.namespace
            self._entries.setdefault(about.namespace, {})[about.uid] = entries
            self._ranges.pop(about.namespace, None)

    def deleted(self, limit_range: LimitRange) -> None:
        self._remove(limit_range.metadata.uid)

    def listed(self, uids: set[str]) -> None:
        for uid in self._namespaces.keys() - uids:
            self._remove(uid)

    def _remove(self, uid: str) -> None:
        if (namespace := self._namespaces.pop(uid, None)) is not None:
            self._ranges.pop(namespace, None)
            del self._entries[namespace][uid]
            if not self._entries[namespace]:
                del self._entries[namespace]
