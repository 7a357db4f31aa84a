"""A new pod's request, whatever a LimitRange, another webhook or an earlier call has put in it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec import Raw

from extender.admission.rules.authorship import Authored, authored_in
from gpuslice.gpus.inventory import Gpu
from gpuslice.gpus.request import Request, RequestError
from gpuslice.objects import names
from gpuslice.objects.pod import Pod
from gpuslice.objects.resources import number_in
from gpuslice.objects.units import ALL_CORES
from gpuslice.objects.vendors import NVIDIA
from gpuslice.requests import kai
from gpuslice.requests import syntax as request_syntax
from gpuslice.requests.admission_record import (
    NO_RECORD,
    AdmissionRecord,
    MovedLimits,
    admission_record,
    limited_containers,
    moved_limits,
)
from gpuslice.requests.conventions import NO_CONVENTIONS, Conventions
from gpuslice.requests.limit_ranges import NO_RANGES, Ranges
from gpuslice.requests.main_container import app_containers, check_kubectl_default, main_container
from gpuslice.requests.parsing import merge, read_amounts, slots_of
from gpuslice.requests.statements import Statement, Warn, quote


class Context(NamedTuple):
    """What admission knows besides the fields of a Pod."""

    conventions: Conventions = NO_CONVENTIONS
    ranges: Ranges = NO_RANGES
    managed_fields: Raw = Raw(b"[]")
    # Takes a node's name.
    gpus_of: Callable[[str], Sequence[Gpu]] = lambda _: ()

    @property
    def movable(self) -> frozenset[str]:
        aliases = self.conventions.aliases
        return names.MOVABLE.union(aliases) if aliases else names.MOVABLE


NO_CONTEXT = Context()


class Settled(NamedTuple):
    request: Request | None
    limits: MovedLimits
    record: AdmissionRecord


class NewPod:
    """limits and slots are the pod's own: no default, and nothing that admission has added."""

    def __init__(self, pod: Pod, context: Context) -> None:
        self._pod, self._context = pod, context
        self._before = admission_record(pod)
        self._moved = moved_limits(pod)
        matters = context.ranges or len(pod.spec.containers) > 1
        self._authored: Authored = authored_in(context.managed_fields) if matters else {}
        self._aliases = dict(self._before.aliases)
        self._slices = dict(self._before.slices)
        self.slots = [name for name in slots_of(pod) if name not in self._before.slots]
        self.limits = self._own_limits()

    def settle(self, warn: Warn, *, is_on_claim: bool = False, gang: str = "") -> Settled:
        """`gang` is the name that admission has given the pod's gang."""
        pod, ranges = self._pod, self._context.ranges
        reads_kai, kai_warning = self._reads_kai(is_on_claim)
        amounts = read_amounts(pod, self.limits, warn, reads_kai=reads_kai)
        main = self._main_container(amounts, warn, reads_kai)
        limits, defaults = self.limits, {}
        if (ranges or self._before.defaults or self._slices) and not is_on_claim:
            defaults = self._with_slices(self._defaults(amounts, main), amounts, main, warn)
            limits = limits | {name: limits.get(name, {}) | own for name, own in defaults.items()}
            amounts = read_amounts(pod, limits, warn, defaults, reads_kai=reads_kai)
        request = merge(pod, amounts, main, self.slots, warn)
        if kai_warning and (request or is_on_claim):
            warn(kai_warning)
        if request and not is_on_claim:
            ranges.check(pod, request)
        asking = [each.name for each in request.containers] if request else []
        record = AdmissionRecord(
            container=main if main in asking else "",
            slots=[] if is_on_claim else [name for name in asking if name not in self.slots],
            defaults={name: list(own) for name, own in defaults.items()},
            placeholders=self._placeholders(),
            aliases=self._aliases,
            gang=gang,
            kai=reads_kai,
            slices=self._slices,
        )
        return Settled(request, limits, record)

    def _reads_kai(self, is_on_claim: bool) -> tuple[bool, str]:
        """Returns whether KAI's amounts count, and a warning if the pod has some that do not."""
        annotations = self._pod.metadata.annotations
        if not (keys := kai.keys_in(annotations)):
            return False, ""
        if is_on_claim:
            return False, f"{keys[0]} has no effect beside a claim. Write {names.GPUMEM}"
        limits = (key for own in self.limits.values() for key in own)
        why = (
            "" if self._before.kai else kai.why_unread(self._pod, limits, self._context.conventions)
        )
        if not why and any(number_in(own.get(NVIDIA.count, 0)) for own in self.limits.values()):
            raise RequestError(f"{quote(keys[0], annotations[keys[0]])}: {kai.ONE_SIZE}")
        return not why, why

    def _with_slices(
        self, defaults: MovedLimits, amounts: list[Statement], main: str, warn: Warn
    ) -> MovedLimits:
        """Adds a slice for each container whose memory neither it nor a LimitRange states."""
        for name, size in self._slices.items():
            own = {each.amount: each.value for each in amounts if (each.container or main) == name}
            filled = {names.LIMIT_AMOUNTS.get(key) for key in defaults.get(name, ())}
            is_exclusive = own.get(names.GPUCORES) == ALL_CORES
            if names.GPUS not in own or names.GPUMEM in (*own, *filled) or is_exclusive:
                continue
            defaults[name] = defaults.get(name, {}) | {names.GPUMEM: size}
            if own[names.GPUS] != 1:
                warn(
                    f"container {name} gets {size} of each of {own[names.GPUS]} different GPUs. "
                    f"For more of one GPU, ask for 1 and add {names.GPUMEM}"
                )
        return defaults

    def _own_limits(self) -> MovedLimits:
        limits, movable = {}, self._context.movable
        for container in limited_containers(self._pod, self._moved, movable):
            name, moved = container.name, self._moved.get(container.name, {})
            stated = {}
            for field, amounts in reversed(container.resources.by_field()):
                for key in sorted(movable.intersection(amounts)):
                    is_authored = key not in moved and (field, key) in self._authored.get(name, ())
                    if not self._before.is_placeholder(name, key, amounts[key]) and (
                        is_authored or not self._context.ranges.could_have_set(key, amounts[key])
                    ):
                        stated[key] = str(amounts[key])
            for key, size in self._context.conventions.time_slices.items():
                if key in stated:
                    self._slices[name] = size
            defaults = self._before.defaults.get(name, ())
            kept = {key: text for key, text in moved.items() if key not in defaults}
            if own := kept | self._without_aliases(stated):
                limits[name] = own
        return limits

    def _without_aliases(self, stated: dict[str, str]) -> dict[str, str]:
        aliases = self._context.conventions.aliases
        for alias in [key for key in stated if key in aliases]:
            resource, text = aliases[alias], stated.pop(alias)
            if number_in(stated.setdefault(resource, text)) != number_in(text):
                other = quote(resource, stated[resource])
                raise RequestError(f"{quote(alias, text)} and {other} disagree. Keep one")
            self._aliases[resource] = alias
        return stated

    def _main_container(self, amounts: list[Statement], warn: Warn, reads_kai: bool) -> str:
        pod, before = self._pod, self._before
        apps = app_containers(pod, self._context.conventions.sidecars, self._authored)
        has_plain = any(not each.container for each in amounts)
        if before is NO_RECORD and has_plain and self.slots:
            # In a backup of a pod with no admission record, a sidecar may have the app's slot.
            first = pod.spec.containers[0].name
            if first not in apps and first in (self._authored or [first]):
                self.slots = [name for name in self.slots if name != first]
        if named := request_syntax.named_container(pod, reads_kai=reads_kai):
            return named
        if any(each.name == before.container for each in pod.spec.containers):
            # In a backup every container looks authored, so the earlier choice among them stands.
            judged = {before.container, *before.slots, *self._moved}
            apps = [before.container, *(name for name in apps if name not in judged)]
        main = main_container(apps, amounts, self.slots, warn)
        if has_plain:
            check_kubectl_default(pod, main, warn)
        return main

    def _defaults(self, amounts: list[Statement], main: str) -> MovedLimits:
        """They fill the gaps of containers that ask, and never make a sidecar ask."""
        ranges = self._context.ranges
        if not ranges:
            # A backup keeps those of the namespace that it was made in.
            moved, keys = self._moved, self._before.defaults
            return {
                name: {key: text for key, text in moved[name].items() if key in keys[name]}
                for name in keys
                if name in moved
            }
        request = merge(self._pod, [], main, (), lambda _: None)
        allowed = request.containers[0].selector.vendors if request else ()
        stated: dict[str, list[Statement]] = {name: [] for name in self.slots}
        for each in amounts:
            stated.setdefault(each.container or main, []).append(each)
        # Limits that state nothing have a count of 0.
        if not stated and (request or (ranges.gives_every_pod_a_gpu and not self.limits)):
            stated[main] = []
        defaults = {}
        for name, own in stated.items():
            vendors = {each.vendor for each in own if each.vendor} or allowed or names.VENDORS
            found = ranges.defaults({each.amount for each in own}, vendors)
            if found := {k: v for k, v in found.items() if k not in self.limits.get(name, ())}:
                defaults[name] = found
        return defaults

    def _placeholders(self) -> MovedLimits:
        if not (ranges := self._context.ranges):
            return {}
        first, others = ranges.placeholders(is_first=True), ranges.placeholders(is_first=False)
        return {
            each.name: first if each is self._pod.spec.containers[0] else others
            for each in self._pod.all_containers
        }
