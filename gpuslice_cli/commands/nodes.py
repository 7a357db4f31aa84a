"""gpuslice nodes"""

from collections.abc import Iterator, Sequence

from gpuslice.allocations.overview import GpuView, NodeView, Occupant
from gpuslice.explain.quotas import NO_BOUNDS, Bounds
from gpuslice.kube.client import Api
from gpuslice.objects.units import ALL_CORES
from gpuslice.objects.words import counted, mib
from gpuslice.runtime.errors import Failure
from gpuslice_cli import kubectl
from gpuslice_cli.fleet.quotas import read_bounds
from gpuslice_cli.fleet.source import Source, remark_on_use
from gpuslice_cli.tables import Cell, print_table, remark, short_id

_HEADING = (
    "NODE",
    "GPU",
    "MODEL",
    "SIZE",
    "ALLOCATED",
    "USED",
    "FREE",
    "SPARE",
    "FITS",
    "HEALTH",
    "PODS",
)
_NAMED_PODS = 3
_NOTHING = {"memoryMiB": 0, "cores": 0}


@kubectl.command
async def nodes(
    api: Api,
    named: kubectl.Nodes = None,
    namespace: kubectl.Namespace = "",
    all_namespaces: kubectl.AllNamespaces = False,
    output: kubectl.Output = kubectl.Format.TEXT,
) -> None:
    """List each GPU: what is allocated, used and free, and the largest request that still fits.

    FITS is the largest share that a pod of priority 0 with no other wishes would get now. It keeps
    within the namespace's quotas and LimitRanges, unless you give -A. It is empty for a GPU that is
    unhealthy, cordoned, reserved or out of slots, and HEALTH gives the cause. Name a node to get
    full ids and the causes of problems.

    Room that is kept for a move, a growth or a gang's lost member is not free. It is listed among
    the GPU's pods as the replacement, growth or vacancy of POD.
    """
    source = Source(api, namespace)
    wanted = set(named or ())
    everything = await source.nodes()
    fleet = [each for each in everything if (each.name in wanted if wanted else each.is_listed)]
    if missing := wanted - {each.name for each in fleet}:
        raise Failure(f"there is no GPU node {min(missing)!r}")
    readings = await source.readings(fleet)
    fleet = [
        each.with_use(readings[each.name]) if each.name in readings else each for each in fleet
    ]
    fleet = [each.laid_out() for each in fleet]
    own = "" if all_namespaces else namespace
    bounds = await read_bounds(source.api, own, everything) if own else NO_BOUNDS
    if output is kubectl.Format.JSON:
        kubectl.print_json({"items": [_as_json(each, bounds) for each in fleet]})
    elif not fleet:
        remark("No agent has reported a GPU. gpuslice doctor says why.")
    else:
        print_table([_HEADING, *_rows(fleet, own, bool(wanted), bounds)], _HEADING[3:8])
        remark(_summary(fleet))
        if bounds.allowance.limits or bounds.ranges:
            kinds = "quotas" if bounds.allowance.limits else "LimitRanges"
            remark(f"FITS keeps within the {kinds} of the namespace {own}; -A leaves them out.")
        remark(remark_on_use(fleet, readings))


def _rows(
    fleet: Sequence[NodeView], namespace: str, in_full: bool, bounds: Bounds
) -> Iterator[list[Cell]]:
    def name_of(occupant: Occupant) -> str:
        spare = f"spare {mib(occupant.spare_mib)}" if occupant.spare_mib else ""
        if occupant.is_sum:
            amounts = filter(None, (mib(occupant.memory_mib) * bool(occupant.memory_mib), spare))
            return f"{occupant.namespace.strip('()')}({'+'.join(amounts)})"
        name = (
            occupant.name
            if occupant.namespace == namespace
            else f"{occupant.namespace}/{occupant.name}"
        )
        return f"{name}(claim)" if occupant.is_claim else f"{name}({spare})" if spare else name

    for node in fleet:
        if not node.gpus:
            yield [node.name, *"-" * 8, (node.problem, "red"), ""]
        for gpu in node.gpus:
            (memory, cores), room = bounds.largest_on(node, gpu), gpu.room
            state, names = node.why_closed(gpu), list(map(name_of, gpu.occupants))
            more = 0 if in_full else len(names) - _NAMED_PODS
            names = [*names[:_NAMED_PODS], f"+{more}"] if more > 0 else names
            if gpu.outside_mib:
                names.append(f"unmanaged({mib(gpu.outside_mib)})")
            how = ", by claim" if node.mode == "dra" else ""
            yield [
                node.name,
                gpu.id if in_full else short_id(gpu.id),
                gpu.model,
                mib(gpu.memory_mib),
                mib(gpu.allocated_mib),
                mib(gpu.used_mib),
                mib(room.memory_mib),
                mib(gpu.spare_mib),
                (f"{mib(memory)}, {cores}%{how}", "green") if memory else ("nothing", "dim"),
                (state if in_full else state.partition(":")[0], "yellow" if gpu.healthy else "red")
                if state
                else "ok",
                ",".join(names),
            ]


def _summary(fleet: Sequence[NodeView]) -> str:
    gpus = [gpu for node in fleet for gpu in node.gpus]
    size, allocated = sum(gpu.memory_mib for gpu in gpus), sum(gpu.allocated_mib for gpu in gpus)
    count = f"{counted(len(gpus), 'GPU')} on {counted(len(fleet), 'node')}"
    return f"{count}, {allocated / max(size, 1):.0%} of their memory allocated."


def _as_json(node: NodeView, bounds: Bounds) -> dict[str, object]:
    def of_gpu(gpu: GpuView) -> dict[str, object]:
        (memory, cores), room = bounds.largest_on(node, gpu), gpu.room
        largest = {"memoryMiB": memory, "cores": cores}
        return {
            "id": gpu.id,
            "vendor": gpu.vendor,
            "model": gpu.model,
            "isolation": gpu.isolation,
            "healthy": gpu.healthy,
            "cordoned": gpu.cordoned,
            "problem": gpu.problem,
            "memoryMiB": gpu.memory_mib,
            "bookedMiB": gpu.allocated_mib,
            "usedMiB": gpu.used_mib,
            "outsideMiB": gpu.outside_mib,
            "freeMiB": room.memory_mib,
            "spareMiB": gpu.spare_mib,
            "bookedCores": ALL_CORES - room.cores,
            "reserved": gpu.reserved_at is not None,
            "fits": largest if node.mode == "shares" else _NOTHING,
            "fitsByClaim": largest if node.mode == "dra" else _NOTHING,
            "tenants": [
                {
                    "namespace": t.namespace,
                    "claim" if t.is_claim else "pod": t.name,
                    "memoryMiB": t.memory_mib,
                    "cores": t.cores,
                    "usedMiB": t.used_mib,
                    **({"spareMiB": t.spare_mib} if t.spare_mib else {}),
                }
                for t in gpu.occupants
            ],
        }

    gpus = list(map(of_gpu, node.gpus))
    return {
        "name": node.name,
        "mode": node.mode,
        "problem": node.problem,
        "unschedulable": node.unschedulable,
        "cards": gpus,
    }
