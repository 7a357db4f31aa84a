"""Names all that keeps a pod off the node that comes closest, and off the nodes that have room."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from gpuslice.explain.explanation import NODES_A_STEP, SHOWN, Blocker, Explanation, NearGpu, Steps
from gpuslice.explain.gaps import RESERVED, TOO_SMALL, Gap
from gpuslice.explain.inquiry import FIRST, Candidate, Inquiry, first_few
from gpuslice.explain.obstacles import PASSING, Obstacle
from gpuslice.explain.quotas import exceeded, over_limit
from gpuslice.explain.trial import Trial
from gpuslice.gpus.unified_memory import TOO_LITTLE_RAM
from gpuslice.objects.units import WHOLE_GPU
from gpuslice.objects.words import counted, quantity
from gpuslice.requests import reasons
from gpuslice.teams.accounts import Charges, GpuType, account_of

_CAUSES_SHOWN = 6
_NOT_TOGETHER = "the containers fit one by one, but not together, or not on one NUMA node"
_NOTHING_TO_SPARE = (
    "it is a spare pod, so only memory that nobody uses counts as free. "
    "A share counts in full until it has been measured, and if it runs without the limiter"
)
_UNSELECTED = "selector", "affinity"


def fitting_nodes(inquiry: Inquiry, trial: Trial) -> Steps[list[str]]:
    """Returns some nodes that would take the pod now."""
    fitting: list[str] = []
    for start in range(0, len(inquiry.roomy), FIRST):
        nodes = list(filter(trial.is_open, inquiry.roomy[start : start + FIRST]))
        while len(fitting) < SHOWN and (room := trial.assignment(inquiry.request, nodes)):
            fitting.append(room.node)
            nodes.remove(room.node)
        if fitting:
            break
        yield
    return sorted(fitting)


def closest_nodes(ranking: Sequence[str], trial: Trial) -> Steps[list[str]]:
    """Returns the best that are open to the pod, or else those with the least in its way."""
    if open_to_it := list(filter(trial.is_open, ranking[:FIRST])):
        return open_to_it
    known = list(filter(trial.knows, ranking))
    for start in range(0, len(known), NODES_A_STEP):
        if sum(map(trial.is_open, known[start : start + NODES_A_STEP])):
            return first_few(known, trial.is_open)
        yield

    def hindrance(node: str) -> tuple[int, int]:
        obstacles = trial.obstacles(node)
        return sum(obstacle.kind in _UNSELECTED for obstacle in obstacles), len(obstacles)

    return sorted(known, key=hindrance)[:FIRST]


def no_such_gpu(inquiry: Inquiry) -> Blocker:
    views = (view for view in inquiry.fleet.samples if view.mode == inquiry.mode)
    models = sorted({gpu.model for view in views for gpu in view.gpus})
    if not models:
        return Blocker("cards", f"no node offers {'claims' if inquiry.mode == 'dra' else 'shares'}")
    return Blocker("cards", f"no GPU is of the kind asked for; there are {', '.join(models)}")


def causes_of(inquiry: Inquiry, trial: Trial) -> Steps[Explanation]:
    """Takes a pod that fits nowhere."""
    found, nodes = Explanation(), (yield from closest_nodes(inquiry.nearest, trial))
    if not nodes:
        return found
    best, is_open = inquiry.on(nodes[0]), trial.is_open(nodes[0])
    over = _quota_causes(inquiry, trial, best)
    if not (over and is_open and not best.distance):
        found.nearest = _near_gpus(inquiry, list(map(inquiry.on, filter(trial.is_open, nodes))))
        found.obstacles += yield from _node_causes(inquiry, trial, nodes[0])
        found.obstacles += _gpu_causes(inquiry, trial, best) if best.distance or is_open else ()
    found.obstacles += over
    found.waits_for = _awaited(inquiry, best, trial.obstacles(nodes[0]), is_over_quota=bool(over))
    return found


def _near_gpus(inquiry: Inquiry, candidates: Sequence[Candidate]) -> list[NearGpu]:
    """Returns the nearest node's GPUs, or for a pod with one GPU the nearest of any node."""
    most = min(max(container.gpus for container in inquiry.request.containers), 8)
    gaps = [
        (gap, near) for near in candidates for gap in inquiry.gaps.on(near.view, near.container)
    ]
    if most == 1:
        gaps.sort(key=lambda pair: pair[0].distance)
    return [
        NearGpu(view.name, gap.gpu.id, gap.gpu.model, gap.room[0], *gap[2:5], container.name)
        for gap, (_, container, _, view) in gaps[: max(SHOWN, most)]
    ]


