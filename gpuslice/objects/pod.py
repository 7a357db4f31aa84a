"""The few fields of a Pod that gpuslice reads. Decoding skips the rest."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from gpuslice.objects import names

Quantity = str | int | float

_shared = functools.lru_cache(1024)(dict[str, str])


class Fields(msgspec.Struct, rename="camel", gc=False):
    """Part of a Kubernetes object."""


class Owner(Fields):
    kind: str = ""
    name: str = ""
    uid: str = ""
    api_version: str = ""
    controller: bool | None = None


class Metadata(Fields):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    annotations: dict[str, str] = {}
    labels: dict[str, str] = {}
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None
    owner_references: list[Owner] = []

    @property
    def shared_labels(self) -> Mapping[str, str]:
        """Returns one object for all replicas, of which there may be tens of thousands."""
        return _shared(tuple(self.labels.items()))

    @property
    def controller(self) -> Owner | None:
        return next((each for each in self.owner_references if each.controller), None)


class Object(Fields, kw_only=True):
    metadata: Metadata = msgspec.field(default_factory=Metadata)


class ClaimUse(Fields, omit_defaults=True):
    name: str
    request: str = ""


class PodClaim(Fields, omit_defaults=True):
    """The pod's own name for a claim, and what that stands for."""

    name: str
    resource_claim_name: str | None = None
    resource_claim_template_name: str | None = None


class Resources(Fields):
    limits: dict[str, Quantity] = {}
    requests: dict[str, Quantity] = {}
    claims: Sequence[ClaimUse] = ()

    def names_any(self, keys: frozenset[str]) -> bool:
        return not (keys.isdisjoint(self.limits) and keys.isdisjoint(self.requests))

    def by_field(self) -> list[tuple[str, dict[str, Quantity]]]:
        return [("limits", self.limits), ("requests", self.requests)]


class SecurityContext(Fields):
    privileged: bool | None = None


class Port(Fields):
    name: str = ""
    container_port: int = 0
    host_port: int = 0
    protocol: str = "TCP"
    host_ip: str = msgspec.field(name="hostIP", default="")


class HostPort(NamedTuple):
    number: int
    protocol: str
    address: str

    def clashes_with(self, other: "HostPort") -> bool:
        addresses = {self.address, other.address}
        is_same_address = len(addresses) == 1 or not addresses.isdisjoint(("", "0.0.0.0"))
        return is_same_address and (self.number, self.protocol) == (other.number, other.protocol)


class Container(Fields):
    name: str
    ports: Sequence[Port] = ()
    resources: Resources = msgspec.field(default_factory=Resources)
    restart_policy: str = ""
    security_context: SecurityContext | None = None

    @property
    def is_sidecar(self) -> bool:
        """This means something only for an init container."""
        return self.restart_policy == "Always"

    @property
    def has_ticket(self) -> bool:
        claims = self.resources.claims
        return bool(claims) and any(use.name == names.TICKET for use in claims)

    @property
    def has_slot(self) -> bool:
        """Tells whether the kubelet asks the agent for its GPUs, by either route."""
        return names.SLOT in self.resources.limits or self.has_ticket


class _Requests(Fields):
    requests: dict[str, Quantity] | None = None


class ResourceStatus(Fields, kw_only=True):
    """What the kubelet has set aside, and what it has applied. Both can lag behind a resize."""

    allocated_resources: dict[str, Quantity] | None = None
    resources: _Requests | None = None


class ContainerStatus(ResourceStatus):
    name: str


class ConditionState(Fields):
    type: str
    status: str = ""
    reason: str = ""


class Affinity(Fields):
    preferred_during_scheduling_ignored_during_execution: list[Any] = []
    required_during_scheduling_ignored_during_execution: Any = None


class SpreadConstraint(Fields):
    when_unsatisfiable: str = ""
    topology_key: str = ""
    max_skew: int = 1
    min_domains: int | None = None
    label_selector: dict[str, Any] | None = None
    match_label_keys: list[str] = []
    node_affinity_policy: str | None = None
    node_taints_policy: str | None = None


class _ClaimName(Fields):
    claim_name: str = ""


class Volume(Fields):
    name: str = ""
    persistent_volume_claim: _ClaimName | None = None
    ephemeral: Fields | None = None


class PodSpec(Fields):
    containers: list[Container] = []
    init_containers: list[Container] = []
    node_name: str = ""
    scheduler_name: str = ""
    priority: int = 0
    priority_class_name: str = ""
    preemption_policy: str = ""
    active_deadline_seconds: int | None = None
    termination_grace_period_seconds: int = 30
    resources: Resources | None = None
    overhead: dict[str, Quantity] | None = None
    node_selector: dict[str, str] = {}
    tolerations: list[dict[str, Any]] = []
    volumes: Sequence[Volume] = ()
    affinity: dict[str, Affinity] = {}
    topology_spread_constraints: list[SpreadConstraint] = []
    resource_claims: Sequence[PodClaim] = ()
    scheduling_gates: Sequence[dict[str, str]] = ()
    # Kubernetes' own gangs: 1.35 has the first, and later versions the second.
    workload_ref: Any = None
    scheduling_group: dict[str, Any] | None = None


