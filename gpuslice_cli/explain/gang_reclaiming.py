"""A gang that does not reclaim, although all of it would fit without the borrowers."""

import asyncio
import itertools
from collections.abc import Iterable, Sequence

from gpuslice.allocations.disruption import Budget, Budgets, allocated_pod_of
from gpuslice.allocations.overview import NodeView
from gpuslice.explain.answer import Answer
from gpuslice.kube.client import Api
from gpuslice.objects.pod_details import PodDetails
from gpuslice.teams.guarantees import Use
from gpuslice_cli.explain.budgets import add_budget_cause, holders_on, read_budgets
from gpuslice_cli.explain.forecast import Forecast, Subject
from gpuslice_cli.explain.reclaiming import add_guarantee_cause, borrowers_on
from gpuslice_cli.explain.together import best_plan
from gpuslice_cli.fleet.guarantees import Lending, read_lending, shares_on

# On which evictions are tried, beside one for each member.
_MORE_NODES = 32


async def blame_for_gang(
    api: Api, shapes: Sequence[tuple[Subject, int]], needed: int, forecast: Forecast, answer: Answer
) -> None:
    pod = shapes[0][0].pod
    lending = await read_lending(api, pod.metadata.namespace, forecast.views.values())
    if not lending.guarantees:
        return
    inquiries = (each for subject, _ in shapes for each in forecast.inquiries(subject))
    selected = {view.name: view for each in inquiries for view in each.selected(forecast.nodes)}
    lent = (view for view in selected.values() if any(borrowers_on(view, lending)))
    views = list(itertools.islice(lent, needed + _MORE_NODES))

    def use_after(victims: Sequence[PodDetails]) -> Use | None:
        after = forecast.copy()
        after.remove(victims)
        end, counts = best_plan(after, shapes, needed)
        # Of more members than it needs, the smallest.
        uses = sorted(Use().plus(*(Use(*c[:2]) for _, c in charges)) for _, charges in end.charged)
        spare = sum(counts) - needed
        return Use().plus(*uses[: max(len(uses) - spare, 0)]) if victims and spare >= 0 else None

    borrowers = [borrowers_on(view, lending) for view in views]
    if not (use := use_after(_evictable(lending, views, borrowers))):
        return
    may_evict = all(each.pod.spec.preemption_policy != "Never" for each, _ in shapes)
    if not (lending.covers(use) and may_evict):
        add_guarantee_cause(lending, use, "its gang", "borrowers", answer, may_evict=may_evict)
    elif budgets := await read_budgets(api, pod, lending, views, answer):
        pods = await asyncio.gather(*(holders_on(api, view, lending.namespace) for view in views))
        if not use_after(_evictable(lending, views, pods, budgets)):
            add_budget_cause(pod, budgets, _evictable(lending, views, pods), answer)


def _evictable(
    lending: Lending,
    views: Sequence[NodeView],
    pods: Sequence[Iterable[PodDetails]],
    budgets: Sequence[Budget] = (),
) -> list[PodDetails]:
    """As many borrowers as may go, one GPU after another. pods: those on each of the nodes."""
    rule, victims = Budgets(budgets), []
    taken: dict[str, list[Use]] = {}
    for view, own in zip(views, pods, strict=True):
        by_name = {(each.metadata.namespace, each.metadata.name): each for each in own}
        for (namespace, name), use in shares_on(view).items():
            if not (lending.lends_to(namespace) and (pod := by_name.get((namespace, name)))):
                continue
            victim, before = allocated_pod_of(pod), taken.setdefault(namespace, [])
            if rule.allow([victim]) and lending.can_spare({namespace: [*before, use]}):
                rule.spend(victim)
                before.append(use)
                victims.append(pod)
    return victims
