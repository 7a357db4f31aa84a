"""ResourceClaims: what the scheduler has allocated to one, and who has which part of that."""

import functools
import hashlib
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec

from gpuslice.allocations.overview import Occupant
from gpuslice.gpus.allocation import Load
from gpuslice.gpus.inventory import Gpu
from gpuslice.gpus.request import ContainerRequest, RequestError
from gpuslice.objects import names
from gpuslice.objects.pod import Fields, Metadata, Object, Quantity
from gpuslice.objects.pod_details import PodDetails
from gpuslice.objects.resources import number_in
from gpuslice.objects.units import ALL_CORES, MAX_MEMORY_MIB, MIB, WHOLE_GPU
from gpuslice.requests.parsing import read_request


@functools.lru_cache(4096)
def device_name(gpu_id: str) -> str:
    """Returns a name that is a DNS label."""
    name = re.sub("[^a-z0-9]+", "-", gpu_id.lower()).strip("-")
    return name if 0 < len(name) <= 63 else hashlib.sha256(gpu_id.encode()).hexdigest()[:32]


class Claimed(msgspec.Struct, frozen=True, rename="camel"):
    """What a claim has of one GPU. The agent stores these."""

    request: str
    gpu: str
    memory_mib: int
    cores: int
    card_mib: int
    # For monitoring: it gets the GPU, and allocates nothing.
    is_admin: bool = False

    @property
    def load(self) -> Load:
        return Load() if self.is_admin else Load(self.memory_mib, self.cores, 1)


class Result(Fields):
    request: str
    driver: str
    # The node's name.
    pool: str
    device: str
    consumed_capacity: dict[str, Quantity] | None = None
    admin_access: bool | None = None

    def on(self, gpus: Sequence[Gpu]) -> Claimed | None:
        gpu = next((each for each in gpus if device_name(each.id) == self.device), None)
        if not gpu:
            return None
        memory, cores = gpu.memory_mib, ALL_CORES
        if consumed := self.consumed_capacity:
            # The limiter's files hold bytes in 64 bits.
            memory = math.ceil(min(number_in(consumed.get("memory", 0)) / MIB, MAX_MEMORY_MIB))
            cores = math.ceil(min(number_in(consumed.get("cores", 0)), ALL_CORES))
        # After the slash comes which of several alternatives was taken.
        request = self.request.partition("/")[0]
        return Claimed(request, gpu.id, memory, cores, gpu.memory_mib, bool(self.admin_access))


class _Devices(Fields):
    results: list[Result] = []


class _Allocation(Fields):
    devices: _Devices = msgspec.field(default_factory=_Devices)


class _Consumer(Fields):
    resource: str = ""
    name: str = ""
    uid: str = ""


class _Status(Fields):
    allocation: _Allocation | None = None
    reserved_for: list[_Consumer] = []


class ResourceClaim(Object):
    status: _Status = msgspec.field(default_factory=_Status)

    @property
    def results(self) -> list[Result]:
        """Returns the results of our driver."""
        allocation = self.status.allocation or _Allocation()
        return [each for each in allocation.devices.results if each.driver == names.DRIVER]

    @property
    def ticket_holder(self) -> Metadata | None:
        """Returns the pod whose ticket this is, if it is one."""
        results = (self.status.allocation or _Allocation()).devices.results
        if self.status.reserved_for and results and results[0].driver == names.TICKET_DRIVER:
            pod = self.status.reserved_for[0]
            return Metadata(pod.name, self.metadata.namespace, pod.uid)
        return None

    @property
    def pod_names(self) -> list[str]:
        return [each.name for each in self.status.reserved_for if each.resource == "pods"]

    def occupants(self, gpus: Sequence[Gpu]) -> Iterator[tuple[str, Occupant]]:
        """Yields each with the id of its GPU, which is one of the claim's node."""
        loads: dict[str, Load] = {}
        for claimed in filter(None, (each.on(gpus) for each in self.results)):
            loads[claimed.gpu] = loads.get(claimed.gpu, Load()) + claimed.load
        for gpu, load in loads.items():
            if load.containers:
                yield gpu, Occupant.of(self.metadata.namespace, self.metadata.name, load, True)


class Portion(NamedTuple):
    """One container's part of what a claim has of one GPU."""

    pod: PodDetails
    container: str
    gpu: str
    memory_mib: int
    limit_mib: int
    cores: int
    # It states no amount, and has what is left together with others like it.
    is_pooled: bool = False
    # It states more than was left when it came.
    is_short: bool = False


def portions(claim: str, claimed: Claimed, pods: Iterable[PodDetails]) -> Iterator[Portion]:
    """The pods are of the claim's namespace. The one that came first is served first."""
    if claimed.is_admin:
        return
    users = []
    for pod in sorted(pods, key=_arrival):
        if own := pod.users_of(claim, claimed.request):
            amounts, staying = _stated(pod), pod.lasting()
            users += [(pod, name, amounts.get(name), name in staying) for name in own]
    lasting = sum(stays for *_, stays in users)
    gpu, whole, left = claimed.gpu, claimed.memory_mib, claimed.memory_mib
    cores = math.ceil(claimed.cores / max(lasting, 1)) if claimed.cores < ALL_CORES else 0
    pool = []
    for pod, name, stated, stays in users:
        if stated:
            asked = stated.memory.on(claimed.card_mib)
            limit = max(
                asked, stated.memory_limit.on(claimed.card_mib) if stated.memory_limit else 0
            )
            share = min(asked, left if stays else whole)
            left -= share * stays
            yield Portion(pod, name, gpu, share, min(limit, whole), cores, is_short=share < asked)
        elif stays:
            pool.append((pod, name))
        else:
            yield Portion(pod, name, gpu, whole, whole, cores)
    for pod, name in pool:
        yield Portion(pod, name, gpu, left // len(pool), whole, cores, is_pooled=True)


def _arrival(pod: PodDetails) -> tuple[str, str, str]:
    """When it was bound, so that a pod which waited long takes nothing from one that runs."""
    created, scheduled = pod.metadata.creation_timestamp or "", pod.condition("PodScheduled")
    # A pod with no admission record has its place by its creation.
    is_by_binding = names.ADMISSION in pod.metadata.annotations and scheduled.status == "True"
    return (is_by_binding and scheduled.last_transition_time) or created, created, pod.full_name


def _stated(pod: PodDetails) -> dict[str, ContainerRequest]:
    try:
        request = read_request(pod)
    except RequestError:
        # An annotation can have been changed since admission.
        return {}
    containers = request.containers if request else ()
    return {each.name: each for each in containers if each.memory != WHOLE_GPU}
