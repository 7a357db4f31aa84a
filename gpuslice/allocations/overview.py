"""The fleet as people see it. The extender has it at hand; the commands can also work it out."""

from collections.abc import Iterable, Mapping, Sequence

import msgspec
from msgspec.structs import asdict, replace

from gpuslice.gpus.allocation import IDLE, Load
from gpuslice.gpus.fit import Room, free_beside, largest_request
from gpuslice.gpus.inventory import Gpu, Inventory, Mode
from gpuslice.gpus.mig import has_placements, layout, overlapping
from gpuslice.gpus.readings import NodeReading
from gpuslice.objects import names
from gpuslice.objects.node import CORDON, DEFAULT_TOLERATIONS, NodeLimits
from gpuslice.objects.resources import PODS, Footprint, Quantities, total_of
from gpuslice.objects.units import ALL_CORES, MAX_MEMORY_MIB
from gpuslice.requests import reasons
from gpuslice.teams.accounts import GpuType
from gpuslice.teams.quota import CORES, GPUS, MEMORY, UNLIMITED, Allowance

# In the place of a namespace, for what others have on a GPU, and for the part that they borrow.
OTHERS, BORROWERS = "(others)", "(borrowers)"


class Occupant(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True, gc=False):
    """A pod or a claim, on one GPU."""

    namespace: str
    name: str
    memory_mib: int = msgspec.field(name="memoryMiB")
    cores: int = 0
    containers: int = 1
    exclusive: bool = False
    is_claim: bool = msgspec.field(name="claim", default=False)
    used_mib: int | None = msgspec.field(name="usedMiB", default=None)
    # It is no pod, but room that is kept for a moved pod's replacement, or for a growth.
    is_reserved: bool = msgspec.field(name="reserved", default=False)
    # It is a pod that has no node yet, for which the room is held.
    is_held: bool = msgspec.field(name="held", default=False)
    # How many evicted borrowers have yet to leave that room.
    awaits_borrowers: int = 0
    gang: str = ""
    gang_size: int = 0
    # The limit of a spare pod, which is allocated nothing.
    spare_mib: int = msgspec.field(name="spareMiB", default=0)

    @classmethod
    def of(cls, namespace: str, name: str, load: Load, is_claim: bool = False) -> "Occupant":
        return cls(
            namespace, name, load.memory_mib, load.cores, load.containers, load.exclusive, is_claim
        )

    @classmethod
    def sum_of(
        cls, others: Sequence["Occupant"], namespace: str = OTHERS, name: str = ""
    ) -> "Occupant":
        """Returns what a tenant may know of other namespaces' occupants of one GPU."""
        total = cls.of(namespace, name, sum((each.load for each in others), IDLE))
        return replace(total, spare_mib=sum(each.spare_mib for each in others))

    @property
    def load(self) -> Load:
        return Load(self.memory_mib, self.cores, self.containers, self.exclusive)

    @property
    def is_sum(self) -> bool:
        return self.namespace in (OTHERS, BORROWERS)


class GpuView(Gpu, frozen=True, kw_only=True, omit_defaults=True):
    occupants: tuple[Occupant, ...] = msgspec.field(name="tenants", default=())
    used_mib: int | None = msgspec.field(name="usedMiB", default=None)
    # The priority of the pending pod for which it is reserved. Only a higher one gets past that.
    reserved_at: int | None = None
    # Whether it is a MIG placement that overlaps an allocated one.
    is_overlapped: bool = msgspec.field(name="overlapped", default=False)
    # What another spare pod could have. None if the GPU takes no spare pods.
    spare_mib: int | None = msgspec.field(name="spareMiB", default=None)

    def is_reserved_against(self, priority: int | None) -> bool:
        """Judges a pod that is created now. With no priority, it heeds no reservation."""
        return (
            priority is not None and self.reserved_at is not None and priority <= self.reserved_at
        )

    @property
    def allocated_mib(self) -> int:
        return sum(each.memory_mib for each in self.occupants)

    @property
    def room(self) -> Room:
        if self.is_overlapped:
            return Room(0, 0, 0)
        return free_beside(sum((each.load for each in self.occupants), IDLE), self)


