"""Smaller or wider requests that might fit where the pod's own does not, in the pod's own words."""

import contextlib
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpuslice.allocations.overview import GpuView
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

_OF_MODELS = "models", "excluded_models", "model_parts", "excluded_model_parts"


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
            (amount + (f".{container}" if container != self._main else ""), False)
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
        """Returns the pod's annotations that have the meaning of that one of ours."""
        annotations = self._pod.metadata.annotations
        from_hami = [each.key for each in hami_options.filters(annotations) if each.meaning == ours]
        if ours == names.ISOLATION and hami_options.demands_mig(annotations):
            from_hami = [hami_options.MODE]
        return " and ".join(([ours] if ours in annotations or not from_hami else []) + from_hami)

    def _as_limit(self, container: str, key: str, number: int) -> str:
        text = f"{number}Mi" if key == names.GPUMEM else number
        where = f" on container {container}" if len(self._pod.all_containers) > 1 else ""
        return f"the limit {self._aliases.get(key, key)}: {text}{where}"


def _as_annotation(key: str, amount: str, number: int) -> str:
    return f"{key}: " + (
        quantity(number) if amount == names.GPUMEM and key != kai.MEMORY else f'"{number}"'
    )


def _key_beside(limit: Statement, amount: str) -> str:
    if not (vendor := VENDORS.get(limit.vendor)):
        return amount
    return {names.GPUS: vendor.count, names.GPUCORES: vendor.cores}.get(amount, vendor.memory)


class Widening(NamedTuple):
    texts: tuple[str, ...]
    request: Request


def differences(
    before: Request, after: Request, gpu_mib: int
) -> Iterator[tuple[str, str, int, float]]:
    """Yields the container, the amount, its new value, and the part of it that is given up."""
    for old, new in zip(before.containers, after.containers, strict=True):
        if new.gpus != old.gpus:
            yield old.name, names.GPUS, new.gpus, 1 - new.gpus / old.gpus
        if new.memory != old.memory:
            yield (
                old.name,
                names.GPUMEM,
                new.memory.mib,
                1 - new.memory.mib / old.memory.on(gpu_mib),
            )
        if new.cores != old.cores:
            yield old.name, names.GPUCORES, new.cores or 0, 1 - (new.cores or 0) / (old.cores or 1)


def within(container: ContainerRequest, gpus: Sequence[GpuView], parts: int) -> ContainerRequest:
    """Cuts the container down to one of so many parts of what each of those GPUs has free."""
    memory, cores, _ = (min(amounts) for amounts in zip(*(g.room for g in gpus), strict=True))
    is_shared = parts > 1 or any(gpu.room.seats < gpu.max_containers for gpu in gpus)
    size = max(gpu.memory_mib for gpu in gpus)
    # With all of the cores it would need the GPU to itself.
    cores = min(cores // parts, ALL_CORES - is_shared, *(gpu.compute_percent for gpu in gpus))
    return at_most(container, size, len(gpus), memory // parts, cores)


def at_most(
    container: ContainerRequest, gpu_mib: int, gpus: int, memory_mib: int, cores: int
) -> ContainerRequest:
    memory = Memory(memory_mib) if memory_mib < container.memory.on(gpu_mib) else container.memory
    own = container.cores and min(container.cores, cores)
    return replace(container, gpus=min(container.gpus, gpus), memory=memory, cores=own)


def with_container(request: Request, new: ContainerRequest) -> Request:
    containers = (new if old.name == new.name else old for old in request.containers)
    return replace(request, containers=tuple(containers))


def wider(request: Request, spelling: Spelling) -> list[Widening]:
    """Returns the request without each of its selectors in turn, and then without all of them."""

    def without(fields: Mapping[str, object]) -> Request:
        containers = (
            replace(c, selector=replace(c.selector, **fields)) for c in request.containers
        )
        return replace(request, containers=tuple(containers))

    ways: dict[str, Mapping[str, object]] = {
        f"remove {spelling.of_option(names.GPU_ID)}": {"ids": (), "excluded_ids": ()},
        "allow other models": dict.fromkeys(_OF_MODELS, ()),
        f"remove {spelling.of_option(names.ISOLATION)}": {"isolated": None},
        "allow the other vendor": {"vendors": ()},
    }
    ways = {text: fields for text, fields in ways.items() if without(fields) != request}
    found = [Widening((text,), without(fields)) for text, fields in ways.items()]
    if len(found) > 1:
        found.append(Widening(tuple(ways), without(ChainMap(*map(dict, ways.values())))))
    return found


def describe(container: ContainerRequest) -> str:
    memory = container.memory
    amount = (
        "a whole GPU"
        if memory == WHOLE_GPU
        else quantity(memory.mib)
        if memory.mib
        else f"{memory} of a GPU"
    )
    text = amount + (f" and {container.cores}% of its cores" if container.cores else "")
    if container.gpus > 1:
        is_whole = memory == WHOLE_GPU and container.cores in (None, 0, ALL_CORES)
        count = container.gpus
        text = f"{count} whole GPUs" if is_whole else f"{text}, on each of {count} GPUs"
    return text + (f", with {container.selector}" if container.selector != Selector() else "")
