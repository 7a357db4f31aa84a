"""Which evictions from one node would make room for a pod, within the guarantees."""

from collections.abc import Callable, Iterator, Sequence

from gpuslice.allocations.overview import NodeView
from gpuslice.objects.pod_details import PodDetails
from gpuslice.teams.guarantees import Use
from gpuslice_cli.explain.forecast import Forecast, Subject
from gpuslice_cli.fleet.guarantees import Lending, shares_on

Victims = Sequence[PodDetails]


class Clearing:
    def __init__(self, subject: Subject, forecast: Forecast, lending: Lending) -> None:
        self.pod, self.lending = subject.pod, lending
        self.may_evict = subject.pod.spec.preemption_policy != "Never"
        self._subject, self._forecast = subject, forecast

    def use_after(self, view: NodeView, victims: Victims) -> Use | None:
        """What the pod would allocate once they have gone. None if it would still not fit."""
        # As for the extender, a pod that is over its quota preempts nobody.
        after = self._forecast.copy(only=[view.name])
        after.remove(victims)
        for inquiry in after.inquiries(self._subject):
            for _, loads in inquiry.placements(after.nodes):
                return Use.of(loads.values())
        return None

    def sets(
        self,
        view: NodeView,
        candidates: Victims,
        is_allowed: Callable[[Victims], bool] = lambda _: True,
    ) -> Iterator[list[PodDetails]]:
        """For each GPU, as many as may go, the largest on that GPU first."""
        shares, seen = shares_on(view), set()

        def can_spare(victims: Victims) -> bool:
            taken: dict[str, list[Use]] = {}
            for about in (each.metadata for each in victims):
                taken.setdefault(about.namespace, []).append(shares[about.namespace, about.name])
            return self.lending.can_spare(taken)

        for gpu in view.cards if candidates else ():
            sizes = {f"{each.namespace}/{each.name}": each.memory_mib for each in gpu.tenants}
            victims: list[PodDetails] = []
            for each in sorted(candidates, key=lambda each: -sizes.get(each.full_name, 0)):
                if can_spare([*victims, each]) and is_allowed([*victims, each]):
                    victims.append(each)
            if (named := frozenset(each.full_name for each in victims)) not in seen:
                seen.add(named)
                yield victims

    def fewest(self, view: NodeView, victims: Victims) -> Victims:
        """Spares those that are not needed, in the order given."""
        needed = victims
        for spared in victims:
            if self.use_after(view, rest := [each for each in needed if each is not spared]):
                needed = rest
        return needed