class NodeView(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    name: str
    gpus: tuple[GpuView, ...] = msgspec.field(name="cards", default=())
    mode: Mode = "shares"
    # Why it takes no GPU pods.
    problem: str = ""
    agent: str = ""
    # None is unknown.
    free_cpu_milli: int | None = None
    free_ram_mib: int | None = None
    # What its pods request of the Node's allocatable resources, in all. None is unknown.
    requested: dict[str, int] | None = None
    # Why kube-scheduler sends it no GPU pod that has only the tolerations that all of them get.
    unschedulable: str = ""

    @property
    def is_listed(self) -> bool:
        """A node without GPUs is of no interest, unless its GPUNode may be hiding some."""
        return bool(self.gpus) or self.problem.startswith(reasons.unreadable_inventory(""))

    def why_closed(self, gpu: GpuView) -> str:
        """Returns why it is closed to an ordinary new pod, or nothing."""
        reserved = "reserved: for a pending pod" if gpu.is_reserved_against(0) else ""
        return self.state_of(gpu) or self.unschedulable or reserved

    def state_of(self, gpu: GpuView) -> str:
        """Returns nothing if the GPU takes pods."""
        if not gpu.healthy:
            return f"unhealthy: {gpu.problem}"
        return "cordoned" if gpu.cordoned else self.problem and f"closed: {self.problem}"

    def largest_on(self, gpu: GpuView, allowance: Allowance = UNLIMITED) -> tuple[int, int]:
        """Returns the memory and cores of the largest request that the node's mode would place."""
        if self.unschedulable or self.state_of(gpu) or gpu.is_reserved_against(0):
            return 0, 0
        most = {MEMORY: MAX_MEMORY_MIB, CORES: ALL_CORES, GPUS: 1}
        for limit, left in allowance.limits if self.mode == "shares" else ():
            if limit.applies_to(GpuType(gpu.vendor, gpu.model)):
                most[limit.amount] = min(most[limit.amount], max(left, 0))
        if gpu.unified and self.mode == "shares" and self.free_ram_mib is not None:
            most[MEMORY] = min(most[MEMORY], max(self.free_ram_mib, 0))
        bounds = most[MEMORY] * most[GPUS], most[CORES]
        return largest_request(gpu, gpu.room, self.mode, bounds)

    def with_limits(
        self, limits: NodeLimits | None, pods: Iterable[Quantities], tolerated: Sequence[str] = ()
    ) -> "NodeView":
        """`tolerated` has the keys of the NoSchedule taints that admission lets GPU pods past."""
        if not limits:
            return self
        requested = {name: n for name, n in total_of(pods).items() if name in limits.allocatable}
        cause = _why_unschedulable(limits, requested, self.mode, tolerated)
        gpus = self.gpus
        if not limits.allocatable.get(names.SLOT):
            # Its agent is away, so nobody would evict a spare pod.
            gpus = tuple(replace(gpu, spare_mib=gpu.spare_mib and 0) for gpu in gpus)
        return replace(self, gpus=gpus, requested=requested, unschedulable=cause)

    def with_gpus(self, gpus: Iterable[GpuView]) -> "NodeView":
        """Takes GPUs whose occupants have changed."""
        gpus = tuple(gpus)
        return replace(self, gpus=_with_overlaps(gpus, (gpu.id for gpu in gpus if gpu.occupants)))

    def for_spare_pods(self) -> "NodeView":
        """Returns a view in which only the spare memory is free."""

        def as_seen(gpu: GpuView) -> GpuView:
            rest = gpu.memory_mib - gpu.outside_mib - (gpu.spare_mib or 0)
            taken = Occupant(OTHERS, "", rest, containers=0)
            return replace(gpu, occupants=(taken,), reserved_at=None)

        return replace(self, gpus=tuple(map(as_seen, self.gpus)))

    def laid_out(self) -> "NodeView":
        """Returns a view to show or add up. What fits must be judged on the full view."""
        if not has_placements(self.gpus):
            return self
        allocated = {gpu.id for gpu in self.gpus if gpu.occupants}
        gpus = [gpu for gpu in self.gpus if gpu.occupants or not gpu.is_overlapped]
        return replace(self, gpus=tuple(layout(gpus, allocated)))

    def with_use(self, reading: NodeReading) -> "NodeView":
        return replace(self, gpus=tuple(_with_use(gpu, reading) for gpu in self.gpus))


def node_view(
    name: str,
    inventory: Inventory | str,
    occupants: Mapping[str, Iterable[Occupant]],
    requested: Footprint,
    fault: str = "",
    spare_mib: Mapping[str, int] = {},
) -> NodeView:
    """occupants and spare_mib: by GPU id. fault: why a pod's record blocks the node."""
    if isinstance(inventory, str):
        return NodeView(name, problem=inventory)
    gpus = tuple(
        GpuView(
            **asdict(gpu),
            occupants=tuple(sorted(occupants.get(gpu.id, ()), key=_by_name)),
            spare_mib=spare_mib.get(gpu.id),
        )
        for gpu in inventory.gpus
    )
    return NodeView(
        name,
        _with_overlaps(gpus, (gpu for gpu, own in occupants.items() if own)),
        inventory.mode,
        fault or inventory.problem,
        inventory.agent,
        inventory.cpu_milli - requested.cpu_milli if inventory.cpu_milli else None,
        inventory.ram_mib - requested.ram_mib if inventory.ram_mib else None,
    )


def _with_overlaps(gpus: tuple[GpuView, ...], allocated: Iterable[str]) -> tuple[GpuView, ...]:
    if not has_placements(gpus):
        return gpus
    taken = {index for gpu in allocated for index in overlapping(gpu, gpus)}
    return tuple(replace(gpu, is_overlapped=n in taken) for n, gpu in enumerate(gpus))


def _why_unschedulable(
    limits: NodeLimits, requested: Quantities, mode: Mode, tolerated: Sequence[str]
) -> str:
    # A pod that has only a claim does not pass through admission.
    keys = tolerated if mode == "shares" else ()
    added = [{"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in keys]
    taints = limits.untolerated([*DEFAULT_TOLERATIONS, *added])
    if CORDON in taints:
        return "cordoned: the Node is unschedulable"
    if taints:
        return f"tainted: {', '.join(map(str, taints))}"
    for name in (PODS, names.SLOT) if mode == "shares" else (PODS,):
        if not (allocatable := limits.allocatable.get(name, 0)):
            return f"closed: the Node has no allocatable {name}"
        if requested.get(name, 0) >= allocatable:
            return f"full: all {allocatable} of the Node's {name} are taken"
    return ""


def _by_name(pod: Occupant) -> tuple[str, str]:
    return pod.namespace, pod.name


def _with_use(gpu: GpuView, reading: NodeReading) -> GpuView:
    if not (seen := reading.get(gpu.id)):
        return gpu
    used: dict[tuple[str, str, bool], int] = {}
    for each in seen.containers:
        if each.used_mib is not None:
            used[each.holder] = used.get(each.holder, 0) + each.used_mib
    occupants = (
        replace(t, used_mib=used.get((t.namespace, t.name, t.is_claim))) for t in gpu.occupants
    )
    return replace(gpu, occupants=tuple(occupants), used_mib=seen.used_mib)
