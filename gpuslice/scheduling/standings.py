"""The teams' tree and the order of service, as people see them."""

import functools
from collections import defaultdict
from collections.abc import Generator, Iterable, Mapping, Sequence

from msgspec.structs import replace

from gpuslice.gpus.request import RequestError
from gpuslice.objects.pod import Pod
from gpuslice.scheduling.state.cluster_state import ClusterState
from gpuslice.scheduling.state.gangs import Gang
from gpuslice.teams.accounts import Charges, Use, plain_account
from gpuslice.teams.demand import Demand
from gpuslice.teams.fair_shares import FairShares
from gpuslice.teams.quota import CORES, MEMORY, OUTSIDERS, ceiling_of, is_ceiling
from gpuslice.teams.registry import Teams
from gpuslice.teams.standing import Amounts, OtherLimit, Queue, Standings, Team, Turn

_HELD = "room is held for it"
_NOT_IN_LINE = "it is not in line; gpuslice why tells the cause"
_PODS_A_STEP = 16


def demand_of(state: ClusterState, pod: Pod) -> Demand:
    queued = state.waiting.get(pod.metadata.uid)
    try:
        request = queued.request if queued else state.request_of(pod)
    except RequestError:
        return Demand(unclear_pods=1)
    return Demand.of(pod, request) if request and not pod.metadata.deletion_timestamp else Demand()


def standings_of(state: ClusterState, pending: Iterable[tuple[str, Demand]]) -> Standings:
    """Takes the namespace and the demand of each pending pod."""
    teams, tree = state.ledger.teams, state.ledger.teams.tree
    demands, held = defaultdict[str, list[Demand]](list), defaultdict[str, list[Charges]](list)
    for namespace, demand in pending:
        for holder in tree.line_of(namespace) if demand != Demand() else ():
            demands[holder].append(demand)
    # Room that is kept for a pending pod counts as demand, and not yet as allocated.
    for hold in state.holds.by_key.values():
        if hold.assignment and (account := hold.assignment.account):
            for holder in tree.line_of(account.namespace):
                held[holder].append(state.ledger.charges_of(hold.assignment))
    named = {*teams.own.by_holder, *teams.limits, *tree.entitlements, *tree.departments, *demands}
    shares = state.fair_shares()
    rows = [
        _team(teams, shares, name, Demand.total(demands[name]), held[name])
        for name in sorted(named, key=lambda name: tree.line_of(name)[::-1])
    ]
    return Standings(rows, [], teams.left_to_outsiders())


def for_namespace(standings: Standings, teams: Teams, namespace: str) -> Standings:
    """Leaves out every name that the namespace's own quotas do not have."""
    own = [replace(team, depth=0) for team in standings.teams if team.namespace == namespace]
    if not own:
        own = [_team(teams, FairShares(teams, {}, 0), namespace, Demand(), ())]
    joint = [
        (limit._replace(quota="", holder=limit.holder if limit.holder == OUTSIDERS else "-"), left)
        for limit, left in teams.allowance(plain_account(namespace)).limits
        if limit.holder
    ]
    return Standings(own, joint, standings.left_to_outsiders)


def _team(
    teams: Teams, shares: FairShares, name: str, pending: Demand, held: Sequence[Charges]
) -> Team:
    @functools.cache
    def use(model: str) -> Use:
        return teams.use_of(name, model).minus(*(Use.charged(own, model) for own in held))

    stated, limits, share = teams.tree.of(name), teams.limits.get(name, ()), shares.of(name)
    guarantees = {model: Amounts(*own) for model, own in stated.guarantees.items()}
    ceilings = (ceiling_of(limits, amount) for amount in (MEMORY, CORES))
    others = (limit for limit in limits if not is_ceiling(limit))
    fair = [round(share.fair * most) if share else 0 for most in shares.fleet]
    problems = *stated.slips, *teams.tree.faults_of(name, {stated.parent})
    return Team(
        namespace=name,
        parent=teams.tree.parent_of(name),
        depth=len(teams.tree.line_of(name)) - 1,
        weight=stated.weight,
        guarantee=guarantees.pop("", Amounts()),
        model_guarantees=guarantees,
        ceiling=Amounts(*(limit.most if limit else None for limit in ceilings)),
        fair_share=Amounts(*fair) if any(shares.fleet) else Amounts(),
        allocated=Amounts(*use("")),
        borrowed=Amounts(*teams.borrowed(name, use) or ()),
        pending=pending,
        other_limits=[OtherLimit(o.quota, o.key, o.most, bool(o.scopes)) for o in others],
        problem=". It also ".join(map(str, problems)),
    )


def order_of_service(
    state: ClusterState, unbound: Mapping[str, Pod]
) -> Generator[None, None, Queue]:
    """Returns the order in which they would get room if each fitted in its turn, and none ended."""
    left = {uid: pod for uid, pod in unbound.items() if not pod.metadata.deletion_timestamp}
    turns: list[Turn] = []

    def take(uid: str, note: str = "") -> Turn | None:
        gang = state.gangs.waiting_gang_of(uid)
        pods = [left.pop(member) for member in (gang.pending if gang else [uid]) if member in left]
        if pods:
            place = None if note == _NOT_IN_LINE else len(turns) + 1
            turns.append(_turn(state, place, pods, gang, note))
        return turns[-1] if pods else None

    for uid in [*state.grants, *state.clearings]:
        take(uid, _HELD)
    lined_up = ((each, pod) for each in (state.scan(), state.spare_scan()) for pod in each)
    for count, (scan, pending_pod) in enumerate(lined_up):
        uid = pending_pod.pod.metadata.uid
        note = "it waits for spare memory" if pending_pod.request.is_spare else ""
        turn = take(uid, "GPUs are reserved for it" if uid in state.reservations else note)
        if turn and turn.namespace in scan.shares.of_pods:
            asks = turn.asks.on_gpus_of(scan.shares.gpu_mib)
            scan.shares.add(turn.namespace, scan.shares.part(asks))
        if not count % _PODS_A_STEP:
            yield
    length = len(turns)
    for uid in sorted(left, key=lambda uid: left[uid].metadata.creation_timestamp or ""):
        if uid in left and left[uid].has_slot and uid not in state.ledger.uids:
            take(uid, _NOT_IN_LINE)
            yield
    return Queue(turns, length)


def _turn(
    state: ClusterState, place: int | None, pods: Sequence[Pod], gang: Gang | None, note: str
) -> Turn:
    about = pods[0].metadata
    if gang and not gang.is_complete:
        note = "it waits for more members"
    return Turn(
        place=place,
        namespace=about.namespace,
        name=gang.name.name if gang else about.name,
        is_gang=bool(gang),
        pods=sorted(pod.metadata.name for pod in pods),
        priority=min(pod.spec.priority for pod in pods),
        asks=Demand.total(demand_of(state, pod) for pod in pods),
        created=min(pod.metadata.creation_timestamp or "" for pod in pods),
        note=note,
    )
