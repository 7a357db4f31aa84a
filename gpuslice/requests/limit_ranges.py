"""The GPU entries of a namespace's LimitRanges.

The API server applies them to containers' limits, but a share need not stand there. So admission
applies them to the request, and leaves placeholders that pass the API server's own check.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import msgspec

from gpuslice.gpus.request import ContainerRequest, Request, RequestError
from gpuslice.objects import names
from gpuslice.objects.pod import Fields, Object, Pod, Quantity
from gpuslice.objects.resources import number_in
from gpuslice.objects.units import ALL_CORES, MIB, MILLION, WHOLE_GPU, Memory
from gpuslice.objects.vendors import BY_RESOURCE
from gpuslice.requests.statements import quote

_RATIO = "maxLimitRequestRatio"


class _Item(Fields):
    type: str = ""
    max: dict[str, Quantity] = {}
    min: dict[str, Quantity] = {}
    default: dict[str, Quantity] = {}
    default_request: dict[str, Quantity] = {}
    max_limit_request_ratio: dict[str, Quantity] = {}


class _Spec(Fields):
    limits: list[_Item] | None = None


class LimitRange(Object):
    spec: _Spec = msgspec.field(default_factory=_Spec)


class Entry(NamedTuple):
    is_for_pod: bool
    field: str
    key: str
    text: str
    # The key, unless that is an alias.
    resource: str

    def __str__(self) -> str:
        scope = "a pod" if self.is_for_pod else "a container"
        # Not by its name, since anyone can send the webhook a review.
        bound = f"{self.field} {quote(self.key, self.text)}"
        return f"the LimitRange of the namespace has {bound} for {scope}"

    @property
    def amount(self) -> str:
        return names.LIMIT_AMOUNTS[self.resource]

    @property
    def vendor(self) -> str:
        return vendor.name if (vendor := BY_RESOURCE.get(self.resource)) else ""

    @property
    def number(self) -> float:
        """Memory is in MiB."""
        number = number_in(self.text)
        return number / MIB if self.amount == names.GPUMEM and number >= MILLION else number


def entries_of(limit_range: LimitRange, aliases: Mapping[str, str]) -> list[Entry]:
    return [
        Entry(item.type == "Pod", field, key, str(text), resource)
        for item in limit_range.spec.limits or ()
        if item.type in ("Container", "Pod")
        for field, amounts in msgspec.to_builtins(item).items()
        if field != "type"
        for key, text in sorted(amounts.items())
        if (resource := aliases.get(key, key)) in names.LIMIT_AMOUNTS
    ]


class Ranges:
    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        # Equal entries add nothing but work.
        distinct = {each[1:]: each for each in sorted(entries, reverse=True)}.values()
        # Of two defaults, the smaller counts.
        self._entries = sorted(distinct, key=lambda each: each.number)
        self._defaults = self._in("default")
        self._filled = {
            (each.key, number_in(each.text)) for each in self._in("default", "defaultRequest")
        }

    @classmethod
    def of(cls, limit_ranges: Iterable[LimitRange], aliases: Mapping[str, str]) -> "Ranges":
        return cls(entry for each in limit_ranges for entry in entries_of(each, aliases))

    def __bool__(self) -> bool:
        return bool(self._entries)

    def _in(self, *fields: str) -> list[Entry]:
        return [each for each in self._entries if each.field in fields]

    def could_have_set(self, key: str, value: Quantity) -> bool:
        return (key, number_in(value)) in self._filled

    def default_requests(self, key: str) -> list[str]:
        return [each.text for each in self._in("defaultRequest") if each.key == key]

    @property
    def gives_every_pod_a_gpu(self) -> bool:
        """The API server copies a max that has no default. That is not meant as an offer."""
        if any(each.amount == names.GPUS and not each.number for each in self._defaults):
            return False
        copies = {(each.key, each.text) for each in self._in("max") if not each.is_for_pod}
        return any(each.number and (each.key, each.text) not in copies for each in self._defaults)

    def defaults(self, stated: set[str], vendors: Collection[str]) -> dict[str, str]:
        """Returns by resource the defaults for the amounts that are not stated."""
        # Unstated memory is all of it, which meets any minimum. Unstated cores are none.
        least_cores = [each for each in self._in("defaultRequest") if each.amount == names.GPUCORES]
        usable = [
            each
            for each in self._defaults + least_cores
            if each.number and each.vendor in ("", *vendors) and each.amount not in stated
        ]
        # A vendor's key would tie the container to that vendor.
        has_a_choice = len({each.vendor for each in usable} - {""}) > 1
        found = {each.amount: each for each in reversed(usable)}.values()
        if has_a_choice:
            return {
                e.amount: e.text + ("%" if e.resource in names.PERCENTAGES else "") for e in found
            }
        return {each.resource: each.text for each in found}

    def placeholders(self, is_first: bool) -> dict[str, str]:
        """Returns the least limits that the API server accepts and adds no default to."""
        least: dict[str, str] = {}
        for each in self._entries:
            text = {"min": each.text, _RATIO: "1"}.get(each.field, "0")
            if each.is_for_pod and not is_first:
                text = "0"
            if number_in(text) and (each.key != each.resource or each.key in names.COUNT_LIMITS):
                raise RequestError(
                    f"{each}, which would make every container wait for a device plugin's GPU. "
                    f"In the LimitRange, write {each.amount} for {each.key}"
                )
            least[each.key] = max(least.get(each.key, "0"), text, key=number_in)
        return least

    def largest(self, vendor: str, size_mib: int, memory_mib: int, cores: int) -> tuple[int, int]:
        """Returns the most of that memory and those cores that a container may ask for there."""
        most = {names.GPUMEM: memory_mib, names.GPUCORES: cores, names.GPUS: 1}
        least = dict.fromkeys(most, 0.0)
        for each in self._in("max", "min"):
            if each.vendor in ("", vendor):
                number = each.number * (size_mib / 100 if each.resource in names.PERCENTAGES else 1)
                if each.field == "max":
                    most[each.amount] = min(most[each.amount], int(number))
                else:
                    least[each.amount] = max(least[each.amount], number)
        is_allowed = (
            most[names.GPUMEM] and most[names.GPUS] and all(most[a] >= least[a] for a in most)
        )
        return (most[names.GPUMEM], most[names.GPUCORES]) if is_allowed else (0, 0)

    def check(self, pod: Pod, request: Request) -> None:
        """Raises RequestError if the request is outside them."""
        bounds = self._in("max", "min", _RATIO)
        for bound in bounds:
            containers = [
                each
                for each in request.containers
                if not bound.vendor or bound.vendor in (each.selector.vendors or names.VENDORS)
            ]
            for group in [containers] if bound.is_for_pod else [[each] for each in containers]:
                if group and (fault := _fault(pod, group, bound, bounds)):
                    who = "the pod" if bound.is_for_pod else f"container {group[0].name}"
                    raise RequestError(f"{who} {fault}, but {bound}")


NO_RANGES = Ranges()


def _fault(pod: Pod, group: list[ContainerRequest], bound: Entry, bounds: list[Entry]) -> str:
    if bound.field == _RATIO and bound.amount != names.GPUMEM:
        return ""
    if bound.field == _RATIO:
        return _ratio_fault(pod, group, bound)
    if (total := _total(pod, group, bound)) is None:
        alike = (each for each in bounds if each[1:3] == bound[1:3] and each.amount == bound.amount)
        if any(_total(pod, group, each) is not None for each in alike):
            return ""
        unit = "a percentage" if bound.resource in names.PERCENTAGES else "a size"
        return f"does not state its GPU memory as {unit}"
    if total > bound.number if bound.field == "max" else total < bound.number:
        is_size = bound.amount == names.GPUMEM and bound.resource not in names.PERCENTAGES
        unit = " MiB" if is_size else " GPUs" if bound.amount == names.GPUS else "%"
        return f"asks for {total:.10g}{unit}"
    return ""


def _total(pod: Pod, group: list[ContainerRequest], bound: Entry) -> float | None:
    """Returns it in the bound's unit, or None if that depends on the GPU."""
    millionths = {}
    for each in group:
        if bound.amount == names.GPUS:
            millionths[each.name] = each.gpus * MILLION
        elif bound.amount == names.GPUCORES:
            unstated = ALL_CORES if each.memory == WHOLE_GPU else 0
            millionths[each.name] = (unstated if each.cores is None else each.cores) * MILLION
        else:
            memory = _most(each) if bound.field == "max" else each.memory
            if memory == WHOLE_GPU and bound.field == "min":
                return bound.number
            if bool(memory.mib) == (bound.resource in names.PERCENTAGES):
                return None
            millionths[each.name] = memory.mib * MILLION or memory.millionths * 100
    return (pod.peak(millionths) if len(group) > 1 else sum(millionths.values())) / MILLION


def _ratio_fault(pod: Pod, group: list[ContainerRequest], bound: Entry) -> str:
    """Judges the ratio of the memory that may be used to the share."""
    if all(_most(each) == each.memory for each in group):
        return ""
    for resource in (names.GPUMEM, *names.PERCENTAGES):
        most, share = (
            _total(pod, group, bound._replace(field=field, resource=resource))
            for field in ("max", "share")
        )
        if most and share:
            is_within = most <= share * bound.number
            return "" if is_within else f"may burst to {most / share:.3g} times its share"
    return f"states {names.GPUMEM} and {names.GPUMEM_LIMIT} in different units"


def _most(container: ContainerRequest) -> Memory:
    return container.memory_limit or container.memory
