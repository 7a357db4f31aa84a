"""What must hold once the faults have stopped, no pod comes or ends, and the dust has settled."""

from benchmarks.recount import count
from tests.simulation.evictions import EvictionAudit
from tests.simulation.free_room import FreeRoom, waiting_groups
from tests.simulation.nodes import RESIZE, RESIZED
from tests.simulation.split_gangs import split_gangs
from tests.simulation.store import (
    annotations_of,
    is_waiting,
    name_of,
    node_of,
    uid_of,
)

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
            unsettled = [*_pods_that_fit(cluster), *_leaks(cluster)]
            if not unsettled or quiet > _PATIENCE_SECONDS:
                break
    quotas = cluster.store.all("resourcequotas")
    guaranteed = {quota["metadata"]["namespace"] for quota in quotas if annotations_of(quota)}
    faults = [
        *unsettled,
        *(f"split gang: {name}" for name in split_gangs(history, cluster.store.all("pods"))),
        *EvictionAudit(history, guaranteed).faults(),
    ]
    assert not faults, "\n".join(faults)


def _pods_that_fit(cluster):
    store = cluster.store
    holders = _holders_of_reservations(cluster)
    for group in waiting_groups(store):
        priority = group[0]["spec"]["priority"]
        others = [pod for pod in holders if uid_of(pod) not in map(uid_of, group)]
        if any(holder["spec"]["priority"] >= priority for holder in others):
            continue
        room = FreeRoom(store)
        if all(nodes := [room.take(pod) for pod in group]):
            yield f"waits although it fits: {name_of(group[0])} on {', '.join(nodes)}"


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