def _node_causes(inquiry: Inquiry, trial: Trial, closest: str) -> Steps[list[Blocker]]:
    counts = Counter[tuple[str, str]]()
    for count, node in enumerate(filter(trial.knows, inquiry.roomy), start=1):
        # What else is wrong with a node that the pod does not select would hide the cause.
        obstacles = trial.obstacles(node)
        unselected = [obstacle for obstacle in obstacles if obstacle.kind in _UNSELECTED]
        counts.update(obstacle[:2] for obstacle in unselected or obstacles)
        if not count % NODES_A_STEP:
            yield
    commonest = sorted(counts.items(), key=lambda item: (-item[1], item[0]))[:_CAUSES_SHOWN]
    places = {cause: f"{counted(count, 'node')} with room" for cause, count in commonest}
    for obstacle in trial.obstacles(closest):
        places.setdefault(obstacle[:2], f"the node that comes closest, {closest}")
    return [Blocker(kind, f"{text} keeps it off {where}") for (kind, text), where in places.items()]


def _gpu_causes(inquiry: Inquiry, trial: Trial, best: Candidate) -> Iterator[Blocker]:
    if not best.distance:
        # A view does not show that a node is closed while its agent is away.
        state = trial.cluster.ledger.states().get(best.view.name)
        is_away = state and state.closed and inquiry.mode == "shares"
        yield Blocker("cards", state.closed if state and is_away else _NOT_TOGETHER)
        return
    if len(best.gaps) < best.container.gpus:
        linked = " joined by NVLink or XGMI" if best.container.is_linked else ""
        some = counted(len(best.gaps), "such GPU") + linked
        is_most = all(trial.is_open(node) for node in inquiry.nearest[:1])
        yield Blocker(
            "cards", f"no node{'' if is_most else ' that it may use'} has more than {some}"
        )
    causes = (_gap_cause(inquiry, best, gap) for gap in best.gaps if gap.distance)
    yield from itertools.starmap(Blocker, dict.fromkeys(causes))


def _gap_cause(inquiry: Inquiry, best: Candidate, gap: Gap) -> tuple[str, str]:
    container = best.container
    some = "no GPU" if container.gpus == 1 else f"no {container.gpus} GPUs of one node"
    if gap.needs.memory_mib > gap.gpu.memory_mib and (gap.is_closed or gap.other == TOO_SMALL):
        are = "is" if container.gpus == 1 else "are"
        return "cards", f"{some} that it may use {are} as large as {quantity(gap.needs[0])}"
    if gap.other == RESERVED:
        return "reservation", reasons.RESERVED
    if gap.is_closed or gap.needs.memory_mib > gap.gpu.memory_mib:
        return "cards", f"{gap.gpu.id} of {best.view.name} comes closest, but: {gap.other}"
    if gap.lacks_ram:
        return "memory", TOO_LITTLE_RAM
    if inquiry.request.is_spare:
        return "spare", _NOTHING_TO_SPARE
    what = "is entirely free" if container.memory == WHOLE_GPU else "has enough free"
    what = what if container.gpus == 1 else what.replace("is", "are").replace("has", "have")
    return "room", f"other pods have the room: {some} that it may use {what}"


def _quota_causes(inquiry: Inquiry, trial: Trial, best: Candidate) -> list[Blocker]:
    """Judges by the GPUs that come closest, also if the pod does not fit on them."""
    request, teams = inquiry.request, trial.cluster.ledger.teams
    allowance = teams.allowance(account_of(trial.pod), is_spare=request.is_spare)
    if not allowance.limits or inquiry.mode != "shares":
        return []
    charges: dict[str, Charges] = {}
    for container in request.containers:
        gaps = inquiry.gaps.on(best.view, container)
        charges[container.name] = [
            (GpuType(gap.gpu.vendor, gap.gpu.model), (*gap.needs[:2], 1))
            for gap in itertools.islice(itertools.cycle(gaps), container.gpus)
        ]
    phases = [
        [c for name in phase & charges.keys() for c in charges[name]] for phase in request.phases
    ]
    return [Blocker("quota", over_limit(*excess)[0]) for excess in exceeded(allowance, phases)]


def _awaited(
    inquiry: Inquiry, best: Candidate, obstacles: Sequence[Obstacle], *, is_over_quota: bool
) -> str:
    """Returns nothing if it would not start when other pods end."""
    node, short = best.view.name, [gap for gap in best.gaps if gap.distance]
    is_lasting = len(best.gaps) < best.container.gpus or any(
        gap.needs.memory_mib > gap.gpu.memory_mib or (gap.is_closed and gap.other != RESERVED)
        for gap in short
    )
    if is_lasting or not all(obstacle.kind in PASSING for obstacle in obstacles):
        return ""
    awaited = []
    if any(gap.other == RESERVED for gap in short):
        awaited.append("the pod for which the GPUs are reserved to start")
    elif short and inquiry.request.is_spare:
        awaited.append("pods to end or to use less memory")
    elif short or obstacles:
        gpus = " and ".join(gap.gpu.id for gap in short[:SHOWN]) + " of " if short else ""
        awaited.append(f"pods to end, such as those on {gpus}{node}")
    if is_over_quota:
        awaited.append("room in the quota")
    return ", and for ".join(awaited)
