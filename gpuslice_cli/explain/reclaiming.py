"""A pod that takes back room from borrowers, or that could if its guarantee covered it."""

import re
from collections.abc import Iterator, Sequence

import msgspec

from gpuslice.allocations.overview import BORROWERS, NodeView
from gpuslice.explain.answer import Answer
from gpuslice.explain.explanation import Blocker, Explanation
from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.objects.pod import Metadata, Object
from gpuslice.objects.pod_details import PodDetails, SpecDetails
from gpuslice.objects.words import counted, quantity
from gpuslice.teams.guarantees import Use
from gpuslice.teams.quota import MEMORY
from gpuslice_cli.explain.victims import Clearing
from gpuslice_cli.fleet.guarantees import (
    ANNOTATIONS,
    Lending,
    guarantee_in,
    in_words,
    shares_on,
)
from gpuslice_cli.fleet.source import list_if_allowed

_RECLAIMING = "GPUReclaiming"
_WAITING = re.compile(r"Waiting for ([0-9]{1,9}) borrowers? to end")


class _Event(Object):
    involved_object: Metadata = msgspec.field(default_factory=Metadata)
    message: str = ""
    last_timestamp: str | None = None


async def blame_borrowers(
    api: Api, pods: Sequence[PodDetails], is_held: bool | None, answer: Answer
) -> None:
    """pods: the pod, or its gang's. is_held: whether the extender keeps room for them, if known.

    An Event outlives the wait that it tells of, so only room that is still kept confirms it.
    """
    if is_held is False or not pods:
        return
    path = paths.namespaced(pods[0].metadata.namespace, "events")
    events = await list_if_allowed(api, path, _Event, {"fieldSelector": f"reason={_RECLAIMING}"})
    uids = {each.metadata.uid for each in pods}
    found = [
        (each.last_timestamp or "", int(said[1]))
        for each in events or ()
        if each.involved_object.uid in uids and (said := _WAITING.match(each.message))
    ]
    if not found:
        return
    since, answer.waits_for_borrowers = max(found)
    text = f"it waits for {counted(answer.waits_for_borrowers, 'borrower')} to end"
    remedy = "wait: they were evicted for its guarantee, and have their grace period to end"
    answer.changes = []
    answer.blame(Explanation(obstacles=[Blocker("reclaim", text)], changes=[remedy]))
    if is_held is None:
        answer.remarks.append(f"The borrowers are those of the Event {_RECLAIMING} of {since}")


def blame_guarantee(clearing: Clearing, views: Sequence[NodeView], answer: Answer) -> None:
    """Says why the pod does not reclaim, if borrowers have the room that it needs."""
    lending, found = clearing.lending, []
    for view in views:
        for victims in clearing.sets(view, list(borrowers_on(view, lending))):
            if victims and (use := clearing.use_after(view, victims)):
                if lending.covers(use) and clearing.may_evict:
                    return
                found.append((use, view, victims))
    if not found:
        return
    use, view, victims = min(found, key=lambda each: (not lending.covers(each[0]), each[0]))
    borrowers = counted(len(clearing.fewest(view, victims)), "borrower")
    if any(each.metadata.namespace == BORROWERS for each in victims):
        borrowers = "borrowers"
    add_guarantee_cause(lending, use, "it", borrowers, answer, may_evict=clearing.may_evict)


def add_guarantee_cause(
    lending: Lending, use: Use, who: str, borrowers: str, answer: Answer, *, may_evict: bool
) -> None:
    """use: what the pod or the gang would allocate."""
    why, remedies = _why_not(lending, use)
    text = f"{who} could reclaim the room of {borrowers}, but {why}"
    if not may_evict:
        text += " and " * bool(why) + "it has preemptionPolicy: Never"
        allow = "give it a priority class that may preempt"
        remedies = [f"{each}, and {allow}" for each in remedies] or [allow]
    answer.obstacles.append(Blocker("guarantee", text))
    answer.changes += remedies


def borrowers_on(view: NodeView, lending: Lending) -> Iterator[PodDetails]:
    """As far as the fleet tells of them. The user may not be allowed to read the pods."""
    for namespace, name in shares_on(view):
        if lending.lends_to(namespace):
            yield PodDetails(SpecDetails(node_name=view.name), metadata=Metadata(name, namespace))


def _why_not(lending: Lending, more: Use) -> tuple[str, list[str]]:
    """With the remedies. Nothing if the guarantee covers the pod."""
    if lending.covers(more):
        return "", []
    total = lending.own_use.plus(more)
    enough = f"{ANNOTATIONS[MEMORY]}: {quantity(total.memory_mib)}"
    try:
        guarantee = guarantee_in(lending.own_quotas)
    except ValueError as cause:
        return f"its namespace has no guarantee, since {cause}", ["correct that annotation"]
    exceeded = [
        (amount, most)
        for amount, most in enumerate(guarantee or ())
        if most is not None and total[amount] > most
    ]
    if not exceeded:
        why = "its namespace has no guarantee" + " of memory" * bool(guarantee)
        return why, [f"annotate a ResourceQuota of {lending.namespace} with {enough}"]
    why = "it would take its namespace to " + " and ".join(
        f"{in_words(amount, total[amount])}, past its guarantee of {in_words(amount, most)}"
        for amount, most in exceeded
    )
    raises = (
        f"{ANNOTATIONS[amount]} to {quantity(total[amount]) if amount == MEMORY else total[amount]}"
        for amount, _ in exceeded
    )
    remedies = [f"raise {' and '.join(raises)}"]
    if guarantee and guarantee.covers(Use(), more):
        excess = " and ".join(in_words(amount, total[amount] - most) for amount, most in exceeded)
        remedies.insert(0, f"end pods of {lending.namespace} that have {excess}")
    return why, remedies
