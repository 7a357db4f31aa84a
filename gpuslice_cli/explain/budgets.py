"""A pod that could evict others, if disruption budgets did not protect them."""

import asyncio
from collections.abc import Iterable, Iterator, Sequence

from gpuslice.allocations.disruption import Budget, Budgets, allocated_pod_of
from gpuslice.allocations.overview import NodeView
from gpuslice.explain.answer import Answer
from gpuslice.explain.explanation import Blocker, Explanation
from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.kube.watch import FROM_CACHE
from gpuslice.objects.pod_details import PodDetails
from gpuslice_cli.explain.victims import Clearing, Victims
from gpuslice_cli.fleet.guarantees import Lending, shares_on
from gpuslice_cli.fleet.source import list_if_allowed

_SHOWN = 3


async def blame_budgets(
    api: Api, clearing: Clearing, views: Sequence[NodeView], answer: Answer
) -> None:
    pod = clearing.pod
    if not clearing.may_evict:
        return
    if not (budgets := await read_budgets(api, pod, clearing.lending, views, answer)):
        return
    rule = Budgets(budgets)

    def is_allowed(victims: Victims) -> bool:
        return rule.allow(map(allocated_pod_of, _staying(victims)))

    def clearing_sets(view: NodeView, sets: Iterable[Victims]) -> Iterator[Victims]:
        return (each for each in sets if each and clearing.use_after(view, each))

    needed: Victims = []
    holders = await asyncio.gather(
        *(holders_on(api, view, pod.metadata.namespace) for view in views)
    )
    for view, pods in zip(views, holders, strict=True):
        candidates = _evictable(clearing, view, pods)
        if not (victims := next(clearing_sets(view, clearing.sets(view, candidates)), None)):
            continue
        if any(clearing_sets(view, clearing.sets(view, candidates, is_allowed))):
            return
        # The protected ones are spared first, so that only those that matter are named.
        needed = needed or clearing.fewest(
            view, sorted(victims, key=lambda each: not _covering(budgets, [each]))
        )
    add_budget_cause(pod, budgets, needed, answer)


def add_budget_cause(
    pod: PodDetails, budgets: Sequence[Budget], victims: Victims, answer: Answer
) -> None:
    if blamed := _forbidding(budgets, victims):
        answer.blame(_cause(pod, blamed, victims))


async def read_budgets(
    api: Api, pod: PodDetails, lending: Lending, views: Sequence[NodeView], answer: Answer
) -> list[Budget]:
    """Of the namespaces that have shares on those nodes, as far as the user may see them."""
    namespaces = {t.namespace for view in views for gpu in view.cards for t in gpu.tenants}
    if not namespaces:
        return []
    own = pod.metadata.namespace
    budgets = await list_if_allowed(api, paths.DISRUPTION_BUDGETS, Budget, FROM_CACHE)
    if budgets is None:
        path = paths.namespaced(own, "poddisruptionbudgets", "/apis/policy/v1")
        budgets = await list_if_allowed(api, path, Budget) or []
        if (pod.spec.priority > 0 or own in lending.guarantees) and namespaces - {own}:
            answer.remarks.append(
                "Other namespaces' disruption budgets are not checked, since you may not list them"
            )
    return [each for each in budgets if each.metadata.namespace in namespaces]


async def holders_on(api: Api, view: NodeView, namespace: str) -> list[PodDetails]:
    """The pods with a share there, as far as the user may see them."""
    query = {"fieldSelector": f"spec.nodeName={view.name},{paths.UNFINISHED}", **FROM_CACHE}
    pods = await list_if_allowed(api, paths.PODS, PodDetails, query)
    if pods is None:
        own = paths.namespaced(namespace, "pods")
        pods = await list_if_allowed(api, own, PodDetails, query) or []
    shares = shares_on(view)
    return [each for each in pods if (each.metadata.namespace, each.metadata.name) in shares]


def _evictable(clearing: Clearing, view: NodeView, pods: Victims) -> list[PodDetails]:
    """Those of a lower priority, and the borrowers if the pod is within its guarantee."""
    lending = clearing.lending
    use = clearing.use_after(view, pods) if lending.guarantees else None
    reclaims = use is not None and lending.covers(use)
    return [
        each
        for each in pods
        if each.spec.priority < clearing.pod.spec.priority
        or (reclaims and lending.lends_to(each.metadata.namespace))
    ]


def _staying(pods: Sequence[PodDetails]) -> list[PodDetails]:
    return [each for each in pods if not each.metadata.deletion_timestamp]


def _covering(budgets: Sequence[Budget], pods: Sequence[PodDetails]) -> list[Budget]:
    return [
        budget
        for budget in budgets
        if budget.spec.selector
        and any(
            pod.metadata.namespace == budget.metadata.namespace
            and budget.spec.selector.selects(pod.metadata.labels)
            for pod in _staying(pods)
        )
    ]


def _forbidding(budgets: Sequence[Budget], victims: Sequence[PodDetails]) -> list[Budget]:
    allocated_pods = list(map(allocated_pod_of, _staying(victims)))
    return [each for each in budgets if not Budgets([each]).allow(allocated_pods)] or next(
        (both for pod in victims if len(both := _covering(budgets, [pod])) > 1), []
    )


def _cause(pod: PodDetails, budgets: Sequence[Budget], victims: Victims) -> Explanation:
    named = " and ".join(f"{each.metadata.namespace}/{each.metadata.name}" for each in budgets)
    protected = [each.full_name for each in victims if _covering(budgets, [each])]
    shown = ", ".join(protected[:_SHOWN]) + ", …" * (len(protected) > _SHOWN)
    are_lesser = all(each.spec.priority < pod.spec.priority for each in victims)
    verb = "preempt" if are_lesser else "reclaim the room of"
    text = f"it could {verb} {shown}, but the PodDisruptionBudget {named} does not allow that"
    remedy = f"lower minAvailable or raise maxUnavailable in {named}, or end {shown} yourself"
    if all(each.status.disruptions_allowed >= len(protected) for each in budgets):
        remedy = f"keep only one of {named}, since a pod with two budgets cannot be evicted"
    return Explanation(obstacles=[Blocker("budget", text)], changes=[remedy])
