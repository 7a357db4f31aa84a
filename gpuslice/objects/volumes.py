"""On which nodes a pod's PersistentVolumeClaims can be mounted."""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

import msgspec

from gpuslice.objects.pod import Fields, Object
from gpuslice.objects.selectors import NodeSelector, NodeTerm, Requirement

T = TypeVar("T", bound=Object)

# The labels that kube-scheduler compares between a volume and a node, each with its present name.
_TOPOLOGY = {
    f"{prefix}.kubernetes.io/{level}": f"topology.kubernetes.io/{level}"
    for prefix in ("topology", "failure-domain.beta")
    for level in ("zone", "region")
}
# Slashes cannot occur in the name of a volume.
_OF_CLASS = "class/"


class _Affinity(Fields):
    required: NodeSelector | None = None


class _VolumeSpec(Fields):
    node_affinity: _Affinity | None = None


class PersistentVolume(Object):
    spec: _VolumeSpec = msgspec.field(default_factory=_VolumeSpec)


class _ClaimSpec(Fields):
    volume_name: str = ""
    storage_class_name: str | None = None


class PersistentVolumeClaim(Object):
    spec: _ClaimSpec = msgspec.field(default_factory=_ClaimSpec)


class _Allowed(Fields):
    key: str
    values: list[str] = []


class _Topology(Fields):
    match_label_expressions: list[_Allowed] = []


class StorageClass(Object):
    allowed_topologies: list[_Topology] = []


class _Index(Generic[T]):
    """Handles a watch, and keeps one shared string for each object that has something to tell."""

    def __init__(self, summary_of: Callable[[T], str]) -> None:
        self._summary_of = summary_of
        self._entries: dict[str, tuple[str, str]] = {}

    def get(self, name: str, namespace: str = "") -> str:
        return self._entries.get(f"{namespace}/{name}", ("", ""))[1]

    def changed(self, item: T) -> None:
        about = item.metadata
        if summary := self._summary_of(item):
            self._entries[f"{about.namespace}/{about.name}"] = about.uid, sys.intern(summary)
        else:
            self.deleted(item)

    def deleted(self, item: T) -> None:
        self._entries.pop(f"{item.metadata.namespace}/{item.metadata.name}", None)

    def listed(self, uids: set[str]) -> None:
        self._entries = {key: entry for key, entry in self._entries.items() if entry[0] in uids}


class Volumes:
    def __init__(self) -> None:
        self.claims = _Index(_source_of)
        self.volumes = _Index(_rules_of_volume)
        self.classes = _Index(_rules_of_class)

    def selectors_for(
        self, namespace: str, claims: Iterable[str], *, with_unbound: bool = False
    ) -> list[NodeSelector]:
        """Returns the selectors that a node must all match. They are shared, so do not edit them.

        with_unbound: also where a claim's class would make its volume. The scheduler may instead
        find the claim a volume that exists elsewhere.
        """
        rules = []
        for claim in claims:
            source = self.claims.get(claim, namespace)
            if not source.startswith(_OF_CLASS):
                rules.append(self.volumes.get(source))
            elif with_unbound:
                rules.append(self.classes.get(source.removeprefix(_OF_CLASS)))
        return [selector for text in dict.fromkeys(rules) if text for selector in _decoded(text)]


def _source_of(claim: PersistentVolumeClaim) -> str:
    return claim.spec.volume_name or _OF_CLASS + (claim.spec.storage_class_name or "")


def _rules_of_volume(volume: PersistentVolume) -> str:
    affinity = volume.spec.node_affinity
    return _encoded(affinity.required if affinity else None, _zones_of(volume))


def _zones_of(volume: PersistentVolume) -> NodeSelector | None:
    labels = volume.metadata.labels
    # A volume that is replicated joins its zones with two underscores.
    stated = {key: labels[key].split("__") for key in _TOPOLOGY if key in labels}
    if not (stated := {key: values for key, values in stated.items() if all(values)}):
        return None
    renamed = [Requirement("In", _TOPOLOGY[key], values=values) for key, values in stated.items()]
    written = [Requirement("In", key, values=values) for key, values in stated.items()]
    # The scheduler takes a node with none of these labels to be in every zone.
    unlabelled = [Requirement("DoesNotExist", key) for key in _TOPOLOGY]
    terms = [renamed, unlabelled] if written == renamed else [renamed, written, unlabelled]
    return NodeSelector([NodeTerm(term) for term in terms])


def _rules_of_class(storage_class: StorageClass) -> str:
    terms = [
        NodeTerm([Requirement("In", label.key, values=label.values) for label in labels])
        for labels in (term.match_label_expressions for term in storage_class.allowed_topologies)
    ]
    return _encoded(NodeSelector(terms) if terms else None)


def _encoded(*selectors: NodeSelector | None) -> str:
    stated = [selector for selector in selectors if selector]
    return msgspec.json.encode(stated).decode() if stated else ""


@functools.lru_cache(1024)
def _decoded(text: str) -> list[NodeSelector]:
    return msgspec.json.decode(text, type=list[NodeSelector])
