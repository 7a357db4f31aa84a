"""HAMi's record of a pod. Anyone may write it, so it counts only as far as the limits allow."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from gpuslice.gpus.allocation import IDLE, Allocation, Grant, Load, UnreadableAllocation
from gpuslice.gpus.inventory import MAX_GPUS, Gpu
from gpuslice.hami import options as hami_options
from gpuslice.objects import names
from gpuslice.objects.pod import Container, Pod
from gpuslice.objects.resources import number_in
from gpuslice.objects.units import ALL_CORES, MAX_MEMORY_MIB
from gpuslice.objects.vendors import BY_RECORD, VENDORS

RECORDS = {vendor.name: key for key, vendor in BY_RECORD.items()}

# Id, type, MiB and cores. A MIG slice's id is its GPU's, with a suffix in brackets.
_DEVICE = re.compile(r"([^,\[]{1,128}+)(?:\[[^,]*\])?,[^,]*+,([0-9]{1,10}),([0-9]{1,10})(?:,.*)?")
# HAMi 2.5 writes this for a container with no GPU.
_NO_DEVICE = ",,0,0"
_NOT_COUNTS = frozenset((*names.SHARE_LIMITS, names.HAMI_PRIORITY))
# HAMi multiplies a memory limit by its setting memoryFactor, which we cannot read.
_MEMORY_FACTORS = frozenset((*range(2, 11), 1000, 1024))
# Of one pod. By default HAMi puts 10 on a GPU.
MAX_SHARES = 256


def _devices_in(entry: str) -> list[str]:
    return [device for device in entry.split(":") if device and device != _NO_DEVICE]


def _grant_of(key: str, device: str, container: Container) -> Grant:
    if not (match := _DEVICE.fullmatch(device)):
        raise UnreadableAllocation(f"{key} is not in HAMi's format")
    vendor, cores = BY_RECORD[key], int(match[3])
    if vendor.has_compute_units and cores:
        # That figure is compute units. The percentage stands in the limit; without one it is all.
        cores = int(number_in(container.resources.limits.get(vendor.cores, ALL_CORES)))
    return Grant(match[1], min(max(int(match[2]), 1), MAX_MEMORY_MIB), min(cores, ALL_CORES))


class Ceiling(NamedTuple):
    """One container's limits for one vendor."""

    container: str
    gpus: int
    # On each GPU. With a percentage, that depends on the GPU and is not known here.
    memory_mib: int
    percent: int
    cores: int | None

    def allows(self, memory_mib: int, cores: int) -> bool:
        factor, rest = divmod(memory_mib, self.memory_mib)
        if memory_mib > self.memory_mib and (rest or factor not in _MEMORY_FACTORS):
            return False
        # Where none are stated, HAMi gives its setting defaultCores.
        return cores <= self.cores if self.cores is not None else cores < ALL_CORES


def _ceiling_of(container: Container, vendor: str) -> Ceiling | None:
    """Returns None if it asks HAMi for no GPU of that vendor."""
    own = VENDORS[vendor]
    prefix = own.count.partition("/")[0] + "/"
    if prefix not in "".join(container.resources.limits):
        return None
    limits = {k: v for k, v in container.resources.limits.items() if k.startswith(prefix)}
    # HAMi can be installed with another name for the count.
    count_key = own.count
    if count_key not in limits:
        count_key = min(limits.keys() - _NOT_COUNTS, default="")
    if not count_key and limits.keys().isdisjoint(names.SHARE_LIMITS):
        return None

    def amount(key: str, most: int) -> int:
        return min(int(number_in(limits[key])), most) if key in limits else 0

    if not (gpus := amount(count_key, MAX_GPUS) if count_key else 1):
        return None
    memory = amount(own.memory, MAX_MEMORY_MIB)
    percent = (not memory and amount(own.percentage or "", 100)) or 100
    cores = None
    if own.cores in limits:
        cores = amount(own.cores, ALL_CORES)
    elif own.has_compute_units or (not memory and percent == 100):
        cores = ALL_CORES
    return Ceiling(container.name, gpus, memory or MAX_MEMORY_MIB, percent, cores)


