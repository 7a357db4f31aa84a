"""Words an amount as the pod itself states it, so that advice does not contradict the pod."""

import contextlib

from gpuslice.gpus.request import RequestError
from gpuslice.hami import options as hami_options
from gpuslice.objects import names
from gpuslice.objects.pod import Pod
from gpuslice.objects.vendors import BY_RESOURCE, VENDORS
from gpuslice.objects.words import quantity
from gpuslice.requests.admission_record import admission_record
from gpuslice.requests.parsing import stated_by
from gpuslice.requests.statements import Statement


def as_annotation(key: str, amount: str, number: int) -> str:
    return f"{key}: " + (quantity(number) if amount == names.GPUMEM else f'"{number}"')


class Spelling:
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
        ways = [(each.key, each.is_limit) for each in own if each.amount == amount]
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
                else as_annotation(size_key, amount, number)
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


def _key_beside(limit: Statement, amount: str) -> str:
    if not (vendor := VENDORS.get(limit.vendor)):
        return amount
    return {names.GPUS: vendor.count, names.GPUCORES: vendor.cores}.get(amount, vendor.memory)