class _Mapping(Fields):
    container_name: str
    request_name: str


class MadeClaim(Fields):
    """The claim that the scheduler has made for the limits that stand for a DeviceClass."""

    resource_claim_name: str
    request_mappings: list[_Mapping] = []


class PodStatus(ResourceStatus):
    phase: str = ""
    qos_class: str = ""
    start_time: str | None = None
    nominated_node_name: str = ""
    extended_resource_claim_status: MadeClaim | None = None
    conditions: Sequence[ConditionState] = ()
    container_statuses: Sequence[ContainerStatus] = ()
    init_container_statuses: Sequence[ContainerStatus] = ()


class Pod(Object):
    spec: PodSpec = msgspec.field(default_factory=PodSpec)
    status: PodStatus = msgspec.field(default_factory=PodStatus)

    @property
    def full_name(self) -> str:
        return f"{self.metadata.namespace}/{self.metadata.name}"

    @property
    def all_containers(self) -> list[Container]:
        return self.spec.init_containers + self.spec.containers

    @property
    def finished(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def has_slot(self) -> bool:
        return any(each.has_slot for each in self.all_containers)

    @property
    def ticket(self) -> str:
        """Returns the name of the ResourceClaim that is the pod's ticket, or nothing."""
        for entry in self.spec.resource_claims:
            if entry.name == names.TICKET:
                return entry.resource_claim_name or ""
        return ""

    @property
    def claims(self) -> list[PodClaim]:
        """Returns the claims that the pod's author has named."""
        return [entry for entry in self.spec.resource_claims if entry.name != names.TICKET]

    @property
    def uses_claims(self) -> bool:
        """Tells whether it names a claim, or the scheduler makes one for it."""
        return bool(self.claims or self.status.extended_resource_claim_status) or any(
            resource.startswith(names.CLASS_RESOURCE)
            for container in self.all_containers
            for resource in container.resources.limits
        )

    @property
    def volume_claims(self) -> list[str]:
        """Returns the names of its PersistentVolumeClaims, also of those that are made for it."""
        volumes = self.spec.volumes
        made = [f"{self.metadata.name}-{volume.name}" for volume in volumes if volume.ephemeral]
        claims = filter(None, (volume.persistent_volume_claim for volume in volumes))
        return made + [claim.claim_name for claim in claims]

    @property
    def host_ports(self) -> tuple[HostPort, ...]:
        """Returns those of the containers that keep running."""
        containers = self.spec.containers
        if self.spec.init_containers:
            containers = containers + [c for c in self.spec.init_containers if c.is_sidecar]
        ports = [port for container in containers for port in container.ports if port.host_port]
        return tuple([HostPort(port.host_port, port.protocol, port.host_ip) for port in ports])

    @property
    def has_soft_preferences(self) -> bool:
        return any(
            affinity.preferred_during_scheduling_ignored_during_execution
            for affinity in self.spec.affinity.values()
        ) or any(
            constraint.when_unsatisfiable == "ScheduleAnyway"
            for constraint in self.spec.topology_spread_constraints
        )

    @property
    def is_ready(self) -> bool:
        return any(c.type == "Ready" and c.status == "True" for c in self.status.conditions)

    @property
    def is_unschedulable(self) -> bool:
        conditions = self.status.conditions
        return any(c.type == "PodScheduled" and c.reason == "Unschedulable" for c in conditions)

    def phases(self, among: Collection[str] | None = None) -> list[frozenset[str]]:
        """Returns the sets of containers that run at the same time; the lasting one comes last.

        among: only these containers. Each set repeats the sidecars, so name those that matter.
        """
        phases = []
        sidecars: set[str] = set()
        for container in self.spec.init_containers:
            if among is not None and container.name not in among:
                continue
            if container.is_sidecar:
                sidecars.add(container.name)
            else:
                phases.append(frozenset({container.name, *sidecars}))
        apps = [each.name for each in self.spec.containers if among is None or each.name in among]
        phases.append(frozenset(sidecars.union(apps)))
        return phases

    def lasting(self) -> frozenset[str]:
        """Returns the containers of the last phase."""
        sidecars = [each for each in self.spec.init_containers if each.is_sidecar]
        return frozenset(each.name for each in sidecars + self.spec.containers)

    def peak(self, amounts: Mapping[str, int]) -> int:
        """Returns the most that these containers' amounts come to in one phase."""
        lasting = peak = 0
        for container in self.spec.init_containers:
            peak = max(peak, lasting + (amount := amounts.get(container.name, 0)))
            lasting += amount * container.is_sidecar
        return max(peak, lasting + sum(amounts.get(each.name, 0) for each in self.spec.containers))
