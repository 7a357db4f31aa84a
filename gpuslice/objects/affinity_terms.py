"""The affinity terms of bound pods, which the scheduler applies to the pods that they select."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import msgspec

from gpuslice.objects.pod import Pod
from gpuslice.objects.selectors import LabelSelector

# Beyond this many, every pod is taken to match.
_MOST_TERMS = 64
_ANY_NAMESPACE = ""


class AffinityTerms:
    def __init__(self) -> None:
        self._of_pod: dict[str, list[tuple[str, bytes]]] = {}
        self._counts: dict[str, Counter[bytes]] = {}
        self._selectors = msgspec.json.Decoder(LabelSelector)

    def put(self, pod: Pod, terms: Iterable[dict[str, Any]]) -> None:
        own = [
            (
                _ANY_NAMESPACE
                if term.get("namespaces") or "namespaceSelector" in term
                else pod.metadata.namespace,
                _short(term["labelSelector"]),
            )
            for term in terms
            if term.get("labelSelector") is not None
        ]
        for namespace, selector in own:
            self._counts.setdefault(namespace, Counter())[selector] += 1
        if own:
            self._of_pod[pod.metadata.uid] = own

    def remove(self, uid: str) -> None:
        for namespace, selector in self._of_pod.pop(uid, ()):
            counts = self._counts[namespace]
            counts[selector] -= 1
            if not counts[selector]:
                del counts[selector]
            if not counts:
                del self._counts[namespace]

    def may_select(self, pod: Pod) -> bool:
        for namespace in (pod.metadata.namespace, _ANY_NAMESPACE):
            selectors = self._counts.get(namespace, ())
            if len(selectors) > _MOST_TERMS or any(
                self._selectors.decode(each).selects(pod.metadata.labels) for each in selectors
            ):
                return True
        return False


def _short(selector: object) -> bytes:
    """A selector that would be slow to apply is replaced by one that selects all."""
    return text if len(text := msgspec.json.encode(selector)) <= 1024 else b"{}"
