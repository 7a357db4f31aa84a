"""On which nodes a pod may run, apart from their GPUs."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from gpuslice.objects import names
from gpuslice.objects.node import DEFAULT_TOLERATIONS, NodeLimits, Toleration
from gpuslice.objects.pod import Fields, Pod, Volume
from gpuslice.objects.pod_details import PodDetails, SpecDetails
from gpuslice.objects.resources import Quantities, requests_of
from gpuslice.objects.selectors import NodeSelector

HOSTNAME = "kubernetes.io/hostname"

# kube-scheduler leaves these to the extender.
_NOT_OF_THE_NODE = frozenset((names.STEERED, *names.AMOUNTS, *names.SHARE_LIMITS))
_DEFAULT_KEYS = [each["key"] for each in DEFAULT_TOLERATIONS]


class NodeConstraints(msgspec.Struct, frozen=True, dict=True):
    """What a pod requires of a node's labels and taints."""

    selector: dict[str, str] = {}
    affinity: NodeSelector | None = None
    tolerations: list[Toleration] = []

    @classmethod
    def of(cls, pod: Pod) -> "NodeConstraints":
        """Leaves out the default tolerations, so no pod is sent to a node that is not ready."""
        tolerations = [
            {field: value for field, value in each.items() if field != "tolerationSeconds"}
            for each in pod.spec.tolerations
            if not (each.get("key") in _DEFAULT_KEYS and each.get("effect") == "NoExecute")
        ]
        return cls(pod.spec.node_selector, required_nodes(pod), tolerations)

    @functools.cached_property
    def key(self) -> bytes:
        return msgspec.json.encode(self, order="deterministic")

    def select(self, name: str, labels: Mapping[str, str]) -> bool:
        is_selected = self.selector.items() <= labels.items()
        return is_selected and (not self.affinity or self.affinity.selects(name, labels))

    def admit(self, name: str, labels: Mapping[str, str], limits: NodeLimits) -> bool:
        is_tainted = limits.taints and limits.untolerated(self.tolerations)
        return not is_tainted and self.select(name, labels)


class _Volume(Volume):
    """The scheduler's filters do not look at these kinds."""

    config_map: Fields | None = None
    downward_api: Fields | None = msgspec.field(name="downwardAPI", default=None)
    empty_dir: Fields | None = None
    host_path: Fields | None = None
    nfs: Fields | None = None
    projected: Fields | None = None
    secret: Fields | None = None

    @property
    def is_plain(self) -> bool:
        kinds = self.config_map, self.downward_api, self.empty_dir, self.host_path, self.nfs
        return any((*kinds, self.projected, self.secret))


class _Spec(SpecDetails):
    volumes: Sequence[_Volume] = ()


class PodWithRules(PodDetails):
    spec: _Spec = msgspec.field(default_factory=_Spec)

    @property
    def has_other_rules(self) -> bool:
        """Tells whether more than a node's labels, taints and resources decide where it runs."""
        spec = self.spec
        return bool(
            self.uses_claims
            or spec.workload_ref
            or spec.scheduling_group
            or self.host_ports
            or not all(volume.is_plain for volume in spec.volumes)
            or any(
                c.when_unsatisfiable == "DoNotSchedule" for c in spec.topology_spread_constraints
            )
            or any(required_terms(self, kind) for kind in ("podAffinity", "podAntiAffinity"))
        )


def required_terms(pod: Pod, kind: str) -> Any:
    """The kind is a key of spec.affinity."""
    affinity = pod.spec.affinity.get(kind)
    return (affinity and affinity.required_during_scheduling_ignored_during_execution) or ()


def required_nodes(pod: Pod) -> NodeSelector | None:
    written = required_terms(pod, "nodeAffinity")
    return msgspec.convert(written, NodeSelector) if written else None


def node_requests_of(pod: Pod) -> Quantities:
    """Returns what a node's allocatable amounts must cover. A ticket needs the agent's slots."""
    requests = {**requests_of(pod), **({names.SLOT: 1} if pod.ticket else {})}.items()
    return {
        name: amount
        for name, amount in requests
        if amount and name not in _NOT_OF_THE_NODE and not name.startswith(names.CLASS_RESOURCE)
    }
