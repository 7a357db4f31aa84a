"""Reads a pending pod's gang."""

import re
from dataclasses import dataclass, field

from gpuslice.explain.explanation import Explanation
from gpuslice.explain.gangs import GangStatus, UnknownSize, gang_holding, terms_for
from gpuslice.explain.pending_gang import PendingGang
from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.kube.gangs import successes_in_run_of
from gpuslice.kube.watch import FROM_CACHE
from gpuslice.objects.pod_details import PodDetails
from gpuslice.requests import reasons
from gpuslice.requests.gangs import Terms, gang_of, run_of
from gpuslice_cli.fleet.source import list_if_allowed

_NOT_FAILED = {"fieldSelector": "status.phase!=Failed", **FROM_CACHE}
_OF_THE_GANG = re.compile("the pod's (gang|PodGroup)")


@dataclass
class ReadGang(PendingGang):
    unbound: list[PodDetails] = field(default_factory=list)
    bound: list[PodDetails] = field(default_factory=list)
    terms: Terms = field(default_factory=Terms)


async def read_gang(api: Api, pod: PodDetails) -> ReadGang | None:
    if not (name := gang_holding(pod)):
        return None
    gang = ReadGang(GangStatus(name.name), {pod.metadata.name}, unbound=[pod])
    path = paths.namespaced(name.namespace, "pods")
    if (listed := await list_if_allowed(api, path, PodDetails, _NOT_FAILED)) is None:
        gang.unknown = UnknownSize("Its gang is not checked, since you may not list pods")
        return gang
    others = (each for each in listed if each.metadata.uid != pod.metadata.uid)
    named = [pod, *(each for each in others if gang_of(each.metadata) == name)]
    living = [each for each in named if not (each.finished or each.metadata.deletion_timestamp)]
    members = [each for each in living if not each.spec.scheduling_gates]
    gang.unbound = [each for each in members if not each.spec.node_name]
    gang.pending = {member.metadata.name for member in gang.unbound}
    gang.bound = [member for member in members if member.spec.node_name]
    runs = {run_of(member.metadata): member.metadata for member in living}
    done = sum([await successes_in_run_of(api, about) for run, about in runs.items() if run])
    if gang.bound:
        ended = (m.metadata for m in named if m.finished and not m.metadata.deletion_timestamp)
        done += sum(not run_of(about) for about in ended)
    gang.gated = len(living) - len(members)
    gang.status.members = len(members) + done
    gang.status.bound = gang.status.members - len(gang.unbound)
    try:
        gang.terms = await terms_for(api, [each.metadata for each in members or [pod]])
        gang.status.size = gang.terms.size
    except UnknownSize as unknown:
        gang.unknown = unknown
    return gang


def scheduler_refusal(gang: ReadGang) -> Explanation | None:
    """The scheduler also knows of rules that the user may not read, or that we do not judge."""
    refused = [each for each in gang.unbound if each.refusal]
    if len(gang.unbound) - len(refused) >= gang.needed:
        return None
    text = f"its gang {gang.status.name} does not fit as a whole"
    # The other reasons that name the gang are out of date, since it is complete.
    if other := next((each for each in refused if not _OF_THE_GANG.search(each.refusal)), None):
        name = other.metadata.name
        text += f": of the member {name}, the scheduler says {other.refusal}"
        return Explanation.of("gang", text, f"remove what keeps {name} pending")
    if any(reasons.GANG_HAS_NO_ROOM in each.refusal for each in refused):
        remedy = "make room for all of its members at once, or loosen their affinity"
        return Explanation.of("gang", f"the scheduler finds that {text}", remedy)
    return None
