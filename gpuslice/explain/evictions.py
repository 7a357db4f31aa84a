"""Puts into words why a pod does not evict others, or whom it waits for."""

from collections.abc import Container, Iterable, Sequence

from gpuslice.allocations.disruption import AllocatedPod, Budget, Budgets
from gpuslice.allocations.overview import BORROWERS, NodeView
from gpuslice.explain.answer import Answer
from gpuslice.explain.explanation import Blocker, Explanation, Steps
from gpuslice.explain.forecast import Forecast
from gpuslice.objects import names
from gpuslice.objects.words import counted, quantity
from gpuslice.scheduling.blocked import Blocked, Restriction, why_blocked
from gpuslice.scheduling.plan import Cause, Workload
from gpuslice.teams.accounts import Use
from gpuslice.teams.entitlements import GUARANTEE_KEYS
from gpuslice.teams.guarantees import in_words
from gpuslice.teams.quota import MEMORY

_SHOWN = 3


def blame_borrowers(
    fleet: Iterable[NodeView], namespace: str, pending: Container[str], answer: Answer
) -> None:
    """Adds the borrowers that have yet to leave the room that is held for those pods."""
    occupants = (occupant for view in fleet for gpu in view.gpus for occupant in gpu.occupants)
    awaited = (
        o.awaits_borrowers for o in occupants if o.name in pending and o.namespace == namespace
    )
    if count := max(awaited, default=0):
        text = f"it waits for {counted(count, 'borrower')} to end"
        answer.waits_for_borrowers, answer.changes = count, []
        answer.blame(Explanation.of("reclaim", text))
        answer.waits_for = "the pods that were evicted for it, which have their grace period to end"


def blame_restrictions(forecast: Forecast, workload: Workload, answer: Answer) -> Steps[None]:
    """Says what keeps a workload from evicting the pods that have its room."""
    namespace, tree = workload.namespace, forecast.cluster.ledger.teams.tree
    could_evict = workload.may_evict and (workload.priority > 0 or namespace in tree.owners)
    if _is_within_a_guarantee(forecast, workload):
        _blame_outsiders(forecast, answer)
    others = (
        o for view in forecast.fleet.views.values() for gpu in view.gpus for o in gpu.occupants
    )
    if could_evict and forecast.lacks_budgets and any(o.namespace != namespace for o in others):
        answer.remarks.append(
            "Other namespaces' disruption budgets are not checked, since you may not list them"
        )
    if not (forecast.budgets or tree.lenders):
        return
    if not (blocked := (yield from why_blocked(forecast.cluster, workload))):
        return
    if set(blocked.restrictions) == {Restriction.BUDGETS}:
        answer.blame(_budget_cause(blocked, forecast.budgets))
        return
    victims, why, remedies = blocked.plan.victims, list[str](), list[str]()
    if Restriction.GUARANTEE in blocked.restrictions:
        loads = (load for _, room, _ in blocked.plan.placements for load in room.loads.values())
        shortfall, remedies = _beyond_guarantee(forecast, namespace, Use.of(loads))
        why.append(shortfall)
    if Restriction.PREEMPTION_POLICY in blocked.restrictions:
        why.append("it has preemptionPolicy: Never")
        allow = "give it a priority class that may preempt"
        remedies = [f"{remedy}, and {allow}" for remedy in remedies] or [allow]
    is_counted = not workload.gang and all(victim.namespace != BORROWERS for victim in victims)
    borrowers = counted(len(victims), "borrower") if is_counted else "borrowers"
    who = "its gang" if workload.gang else "it"
    text = f"{who} could reclaim the room of {borrowers}, but {' and '.join(why)}"
    answer.obstacles.append(Blocker("guarantee", text))
    answer.changes += remedies


def _is_within_a_guarantee(forecast: Forecast, workload: Workload) -> bool:
    """Judges by what it would take of the smallest GPUs."""
    teams = forecast.cluster.ledger.teams
    sizes = (gpu.memory_mib for view in forecast.fleet.samples for gpu in view.gpus)
    more = Use(*map(int, workload.demand.on_gpus_of(min(sizes, default=0))))
    return any(
        teams.tree.of(holder).guarantees[model].covers(teams.use_of(holder, model), more)
        for holder, model in teams.tree.guarantees_over(workload.namespace)
    )


