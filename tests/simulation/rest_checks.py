"""What must hold once the faults have stopped, no pod comes or ends, and the dust has settled."""

from benchmarks.recount import count
from tests.simulation.evictions import EvictionAudit
from tests.simulation.free_room import nodes_for_all, waiting_groups
from tests.simulation.guarantees import broken_guarantees
from tests.simulation.nodes import RESIZE, RESIZED
from tests.simulation.split_gangs import split_gangs
from tests.simulation.store import (
    annotations_of,
    is_spare,
    is_waiting,
    name_of,
    node_of,
    uid_of,
)
from tests.simulation.teams import Teams, namespace_of

# Longer than a late write takes to land, and than a gang's longest pause between attempts.
_QUIET_SECONDS = 70
# A move keeps its room for two minutes, and a reservation may take several turns to lapse.
_PATIENCE_SECONDS = 280
_LONGEST_SECONDS = 1500


def settle(cluster):
    loop, history = cluster.loop, cluster.history
    cluster.network.fault_rate, cluster.nodes.do_pods_end = 0, False
    began = history.last_change = loop.now
    while True:
        cluster.wait(10)
        quiet = loop.now - history.last_change
        assert loop.now < began + _LONGEST_SECONDS, f"no end to evictions: {cluster.evicted[-5:]}"
        if quiet > _QUIET_SECONDS:
            unsettled = [*_pods_that_fit(cluster), *_owners_that_wait(cluster), *_leaks(cluster)]
            if not unsettled or quiet > _PATIENCE_SECONDS:
                break
    faults = [
        *unsettled,
        *(f"split gang: {name}" for name in split_gangs(history, cluster.store.all("pods"))),
        *EvictionAudit(history, Teams(cluster.store)).faults(),
        *_deleted_without_a_right(cluster),
    ]
    assert not faults, "\n".join(faults)


def _pods_that_fit(cluster):
    store = cluster.store
    holders = _holders_of_reservations(cluster)
    for group in waiting_groups(store):
        priority = group[0]["spec"]["priority"]
        others = [pod for pod in holders if uid_of(pod) not in map(uid_of, group)]
        is_kept_off = any(holder["spec"]["priority"] >= priority for holder in others)
        if is_kept_off and not is_spare(group[0]):
            continue
        if nodes := nodes_for_all(store, group):
            yield f"waits although it fits: {name_of(group[0])} on {', '.join(nodes)}"


def _owners_that_wait(cluster):
    """Another owner's reservation may stand in the way."""
    teams = Teams(cluster.store)
    reservers = (teams.line_of(namespace_of(pod)) for pod in _holders_of_reservations(cluster))
    if not any(teams.guarantee_of(holder) for line in reservers for holder in line):
        yield from broken_guarantees(cluster.store, 0 < _budgets_delay(cluster) < _QUIET_SECONDS)


def _deleted_without_a_right(cluster):
    teams, delay = Teams(cluster.store), _budgets_delay(cluster)
    for at, pod in cluster.server.deleted_past_budgets:
        conditions = {condition["type"] for condition in pod["status"].get("conditions", ())}
        if is_spare(pod) and "DisruptionTarget" in conditions:
            continue
        is_due = delay and at - delay >= min(made.at for made in cluster.history.created.values())
        if not (is_due and teams.lends(namespace_of(pod)) and "DisruptionTarget" in conditions):
            yield f"deleted past its budget: {name_of(pod)} at {at:.1f}"


def _budgets_delay(cluster):
    return cluster.options.get("reclaim_past_budgets_after_seconds", 600)


def _holders_of_reservations(cluster):
    lapsed = {uid_of(event.pod): event.at for event in cluster.events("GPUReservationLapsed")}
    return [
        event.pod
        for event in cluster.events("GPUReserved")
        if event.at > lapsed.get(uid_of(event.pod), 0)
        and is_waiting(cluster.store.current(event.pod))
    ]


def _leaks(cluster):
    pods, leader = cluster.store.all("pods"), cluster.leader
    bound, waiting = (
        set(map(uid_of, filter(node_of, pods))),
        set(map(uid_of, filter(is_waiting, pods))),
    )
    if leaks := leader.leaks(bound, waiting):
        known = cluster.history.pods
        yield f"leak: {sorted(name_of(known[key]) if key in known else key for key in leaks)}"
        return
    counted = count(cluster.store.all("gpunodes"), pods)
    free = counted.free_placements()
    free |= {gpu: size - counted.memory[gpu] for gpu, size in counted.capacity.items()}
    resizing = {
        node_of(pod)
        for pod in pods
        if annotations_of(pod).get(RESIZE) != annotations_of(pod).get(RESIZED)
    }
    for node in map(name_of, cluster.store.all("gpunodes")):
        believed = {} if node in resizing else leader.free_memory(node)
        if any(mib != free.get((node, gpu), 0) for gpu, mib in believed.items()):
            yield f"miscount: the ledger has {believed} MiB free on {node}"
