"""What some pods have of which GPUs, as far as the user may see."""

import contextlib
from collections.abc import Sequence

import msgspec

from gpuslice.allocations.claims import ResourceClaim
from gpuslice.allocations.holdings import holdings
from gpuslice.allocations.overview import NodeView
from gpuslice.allocations.records import record_of
from gpuslice.gpus.readings import ContainerReading, Readings
from gpuslice.kube.client import ApiError
from gpuslice.objects.pod_details import PodDetails
from gpuslice_cli.fleet.source import NotAllowed, Source, remark_on_use


class ContainerShare(msgspec.Struct, kw_only=True, rename="camel"):
    name: str
    memory_mib: int | None = msgspec.field(name="memoryMiB", default=None)
    limit_mib: int | None = msgspec.field(name="limitMiB", default=None)
    used_mib: int | None = msgspec.field(name="usedMiB", default=None)
    cores: int | None = None


class PodGpu(msgspec.Struct, kw_only=True, rename="camel"):
    """None and the empty text are unknown."""

    gpu: str
    model: str = ""
    claim: str = ""
    memory_mib: int | None = msgspec.field(name="memoryMiB", default=None)
    limit_mib: int | None = msgspec.field(name="limitMiB", default=None)
    used_mib: int | None = msgspec.field(name="usedMiB", default=None)
    cores: int | None = None
    is_whole: bool = msgspec.field(name="whole", default=False)
    is_spare: bool = msgspec.field(name="spare", default=False)
    enforcement: str = ""
    containers: list[ContainerShare] = []

    def by_container(self) -> list[ContainerShare]:
        """Makes a table's rows. With one container or none known, the amounts are the pod's own."""
        if len(self.containers) > 1:
            return self.containers
        amounts = {
            key: getattr(self, key) for key in ("memory_mib", "limit_mib", "used_mib", "cores")
        }
        return [ContainerShare(name=self.containers[0].name if self.containers else "-", **amounts)]


async def gpus_of(
    source: Source, pods: Sequence[PodDetails]
) -> tuple[dict[str, list[PodGpu]], str]:
    """Returns them by the pod's full name, and a remark on what is missing."""
    claims: list[ResourceClaim] = []
    if any(pod.uses_claims for pod in pods):
        with contextlib.suppress(ApiError):
            claims = await source.claims(source.namespace)
    wanted = {pod.spec.node_name for pod in pods if may_have_gpus(pod)}
    nodes: dict[str, NodeView] = {}
    readings: Readings = {}
    try:
        nodes = {each.name: each for each in await source.nodes() if each.name in wanted}
        readings = await source.readings(list(nodes.values()))
        note = remark_on_use(list(nodes.values()), readings)
    except NotAllowed as refusal:
        note = f"Models and use are left out: {refusal}."

    found: dict[str, list[PodGpu]] = {pod.full_name: [] for pod in pods}
    gpus = {name: node.gpus for name, node in nodes.items()}
    for held in holdings(pods, claims, gpus):
        if not held.pod:
            continue
        if held.is_unreadable:
            found[f"{held.namespace}/{held.pod}"] = [PodGpu(gpu="unreadable")]
            continue
        own = PodGpu(
            gpu=held.gpu, claim=held.claim, memory_mib=held.load.memory_mib, cores=held.load.cores
        )
        if held.spare_mib:
            own.is_spare, own.limit_mib = True, held.spare_mib
        for gpu in gpus.get(held.node, ()):
            if gpu.id == held.gpu:
                own.model, own.enforcement = gpu.model, gpu.enforcement
                own.is_whole = held.load.memory_mib >= gpu.memory_mib
        own.containers = [
            ContainerShare(name=name, memory_mib=memory, cores=cores)
            for name, memory, cores in held.containers
        ]
        seen = readings.get(held.node, {}).get(held.gpu)
        _add_use(
            own, [c for c in (seen.containers if seen else ()) if (c.namespace, c.pod) == held[2:4]]
        )
        found[f"{held.namespace}/{held.pod}"].append(own)
    # Without its GPU, a claim's size is not known.
    by_name = {(each.metadata.namespace, each.metadata.name): each for each in claims}
    for pod in pods:
        for name in pod.claim_names.values() if pod.spec.node_name not in nodes else ():
            claim = by_name.get((pod.metadata.namespace, name), ResourceClaim())
            for each in claim.results:
                users = pod.users_of(name, each.request.partition("/")[0])
                shares = [ContainerShare(name=user) for user in users]
                found[pod.full_name].append(PodGpu(gpu=each.device, claim=name, containers=shares))
    return found, note


def may_have_gpus(pod: PodDetails) -> bool:
    return record_of(pod) is not None or pod.has_slot or pod.uses_claims


def gpu_containers_of(pod: PodDetails, gpus: Sequence[PodGpu]) -> list[str]:
    """Returns the containers that have a GPU, or that ask for one."""
    if named := [each.name for gpu in gpus for each in gpu.containers]:
        return list(dict.fromkeys(named))
    return [
        each.name
        for each in pod.containers_with_env
        if each.has_slot or (each.resources.claims and not pod.has_slot)
    ]


def _add_use(gpu: PodGpu, containers: Sequence[ContainerReading]) -> None:
    if running := [each for each in containers if each.used_mib is not None]:
        gpu.used_mib = sum(each.used_mib or 0 for each in running)
        gpu.limit_mib = sum(each.limit_mib for each in running)
    for share in gpu.containers:
        for each in (each for each in running if each.container == share.name):
            share.used_mib, share.limit_mib = each.used_mib, each.limit_mib
