"""The page's smaller lists: teams, gangs, reservations, resizes and requested nodes."""

from collections.abc import Iterable, Iterator

import msgspec

from extender.autoscaling.planning.scale_up import ScalePlan
from extender.page.views.pending import PendingSummary, could_use
from extender.page.views.query import Query, natural
from gpuslice.gpus.allocation import pod_loads
from gpuslice.objects.pod import Metadata
from gpuslice.objects.words import counted
from gpuslice.requests import reasons
from gpuslice.requests.gangs import MAX_GANG_SIZE
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.standings import for_namespace, standings_of
from gpuslice.scheduling.state.gangs import Gang
from gpuslice.scheduling.state.resizes import STILL_IN_USE
from gpuslice.teams.accounts import Use
from gpuslice.teams.standing import Amounts, Team


class PendingGang(msgspec.Struct):
    namespace: str
    name: str
    # None is unknown.
    size: int | None
    members: int
    bound: int
    cause: str


class Reservation(msgspec.Struct):
    namespace: str
    name: str
    nodes: list[str]
    cause: str


class PendingResize(msgspec.Struct):
    namespace: str
    name: str
    node: str
    has: Amounts
    wanted: Amounts | None
    cause: str


class RequestedNodes(msgspec.Struct):
    pool: str
    nodes: int
    pods: int
    # Whether none has come for a long time.
    unanswered: bool


def teams(placer: Placer, pending: Iterable[PendingSummary], query: Query) -> list[Team]:
    demands = ((summary.pod.metadata.namespace, summary.demand) for summary in pending)
    standings = standings_of(placer, demands)
    if query.hides_others:
        standings = for_namespace(standings, placer.ledger.teams, query.namespace)
    return [team for team in standings.teams if query.shows(team.namespace, "")]


def gangs(placer: Placer, query: Query) -> list[PendingGang]:
    found, of_model = [], [each for each in placer.ledger.kinds if each.model == query.model]
    for (namespace, name), gang in placer.gangs.by_name.items():
        pending = gang.pending.values()
        if (
            (pending and gang.is_waiting)
            and query.shows(namespace, name, *(each.pod.full_name for each in pending))
            and (not query.model or any(could_use(each.request, of_model) for each in pending))
        ):
            bound = len(gang.bound) + gang.succeeded
            count = bound + len(gang.pending)
            found.append(PendingGang(namespace, name, gang.size, count, bound, _awaited_by(gang)))
    return sorted(found, key=_by_name)


def _awaited_by(gang: Gang) -> str:
    if gang.size is None and gang.group:
        return f"another PodGroup: {gang.why_no_size}"
    if gang.size is None:
        return f"its PodGroup {gang.name.name}, which does not exist"
    if gang.size > MAX_GANG_SIZE:
        return f"a smaller size: {reasons.gang_is_too_large(MAX_GANG_SIZE)}"
    if not gang.is_complete:
        return counted(gang.needed - len(gang.pending), "more member")
    if gang.attempt:
        return "the scheduler to bind its members, whose room is reserved"
    return f"room for {counted(gang.needed, 'member')} at once" + "".join(
        f" within one {key}" for key in gang.within
    )


def reservations(placer: Placer, query: Query) -> list[Reservation]:
    found = (r for r in _reservations(placer) if _shows(placer, query, r, r.nodes))
    return sorted(found, key=_by_name)


def _reservations(placer: Placer) -> Iterator[Reservation]:
    for hold in placer.reservations.values():
        by_node = hold.reserved or {}
        count = counted(sum(map(len, by_node.values())), "GPU")
        cause = f"It has waited long, so later pods are kept off {count}"
        yield Reservation(
            hold.owner.namespace, hold.owner.name, sorted(by_node, key=natural), cause
        )
    for kept in placer.clearings.values():
        pod, left = kept.owner, sum(v.uid in placer.ledger.uids for v in kept.awaited)
        cause = f"It waits for {counted(left, 'evicted pod')} to end"
        yield Reservation(pod.namespace, pod.name, [kept.node], cause)
    for move in (each.stored for each in placer.moves.by_uid.values()):
        cause = "It is being moved, and the room is kept for its replacement"
        yield Reservation(move.namespace, move.name, [move.node], cause)


def resizes(placer: Placer, query: Query) -> list[PendingResize]:
    found = []
    for resize in placer.resizes.by_uid.values():
        pod, about, node = resize.pod, resize.pod.metadata, resize.pod.spec.node_name
        if _shows(placer, query, about, [node]):
            has, wanted = (
                Amounts(*Use.of(pod_loads(each, pod).values()))
                for each in (resize.has, resize.wanted or resize.has)
            )
            cause = resize.refusal or resize.obstacle or STILL_IN_USE * resize.shrinks
            new = wanted if resize.wanted else None
            found.append(PendingResize(about.namespace, about.name, node, has, new, cause))
    return sorted(found, key=_by_name)


def requested_nodes(plan: ScalePlan, query: Query) -> list[RequestedNodes]:
    found: dict[str, RequestedNodes] = {}
    for node in plan.wanted:
        models = {gpu.model for gpu in node.gpus}
        pods = [
            each.uid
            for each in node.pods
            if query.shows(each.account.namespace, each.pod.metadata.name, node.pool, *models)
        ]
        if pods and query.model in ("", *models):
            row = found.setdefault(node.pool, RequestedNodes(node.pool, 0, 0, False))
            row.nodes += 1
            row.pods += len(pods)
            row.unanswered |= not plan.unanswered.isdisjoint(pods)
    return [found[pool] for pool in sorted(found, key=natural)]


def _shows(placer: Placer, query: Query, pod: Reservation | Metadata, nodes: list[str]) -> bool:
    models = {gpu.model for node in nodes for gpu in placer.gpus_on(node)}
    return query.model in ("", *models) and query.shows(pod.namespace, pod.name, *nodes, *models)


def _by_name(row: PendingGang | Reservation | PendingResize) -> str:
    return natural(f"{row.namespace}/{row.name}")
