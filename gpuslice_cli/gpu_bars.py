"""Draws each GPU as a bar of who holds what."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from rich.text import Text

from gpuslice.allocations.claims import ResourceClaim
from gpuslice.allocations.holdings import holdings
from gpuslice.gpus.allocation import Load
from gpuslice.gpus.inventory import Gpu, GPUNode
from gpuslice.gpus.mig import layout
from gpuslice.objects.pod_details import PodDetails

_WIDTH = 32
# Neighbours differ in shade as well as colour, for terminals and pipes that have none.
_LOOKS = (("█", "cyan"), ("▓", "magenta"), ("▒", "yellow"), ("█", "green"), ("▓", "blue"))

Occupants = list[tuple[str, Load]]


def draw_gpus(
    gpu_nodes: Sequence[GPUNode], pods: Iterable[PodDetails], claims: Iterable[ResourceClaim]
) -> Iterator[Text]:
    occupants: dict[tuple[str, str], Occupants] = defaultdict(list)
    by_node = {each.metadata.name: each.inventory().gpus for each in gpu_nodes}
    for each in holdings(pods, claims, by_node):
        name = f"{each.pod or 'the rest'} of claim {each.claim}" if each.claim else each.pod
        if each.is_unreadable:
            name += " (its allocation cannot be read)"
        if each.spare_mib:
            name += f" (spare, up to {each.spare_mib} MiB)"
        occupants[each.node, each.gpu].append((name, each.load))
    for gpu_node in gpu_nodes:
        node = gpu_node.metadata.name
        shown = layout(by_node[node], {g.id for g in by_node[node] if occupants[node, g.id]})
        for model, gpus in itertools.groupby(shown, lambda gpu: gpu.model):
            yield Text.assemble("\n", (node, "bold"), "  ", (model, "dim"))
            for gpu in gpus:
                yield from _draw_gpu(gpu, occupants[node, gpu.id])


def _draw_gpu(gpu: Gpu, occupants: Occupants) -> Iterator[Text]:
    bar, legend = Text(), []
    memory = cores = 0
    for (name, load), (shade, colour) in zip(occupants, itertools.cycle(_LOOKS)):
        memory += load.memory_mib
        cores += load.cores
        bar.append(shade * max(round(_WIDTH * memory / gpu.memory_mib) - len(bar), 1), colour)
        compute = "exclusive" if load.exclusive else f"{load.cores}% cores" if load.cores else ""
        share = ", ".join(filter(None, (f"{load.memory_mib} MiB", compute)))
        legend.append(
            Text.assemble(" " * (len(gpu.id) + 4), (shade, colour), f" {name}  ", (share, "dim"))
        )
    bar.append("·" * _WIDTH, "dim")
    totals = f"{memory:>6} of {gpu.memory_mib:>6} MiB  {cores:>3}% cores"
    yield Text.assemble(f"  {gpu.id}  ", bar[:_WIDTH], "  ", totals)
    yield from legend
