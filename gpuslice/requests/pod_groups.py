"""The PodGroups of Kubernetes, the coscheduling plugin, Volcano and KAI."""

from typing import NamedTuple

import msgspec

from gpuslice.objects import names
from gpuslice.objects.pod import Fields, Metadata, Object

# Their API groups.
KUBERNETES = "scheduling.k8s.io"
COSCHEDULING = "scheduling.x-k8s.io"
VOLCANO = "scheduling.volcano.sh"
KAI = "scheduling.run.ai"
API_GROUPS = KUBERNETES, COSCHEDULING, VOLCANO, KAI

COSCHEDULING_LABEL = f"{COSCHEDULING}/pod-group"


class GroupName(NamedTuple):
    api_group: str
    name: str

    @property
    def size_field(self) -> str:
        return "minCount" if self.api_group == KUBERNETES else "minMember"


def group_of(pod: Metadata) -> GroupName | None:
    """Admission writes the annotation from the marks of the tools that need no label."""
    if name := pod.labels.get(COSCHEDULING_LABEL):
        return GroupName(COSCHEDULING, name)
    if text := pod.annotations.get(names.POD_GROUP):
        api_group, _, name = text.partition("/")
        return GroupName(api_group, name) if name and api_group in API_GROUPS else None
    return None


class _Gang(Fields):
    min_count: int = 0


class _Policy(Fields):
    gang: _Gang = msgspec.field(default_factory=_Gang)


class _Key(Fields):
    key: str = ""


class _Constraints(Fields):
    topology: list[_Key] = []


class _Levels(Fields):
    required_topology_level: str = ""
    preferred_topology_level: str = ""


class _Network(Fields):
    mode: str = ""


class _Part(Fields):
    """What KAI and Volcano state both of a whole group and of a part of it."""

    topology_constraint: _Levels = msgspec.field(default_factory=_Levels)
    network_topology: _Network | None = None

    @property
    def needs_a_tier(self) -> bool:
        return bool(self.network_topology and self.network_topology.mode != "soft")


class _Spec(_Part):
    min_member: int = 0
    scheduling_policy: _Policy = msgspec.field(default_factory=_Policy)
    scheduling_constraints: _Constraints = msgspec.field(default_factory=_Constraints)
    sub_groups: list[_Part] = []
    sub_group_policy: list[_Part] = []


class PodGroup(Object):
    """Has the fields of all four kinds."""

    spec: _Spec = msgspec.field(default_factory=_Spec)

    @property
    def size(self) -> int:
        return max(self.spec.min_member, self.spec.scheduling_policy.gang.min_count, 1)

    @property
    def within(self) -> str:
        keys = (level.key for level in self.spec.scheduling_constraints.topology)
        return next(keys, self.spec.topology_constraint.required_topology_level)

    @property
    def near(self) -> str:
        return self.spec.topology_constraint.preferred_topology_level

    @property
    def unsupported(self) -> str:
        """Returns what it requires that gpuslice cannot give, or nothing."""
        parts = *self.spec.sub_groups, *self.spec.sub_group_policy
        if any(
            part.needs_a_tier or part.topology_constraint.required_topology_level for part in parts
        ):
            return "a topology for a part of the group"
        return "a tier of Volcano's networkTopology" if self.spec.needs_a_tier else ""
