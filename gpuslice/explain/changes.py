"""Smaller or wider requests that might fit where the pod's own does not."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpuslice.explain.gaps import Gap
from gpuslice.explain.spelling import Spelling, as_annotation
from gpuslice.gpus.request import ContainerRequest, Request, Selector
from gpuslice.objects import names
from gpuslice.objects.units import ALL_CORES, WHOLE_GPU, Memory
from gpuslice.objects.words import quantity


class Change(NamedTuple):
    # The part of the request that is given up.
    cost: float
    text: str
    request: Request

    @property
    def kind(self) -> str:
        """The same whatever the amounts are."""
        return re.sub(r": \S+", "", self.text)


def smaller(
    request: Request,
    container: ContainerRequest,
    gaps: Sequence[Gap],
    suffix: str = "",
    spelling: Spelling | None = None,
) -> Iterator[Change]:
    """To what those GPUs have free. With no spelling, in annotations that have that suffix."""

    def spelt(amount: str, number: int) -> str:
        if spelling:
            return spelling.of_amount(container.name, amount, number)
        return as_annotation(amount + suffix, amount, number)

    def changed(cost: float, new: ContainerRequest, *written: str) -> Change:
        containers = tuple(new if each is container else each for each in request.containers)
        return Change(cost, "set " + " and ".join(written), replace(request, containers=containers))

    if 0 < (fitting := sum(not each.distance for each in gaps)) < container.gpus:
        fewer = replace(container, gpus=fitting)
        yield changed(1 - fitting / container.gpus, fewer, spelt(names.GPUS, fitting))
    rooms = [each.card.room for each in gaps]
    memory, cores = min(each.memory_mib for each in rooms), min(each.cores for each in rooms)
    wanted = container.memory.on(max(each.card.memory_mib for each in gaps))
    new, cost, written = container, 0.0, []
    if 0 < memory < wanted:
        new, cost = replace(new, memory=Memory(memory)), 1 - memory / wanted
        written.append(spelt(names.GPUMEM, memory))
    if cores < (container.cores or 0):
        new, cost = replace(new, cores=cores), cost + 1 - cores / (container.cores or 1)
        written.append(spelt(names.GPUCORES, cores))
    if written:
        yield changed(cost, new, *written)


def wider(request: Request, spelling: Spelling | None = None) -> Iterator[Change]:
    spelt = spelling.of_option if spelling else str

    def without(text: str, **fields: object) -> Change:
        containers = (
            replace(each, selector=replace(each.selector, **fields)) for each in request.containers
        )
        return Change(0, text, replace(request, containers=tuple(containers)))

    changes = (
        without(f"remove {spelt(names.GPU_ID)}", ids=(), excluded_ids=()),
        without(
            "allow other models",
            models=(),
            excluded_models=(),
            model_parts=(),
            excluded_model_parts=(),
        ),
        without(f"remove {spelt(names.ISOLATION)}", isolated=None),
        without("allow the other vendor", vendors=()),
    )
    return (each for each in changes if each.request != request)


def describe(container: ContainerRequest) -> str:
    memory = container.memory
    amount = (
        "a whole GPU"
        if memory == WHOLE_GPU
        else quantity(memory.mib)
        if memory.mib
        else f"{memory} of a GPU"
    )
    text = amount + f" and {container.cores}% of its cores" * bool(container.cores)
    if container.gpus > 1:
        is_whole = memory == WHOLE_GPU and container.cores in (None, 0, ALL_CORES)
        count = container.gpus
        text = f"{count} whole GPUs" if is_whole else f"{text}, on each of {count} GPUs"
    return text + f", with {container.selector}" * (container.selector != Selector())
