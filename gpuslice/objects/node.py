"""The fields of a Node that kube-scheduler's filters read."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from gpuslice.objects.pod import Fields, Object, Quantity
from gpuslice.objects.resources import Quantities, quantities_in
from gpuslice.objects.selectors import Requirement

Toleration = dict[str, Any]

# The API server adds these to every pod.
DEFAULT_TOLERATIONS: Sequence[Toleration] = [
    {"key": f"node.kubernetes.io/{state}", "operator": "Exists", "effect": "NoExecute"}
    for state in ("not-ready", "unreachable")
]


class Taint(msgspec.Struct, frozen=True):
    key: str = ""
    value: str = ""
    effect: str = ""

    def __str__(self) -> str:
        return (
            f"{self.key}={self.value}:{self.effect}" if self.value else f"{self.key}:{self.effect}"
        )

    def is_tolerated_by(self, toleration: Toleration) -> bool:
        if toleration.get("effect", "") not in ("", self.effect):
            return False
        if toleration.get("key", "") not in ("", self.key):
            return False
        operator, value = toleration.get("operator"), str(toleration.get("value", ""))
        if operator in ("Gt", "Lt"):
            return Requirement(operator, values=[value]).accepts(self.value)
        return operator == "Exists" or value == self.value


# kube-scheduler treats spec.unschedulable as this taint, whether or not a controller has added it.
CORDON = Taint("node.kubernetes.io/unschedulable", effect="NoSchedule")


class NodeLimits(NamedTuple):
    """What a Node sets against any pod."""

    taints: tuple[Taint, ...]
    allocatable: Quantities

    def untolerated(self, tolerations: Sequence[Toleration]) -> list[Taint]:
        return [each for each in self.taints if not any(map(each.is_tolerated_by, tolerations))]


class _Spec(Fields):
    taints: list[Taint] = []
    unschedulable: bool = False


class _Status(Fields):
    allocatable: dict[str, Quantity] = {}


class Node(Object):
    spec: _Spec = msgspec.field(default_factory=_Spec)
    status: _Status = msgspec.field(default_factory=_Status)

    def offers(self, resource: str) -> bool:
        return str(self.status.allocatable.get(resource, 0)) != "0"

    def limits(self) -> NodeLimits:
        taints = dict.fromkeys(([CORDON] if self.spec.unschedulable else []) + self.spec.taints)
        barring = tuple(each for each in taints if each.effect != "PreferNoSchedule")
        return NodeLimits(barring, quantities_in(self.status.allocatable))