def _blame_outsiders(forecast: Forecast, answer: Answer) -> None:
    for limit, left in forecast.left_to_outsiders:
        if left < 0:
            held = in_words(limit.amount, -left)
            text = (
                f"namespaces that state no guarantee or weight hold {held} "
                "of the room that is guaranteed, and their pods are never evicted for it"
            )
            remedy = (
                "wait for those pods to end, or give their namespaces a ResourceQuota with "
                f'{names.WEIGHT}: "1". gpuslice doctor names them'
            )
            answer.blame(Explanation(obstacles=[Blocker("guarantee", text)], changes=[remedy]))
            return


def _budget_cause(blocked: Blocked, budgets: Sequence[Budget]) -> Explanation:
    def covering(pod: AllocatedPod) -> list[Budget]:
        own = (budget for budget in budgets if budget.metadata.namespace == pod.namespace)
        return [b for b in own if b.spec.selector and b.spec.selector.selects(pod.labels)]

    victims = blocked.plan.victims
    exhausted = [budget for budget in budgets if not Budgets([budget]).allow(victims)]
    blamed = exhausted or max(map(covering, victims), key=len)
    named = " and ".join(f"{b.metadata.namespace}/{b.metadata.name}" for b in blamed)
    protected = [
        f"{p.namespace}/{p.name}" for p in victims if any(b in blamed for b in covering(p))
    ]
    shown = ", ".join([*protected[:_SHOWN], "…"] if protected[_SHOWN:] else protected)
    verb = "preempt" if blocked.cause is Cause.PREEMPTION else "reclaim the room of"
    text = f"it could {verb} {shown}, but the PodDisruptionBudget {named} does not allow that"
    remedy = f"lower minAvailable or raise maxUnavailable in {named}, or end {shown} yourself"
    if blocked.cause is Cause.RECLAIM:
        remedy += ", or wait: a budget delays a reclaim only for reclaimPastBudgetsAfterSeconds"
    if not exhausted:
        remedy = f"keep only one of {named}, since a pod with two budgets cannot be evicted"
    return Explanation.of("budget", text, remedy)


def _beyond_guarantee(forecast: Forecast, namespace: str, more: Use) -> tuple[str, list[str]]:
    """Returns why the guarantee does not cover that much more, and the remedies."""
    total = forecast.cluster.ledger.teams.use_of(namespace).plus(more)
    enough = f"{GUARANTEE_KEYS[MEMORY]}: {quantity(total.memory_mib)}"
    stated = forecast.cluster.ledger.teams.tree.of(namespace)
    if slip := next((slip for slip in stated.slips if slip.key in GUARANTEE_KEYS), None):
        return f"its namespace {slip}", ["correct that annotation"]
    guarantee = stated.guarantees.get("")
    if stated.guarantees and not guarantee:
        why = f"it is not within its namespace's guarantee on {' or '.join(stated.guarantees)}"
        return why, [f"raise that guarantee, or add {enough}"]
    exceeded = [
        (amount, most)
        for amount, most in enumerate(guarantee or ())
        if most is not None and total[amount] > most
    ]
    if not exceeded:
        why = "its namespace has no guarantee" + (" of memory" if guarantee else "")
        return why, [f"annotate a ResourceQuota of {namespace} with {enough}"]
    why = "it would take its namespace to " + " and ".join(
        f"{in_words(amount, total[amount])}, past its guarantee of {in_words(amount, most)}"
        for amount, most in exceeded
    )
    written = quantity(total.memory_mib), total.cores
    raises = (f"{GUARANTEE_KEYS[amount]} to {written[amount]}" for amount, _ in exceeded)
    remedies = [f"raise {' and '.join(raises)}"]
    if guarantee and guarantee.covers(Use(), more):
        excess = " and ".join(in_words(amount, total[amount] - most) for amount, most in exceeded)
        remedies.insert(0, f"end pods of {namespace} that have {excess}")
    return why, remedies
