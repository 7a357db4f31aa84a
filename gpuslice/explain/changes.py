"""Smaller or wider requests that might fit where the pod's own does not, in the pod's own words."""

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpuslice.explain.gaps import Gap
from gpuslice.gpus.request import ContainerRequest, Request, RequestError, Selector
from gpuslice.hami import options as hami_options
from gpuslice.objects import names
from gpuslice.objects.pod import Pod
from gpuslice.objects.units import ALL_CORES, WHOLE_GPU, Memory
from gpuslice.objects.vendors import BY_RESOURCE, VENDORS
from gpuslice.objects.words import quantity
from gpuslice.requests import kai
from gpuslice.requests.admission_record import admission_record
from gpuslice.requests.parsing import stated_by
from gpuslice.requests.statements import Statement


class Spelling:
    """Words an amount as the pod itself states it, so that advice does not contradict the pod."""

    def __init__(self, pod: Pod) -> None:
        self._pod = pod
        self._amounts: list[Statement] = []
        self._main, self._aliases = "", {}
        with contextlib.suppress(RequestError):
            amounts, self._main, _ = stated_by(pod, lambda _: None)
            # A LimitRange's defaults are not the pod's own words.
            self._amounts = [each for each in amounts if not (each.is_weak and each.is_limit)]
            self._aliases = admission_record(pod).aliases

    def of_amount(self, container: str, amount: str, number: int) -> str:
        """Memory is in MiB."""
        own = [each for each in self._amounts if (each.container or self._main) == container]
        stated = [each for each in own if each.amount == amount]
        # What another spelling overrules need not change.
        counting = [each for each in stated if not each.is_weak] or stated
        ways = [(each.key, each.is_limit) for each in counting]
        if [key for key, _ in ways] == [kai.FRACTION]:
            return f'{kai.MEMORY}: "{number}" in place of {kai.FRACTION}'
        if not ways and (limit := next((each for each in own if each.is_limit), None)):
            ways = [(_key_beside(limit, amount), True)]
        written = []
        for key, is_limit in ways or [
            (amount + f".{container}" * (container != self._main), False)
        ]:
            # A size wins over a percentage.
            size_key = BY_RESOURCE[key].memory if key in names.PERCENTAGES else key
            written.append(
                self._as_limit(container, size_key, number)
                if is_limit
                else _as_annotation(size_key, amount, number)
            )
        return " and ".join(dict.fromkeys(written))

    def of_option(self, ours: str) -> str:
        """The pod's annotations that have the meaning of that one of ours."""
        annotations = self._pod.metadata.annotations
        from_hami = [each.key for each in hami_options.filters(annotations) if each.meaning == ours]
        if ours == names.ISOLATION and hami_options.demands_mig(annotations):
            from_hami = [hami_options.MODE]
        return " and ".join([ours] * (ours in annotations or not from_hami) + from_hami)

    def _as_limit(self, container: str, key: str, number: int) -> str:
        text = f"{number}Mi" if key == names.GPUMEM else number
        where = f" on container {container}" * (len(self._pod.all_containers) > 1)
        return f"the limit {self._aliases.get(key, key)}: {text}{where}"


def _as_annotation(key: str, amount: str, number: int) -> str:
    return f"{key}: " + (
        quantity(number) if amount == names.GPUMEM and key != kai.MEMORY else f'"{number}"'
    )


def _key_beside(limit: Statement, amount: str) -> str:
    if not (vendor := VENDORS.get(limit.vendor)):
        return amount
    return {names.GPUS: vendor.count, names.GPUCORES: vendor.cores}.get(amount, vendor.memory)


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
    request: Request, container: ContainerRequest, gaps: Sequence[Gap], spelling: Spelling
) -> Iterator[Change]:
    """Yields the changes that bring the container down to what those GPUs have free."""
    spelt = functools.partial(spelling.of_amount, container.name)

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


def wider(request: Request, spelling: Spelling) -> Iterator[Change]:
    def without(text: str, **fields: object) -> Change:
        containers = (
            replace(each, selector=replace(each.selector, **fields)) for each in request.containers
        )
        return Change(0, text, replace(request, containers=tuple(containers)))

    changes = (
        without(f"remove {spelling.of_option(names.GPU_ID)}", ids=(), excluded_ids=()),
        without(
            "allow other models",
            models=(),
            excluded_models=(),
            model_parts=(),
            excluded_model_parts=(),
        ),
        without(f"remove {spelling.of_option(names.ISOLATION)}", isolated=None),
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