def could_be_from_hami(pod: Pod) -> bool:
    """Tells whether anything but its limits rules out that HAMi placed the pod."""
    scheduler, limits = pod.spec.scheduler_name, [c.resources.limits for c in pod.all_containers]
    if scheduler == names.SCHEDULER or pod.has_slot:
        return False
    # HAMi can extend the default scheduler. A bare count there is for the vendor's own plugin.
    return (
        scheduler not in ("", "default-scheduler")
        or hami_options.BIND_PHASE in pod.metadata.annotations
        or any(key in each for each in limits if each for key in names.SHARE_LIMITS)
    )


_Asking = list[tuple[Container, Ceiling]]


class HamiAllocation(msgspec.Struct, frozen=True):
    """Its GPUs have HAMi's ids, which allocation_on and loads_on match to a node's."""

    allocation: Allocation
    # By id.
    vendors: dict[str, str]
    percents: dict[str, int]
    # The record had more than the pod's limits allow.
    is_cut: bool = False
    # The record cannot be read, so the amounts are the limits and the ids may be no GPU's.
    is_estimate: bool = False

    def gpus_for(self, gpus: Sequence[Gpu]) -> dict[str, list[Gpu]]:
        """A share on an AMD GPU that we cannot name might be on any, so its id gets them all."""
        by_id: dict[tuple[str, str], Gpu] = {(device.id, device.vendor): device for device in gpus}
        foreign = [device for device in gpus if VENDORS[device.vendor].has_foreign_ids]
        unnamed = {
            vendor: iter([c for c in gpus if c.vendor == vendor and c.id not in self.vendors])
            for vendor in RECORDS
        }
        found = {}
        for gpu, vendor in self.vendors.items():
            if device := by_id.get((gpu, vendor)):
                found[gpu] = [device]
            elif self.is_estimate:
                found[gpu] = list(itertools.islice(unnamed[vendor], 1))
            else:
                found[gpu] = [device for device in foreign if device.vendor == vendor]
        return found

    def memory_on(self, device: Gpu, gpu: str, recorded_mib: int) -> int:
        part = device.memory_mib * self.percents[gpu] // 100
        # HAMi takes its percentage of a larger size, which it can also be told to scale.
        return min(recorded_mib if recorded_mib <= 2 * part else part, device.memory_mib)

    def allocation_on(self, gpus: Sequence[Gpu]) -> Allocation:
        """Returns it with the node's own ids and amounts."""
        places = self.gpus_for(gpus)

        def matched(grants: list[Grant]) -> list[Grant]:
            by_gpu = {
                gpu.id: Grant(gpu.id, self.memory_on(gpu, own.gpu, own.memory_mib), own.cores)
                for own in grants
                for gpu in places[own.gpu]
            }
            return list(by_gpu.values())

        return Allocation(
            1, {name: matched(own) for name, own in self.allocation.containers.items()}
        )

    def loads_on(self, loads: dict[str, Load], gpus: Sequence[Gpu]) -> dict[str, Load]:
        """Returns the loads by the node's own ids."""
        placed: dict[str, Load] = {}
        for gpu, own in self.gpus_for(gpus).items():
            load = loads[gpu]
            for device in own:
                memory = self.memory_on(device, gpu, load.memory_mib)
                here = Load(memory, load.cores, load.containers, load.exclusive)
                placed[device.id] = placed.get(device.id, IDLE).peak(here)
        return placed


