"""The page's smaller lists: teams, gangs, reservations, resizes and requested nodes."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

import msgspec
from msgspec.structs import asdict

from extender.autoscaling.planning.scale_up import ScalePlan
from extender.page.views.pending import PendingSummary, could_use
from extender.page.views.query import Query, natural
from gpuslice.gpus.allocation import Allocation
from gpuslice.objects.pod import Metadata
from gpuslice.objects.words import counted
from gpuslice.requests import reasons
from gpuslice.requests.gangs import MAX_GANG_SIZE
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.standings import for_namespace, standings_of
from gpuslice.scheduling.state.gangs import Gang
from gpuslice.scheduling.state.resizes import STILL_IN_USE
from gpuslice.teams.standing import Team


class ShownTeam(Team):
    # The other limits, in the words of gpuslice quota.
    other_ceilings: list[str]
    has_unclear_guarantee: bool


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


class Share(msgspec.Struct, rename="camel"):
    """What one container has on all its GPUs."""

    # Empty if the pod has no other with a GPU.
    container: str
    memory_mib: int = msgspec.field(name="memoryMiB")
    limit_mib: int = msgspec.field(name="limitMiB")
    cores: int


class PendingResize(msgspec.Struct):
    namespace: str
    name: str
    node: str
    has: list[Share]
    # Empty until that is known.
    wanted: list[Share]
    cause: str


class RequestedNodes(msgspec.Struct):
    pool: str
    nodes: int
    pods: int
    # Whether none has come for a long time.
    unanswered: bool


_Row = TypeVar("_Row", PendingGang, Reservation, PendingResize)


def teams(placer: Placer, pending: Iterable[PendingSummary], query: Query) -> list[ShownTeam]:
    demands = ((summary.pod.metadata.namespace, summary.demand) for summary in pending)
    standings = standings_of(placer, demands)
    if query.hides_others:
        standings = for_namespace(standings, placer.ledger.teams, query.namespace)
    found = [team for team in standings.teams if query.shows(team.namespace, "")]
    return [
        ShownTeam(
            **asdict(team),
            other_ceilings=list(map(str, team.other_limits)),
            has_unclear_guarantee=placer.ledger.teams.tree.of(team.namespace).has_unclear_guarantee,
        )
        for team in sorted(found, key=lambda team: query.inexactness(team.namespace))
    ]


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
    return _in_order(found, query)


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
    return _in_order(found, query)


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
        about, node = resize.pod.metadata, resize.pod.spec.node_name
        if _shows(placer, query, about, [node]):
            has, wanted = _shares(resize.has), _shares(resize.wanted) if resize.wanted else []
            cause = resize.refusal or resize.obstacle or STILL_IN_USE * resize.shrinks
            found.append(PendingResize(about.namespace, about.name, node, has, wanted, cause))
    return _in_order(found, query)


def _shares(allocation: Allocation) -> list[Share]:
    return [
        Share(
            name if len(allocation.containers) > 1 else "",
            sum(grant.memory_mib for grant in grants),
            sum(max(grant.limit_mib, grant.memory_mib) for grant in grants),
            sum(grant.cores for grant in grants),
        )
        for name, grants in allocation.containers.items()
    ]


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


def _in_order(rows: Iterable[_Row], query: Query) -> list[_Row]:
    def rank(row: _Row) -> tuple[int, str]:
        return query.inexactness(row.namespace, row.name), natural(f"{row.namespace}/{row.name}")

    return sorted(rows, key=rank)
