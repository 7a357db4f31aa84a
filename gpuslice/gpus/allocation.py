"""The record of which GPUs a pod holds, and what that comes to on each GPU."""

from collections.abc import Callable, Iterable
from typing import Annotated, Literal

import msgspec

from gpuslice.objects import names
from gpuslice.objects.pod import Pod
from gpuslice.objects.units import ALL_CORES, MAX_MEMORY_MIB


class Grant(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    """One container's share of one GPU."""

    gpu: Annotated[str, msgspec.Meta(min_length=1)]
    # 0 for a spare pod, which has only a limit.
    memory_mib: Annotated[int, msgspec.Meta(ge=0, le=MAX_MEMORY_MIB)] = msgspec.field(
        name="memoryMiB"
    )
    cores: Annotated[int, msgspec.Meta(ge=0, le=ALL_CORES)]
    # How far it may burst. 0: not at all.
    limit_mib: Annotated[int, msgspec.Meta(ge=0, le=MAX_MEMORY_MIB)] = msgspec.field(
        name="limitMiB", default=0
    )


class Allocation(msgspec.Struct, frozen=True):
    version: Literal[1]
    containers: dict[str, list[Grant]]

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()

    @property
    def grants(self) -> list[Grant]:
        return [grant for own in self.containers.values() for grant in own]

    @property
    def is_spare(self) -> bool:
        return not any(grant.memory_mib for grant in self.grants)

    def as_spare(self) -> "Allocation":
        """Makes a limit of each share."""
        return self._with(lambda grant: Grant(grant.gpu, 0, 0, grant.memory_mib))

    def beyond_shares(self) -> "Allocation | None":
        """Makes a share of how far each container may burst. None if none may."""
        if not any(grant.limit_mib for grant in self.grants):
            return None
        return self._with(lambda g: Grant(g.gpu, max(g.limit_mib - g.memory_mib, 0), 0))

    def _with(self, change: Callable[[Grant], Grant]) -> "Allocation":
        return Allocation(1, {name: [*map(change, own)] for name, own in self.containers.items()})


class Load(msgspec.Struct, frozen=True, gc=False):
    """What is allocated on one GPU."""

    memory_mib: int = 0
    cores: int = 0
    containers: int = 0
    exclusive: bool = False

    def __add__(self, other: "Load") -> "Load":
        return Load(
            self.memory_mib + other.memory_mib,
            self.cores + other.cores,
            self.containers + other.containers,
            self.exclusive or other.exclusive,
        )

    def peak(self, other: "Load") -> "Load":
        return Load(
            max(self.memory_mib, other.memory_mib),
            max(self.cores, other.cores),
            max(self.containers, other.containers),
            self.exclusive or other.exclusive,
        )


IDLE = Load()

_decode = msgspec.json.Decoder(Allocation).decode


class UnreadableAllocation(ValueError):
    pass


def read_allocation(pod: Pod) -> Allocation | None:
    text = pod.metadata.annotations.get(names.ALLOCATION)
    if text is None:
        return None
    try:
        allocation = _decode(text)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise UnreadableAllocation(str(error)) from None
    if not allocation.containers or not all(allocation.containers.values()):
        raise UnreadableAllocation("it names no GPU")
    if not allocation.containers.keys() <= {each.name for each in pod.all_containers}:
        raise UnreadableAllocation("it names a container that the pod does not have")
    grants = allocation.grants
    if not all(grant.memory_mib for grant in grants) and any(
        grant.memory_mib or grant.cores or not grant.limit_mib for grant in grants
    ):
        raise UnreadableAllocation("it has a share of no memory, and is not that of a spare pod")
    return allocation


def peak_loads(allocation: Allocation, phases: Iterable[frozenset[str]]) -> dict[str, Load]:
    """Returns by GPU id the most that the pod's containers hold at any one time."""
    peaks: dict[str, Load] = {}
    for phase in phases:
        loads: dict[str, Load] = {}
        for container in phase:
            loads |= _added(loads, allocation.containers.get(container, ()))
        _raise_peaks(peaks, loads)
    return peaks


def pod_loads(allocation: Allocation, pod: Pod) -> dict[str, Load]:
    """Returns the peak loads over all phases of a pod, in one pass."""
    grants = allocation.containers
    peaks: dict[str, Load] = {}
    lasting: dict[str, Load] = {}
    for container in pod.spec.init_containers:
        if container.name in grants:
            loads = _added(lasting, grants[container.name])
            _raise_peaks(lasting if container.is_sidecar else peaks, loads)
    for container in pod.spec.containers:
        if container.name in grants:
            lasting |= _added(lasting, grants[container.name])
    _raise_peaks(lasting, peaks)
    return lasting


def loads_beyond_share(allocation: Allocation, pod: Pod) -> dict[str, Load]:
    """Returns the peak loads of what the limits allow beyond the shares."""
    return pod_loads(beyond, pod) if (beyond := allocation.beyond_shares()) else {}


def _added(loads: dict[str, Load], grants: Iterable[Grant]) -> dict[str, Load]:
    """Returns the new totals of the GPUs that the grants are on."""
    totals: dict[str, Load] = {}
    for grant in grants:
        if not grant.memory_mib:
            continue
        load = Load(grant.memory_mib, grant.cores, 1, grant.cores == ALL_CORES)
        before = totals.get(grant.gpu) or loads.get(grant.gpu)
        totals[grant.gpu] = before + load if before else load
    return totals


def _raise_peaks(peaks: dict[str, Load], loads: dict[str, Load]) -> None:
    for gpu, load in loads.items():
        peaks[gpu] = peaks[gpu].peak(load) if gpu in peaks else load