def read_within_limits(pod: Pod) -> HamiAllocation | None:
    """Raises UnreadableAllocation only if a container asks for the record's vendor."""
    shares, is_cut = [], False
    for vendor, text, asking in _records(pod):
        if max(text.count(":"), text.count(";")) > MAX_SHARES + len(pod.all_containers):
            raise UnreadableAllocation(f"{RECORDS[vendor]} is longer than HAMi writes it")
        entries = [_devices_in(entry) for entry in text.removesuffix(";").split(";")]
        if (recorded := sum(map(len, entries))) > MAX_SHARES:
            raise UnreadableAllocation(f"{RECORDS[vendor]} has more than {MAX_SHARES} shares")
        for (container, ceiling), devices in _owners(pod, asking, entries):
            grants = {g.gpu: g for g in (_grant_of(RECORDS[vendor], d, container) for d in devices)}
            for grant in itertools.islice(grants.values(), ceiling.gpus):
                is_allowed = ceiling.allows(grant.memory_mib, grant.cores)
                shares.append((vendor, ceiling, grant if is_allowed else _cut(grant, ceiling)))
                recorded -= is_allowed
        is_cut |= recorded > 0
    return _joined(shares, is_cut=is_cut) if shares else None


def estimate_from_limits(pod: Pod) -> HamiAllocation:
    """Stands in for an unreadable record: the limits, on the GPUs that it seems to name."""
    shares: list[tuple[str, Ceiling, Grant]] = []
    for vendor, text, asking in _records(pod):
        devices = text.replace(";", ":").split(":", MAX_SHARES)[:MAX_SHARES]
        named = filter(None, (device.partition(",")[0][:128] for device in devices))
        # No id of HAMi's has a comma.
        ids = itertools.chain(dict.fromkeys(named), (f"{vendor},{n}" for n in itertools.count()))
        each_gpu = (ceiling for _, ceiling in asking for _ in range(ceiling.gpus))
        for ceiling, gpu in zip(itertools.islice(each_gpu, MAX_SHARES), ids, strict=False):
            shares.append((vendor, ceiling, Grant(gpu, ceiling.memory_mib, ceiling.cores or 0)))
    return _joined(shares, is_estimate=True)


def _records(pod: Pod) -> Iterator[tuple[str, str, _Asking]]:
    """Yields each with its vendor, and the containers that ask for that, the apps first."""
    containers = pod.spec.containers + pod.spec.init_containers
    for vendor, key in RECORDS.items():
        if text := pod.metadata.annotations.get(key, "").strip():
            ceilings = ((c, _ceiling_of(c, vendor)) for c in containers if c.resources.limits)
            asking = ((container, ceiling) for container, ceiling in ceilings if ceiling)
            if first := list(itertools.islice(asking, MAX_SHARES)):
                yield vendor, text, first


def _owners(
    pod: Pod, asking: _Asking, entries: list[list[str]]
) -> list[tuple[tuple[Container, Ceiling], list[str]]]:
    """Older releases have no entries for init containers, and the oldest no empty ones."""
    by_name = {each[0].name: each for each in asking}
    for containers in (pod.all_containers, pod.spec.containers):
        if len(containers) == len(entries):
            own = [(c.name, entry) for c, entry in zip(containers, entries, strict=True) if entry]
            if all(name in by_name for name, _ in own):
                return [(by_name[name], entry) for name, entry in own]
    devices = itertools.chain.from_iterable(entries)
    return [(each, list(itertools.islice(devices, each[1].gpus))) for each in asking]


def _cut(grant: Grant, ceiling: Ceiling) -> Grant:
    memory, cores = min(grant.memory_mib, ceiling.memory_mib), min(grant.cores, ceiling.cores or 0)
    return Grant(grant.gpu, memory, cores)


def _joined(
    shares: list[tuple[str, Ceiling, Grant]], *, is_cut: bool = False, is_estimate: bool = False
) -> HamiAllocation:
    grants: dict[str, list[Grant]] = {}
    vendors: dict[str, str] = {}
    percents: dict[str, int] = {}
    for vendor, ceiling, grant in shares:
        if vendors.setdefault(grant.gpu, vendor) == vendor:
            grants.setdefault(ceiling.container, []).append(grant)
            percents[grant.gpu] = percents.get(grant.gpu, 0) + ceiling.percent
    return HamiAllocation(Allocation(1, grants), vendors, percents, is_cut, is_estimate)
