"""The one queue of pending pods: by priority, then by their teams' fair shares, then by age.

Free room, preemption and reservations each go through it in that order. What the pods ask for is
kept in arrays, so that those which cannot be served are passed over without a look at each.
"""

import contextlib
import itertools
from collections.abc import Iterable, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from gpuslice.allocations.arrangement import largest_first
from gpuslice.allocations.assignment import Assignment
from gpuslice.gpus.allocation import Allocation
from gpuslice.gpus.request import Request
from gpuslice.objects.node_rules import NodeConstraints
from gpuslice.objects.pod import Pod
from gpuslice.objects.pod_terms import affinity_of, anti_affinity_of, spread_of
from gpuslice.objects.resources import CPU, MEMORY, NOTHING, Footprint, requests_of
from gpuslice.objects.units import ALL_CORES
from gpuslice.scheduling.state.nodeset import NodeNumbers
from gpuslice.scheduling.state.table import Bools
from gpuslice.teams.accounts import Account, Use
from gpuslice.teams.demand import Demand

# The queue counts as long from this many pods on, until half of them are left.
LONG_QUEUE = 200
_ARRIVAL_BITS = 30

_ROW = np.dtype(
    [
        # Whether it may be given room now. Not while it has some, or cannot be bound.
        ("is_served", np.bool_),
        ("may_preempt", np.bool_),
        ("is_spare", np.bool_),
        ("since", np.float64),
        ("priority", np.int64),
        ("birth", np.int64),
        # Hashes. Pods of a group differ in nothing but the amounts below.
        ("group", np.int64),
        ("nodes", np.int64),
        ("namespace", np.int64),
        ("team", np.int64),
        # Of all its containers. Memory is asked for in MiB, in GPUs, or in both.
        *((amount, np.float64) for amount in ("all_mib", "all_gpus", "all_cores")),
        *((amount, np.int64) for amount in ("mib", "millionths", "cores", "gpus", "cpu", "ram")),
    ]
)
_DEMANDS = "mib", "gpus", "cores"
AMOUNTS = ("mib", "millionths", "cores", "gpus", "cpu", "ram")


class QueuePosition(NamedTuple):
    """What is fixed of a pod's place in the queue. Within a team, the lower comes first."""

    negative_priority: int = 0
    # The second of its creation, and then the order in which the scheduler first asked.
    birth: int = 0
    # Its namespace, unless all pods are served by age.
    team: str = ""

    def outranks(self, other: "QueuePosition") -> bool:
        """Tells whether it comes first, whatever the teams' shares are."""
        is_same_priority = self.negative_priority == other.negative_priority
        return self < other and (not is_same_priority or self.team == other.team or self.is_urgent)

    @property
    def is_urgent(self) -> bool:
        return not self.birth >> _ARRIVAL_BITS

    def before_its_equals(self) -> "QueuePosition":
        """Returns a place ahead of all pods of this priority, which no other pod has."""
        return self._replace(birth=self.birth % (1 << _ARRIVAL_BITS))


class PendingPod(NamedTuple):
    pod: Pod
    request: Request
    account: Account
    # When the scheduler last asked about it, and the nodes that it offered then.
    since: float
    nodes: Set[str] = frozenset()
    footprint: Footprint = NOTHING
    position: QueuePosition = QueuePosition()
    # Those of its nodes that the scheduler did not offer, and that lacked CPU or RAM then.
    crowded: Set[str] = frozenset()


@dataclass
class Changes:
    """What has happened that may help pending pods."""

    nodes: set[str] = field(default_factory=set)
    # These pods, and those of these namespaces, are to be judged on all of their nodes.
    uids: set[str] = field(default_factory=set)
    namespaces: set[str] = field(default_factory=set)
    is_everywhere: bool = False

    def __bool__(self) -> bool:
        return bool(self.nodes or self.uids or self.namespaces or self.is_everywhere)

    def add(self, other: "Changes") -> None:
        self.nodes |= other.nodes
        self.uids |= other.uids
        self.namespaces |= other.namespaces
        self.is_everywhere |= other.is_everywhere

    def take(self) -> "Changes":
        taken = Changes(self.nodes, self.uids, self.namespaces, self.is_everywhere)
        self.nodes, self.uids, self.namespaces, self.is_everywhere = set(), set(), set(), False
        return taken


def created_by(birth: Any) -> Any:
    """Returns the latest Unix time of a creation, since a timestamp is rounded down."""
    return (birth >> _ARRIVAL_BITS) + 1


def unix_time_of(timestamp: str | None) -> int:
    with contextlib.suppress(ValueError):
        return int(np.datetime64((timestamp or "1970")[:19], "s").astype(np.int64))
    return 0


class PendingQueue:
    def __init__(self, *, is_fair: bool) -> None:
        self.is_fair = is_fair
        self.node_numbers = NodeNumbers()
        # A pod keeps its number while it is in the queue. 0 stands for no pod.
        self.numbers: dict[str, int] = {}
        self.pods: dict[int, PendingPod] = {}
        self.by_uid: dict[str, PendingPod] = {}
        self.columns = {name: np.zeros(16, _ROW[name]) for name in _ROW.names or ()}
        self._unused = list(range(15, 0, -1))
        self._arrivals = itertools.count()
        self.is_long = False
        # It rises with each new request, and with whatever may help one.
        self.version = 0
        self.for_free_room = Changes()
        self.for_preemption = Changes()
        # The pods whose search ran out of steps, in the order in which they get more.
        self.unfinished: dict[str, None] = {}
        # The pods that another pod's hold may keep off nodes on which nothing else changes.
        self.held_back: set[str] = set()

    def __len__(self) -> int:
        return len(self.numbers)

    def position_of(self, pod: Pod) -> QueuePosition:
        if known := self.by_uid.get(pod.metadata.uid):
            return known.position
        return self.position_at(pod, unix_time_of(pod.metadata.creation_timestamp))

    def position_at(self, pod: Pod, unix_time: int) -> QueuePosition:
        second, arrival = (
            min(max(unix_time, 0), 1 << 32),
            next(self._arrivals) % (1 << _ARRIVAL_BITS),
        )
        team = pod.metadata.namespace if self.is_fair else ""
        return QueuePosition(-pod.spec.priority, second << _ARRIVAL_BITS | arrival, team)

    def put(self, pending_pod: PendingPod, *, is_served: bool) -> None:
        uid = pending_pod.pod.metadata.uid
        number = self.numbers.get(uid) or self._new_number(uid)
        before = self.by_uid.get(uid)
        self.pods[number] = self.by_uid[uid] = pending_pod
        if not before or _ranked_by(before) != _ranked_by(pending_pod):
            for name, value in _row(pending_pod).items():
                self.columns[name][number] = value
            self.for_preemption.uids.add(uid)
            self.version += 1
        self.columns["since"][number] = pending_pod.since
        if is_served and not self.columns["is_served"][number]:
            self.for_preemption.uids.add(uid)
        self.columns["is_served"][number] = is_served
        self.is_long |= len(self) >= LONG_QUEUE

    def remove(self, uid: str) -> None:
        if number := self.numbers.pop(uid, 0):
            del self.pods[number], self.by_uid[uid]
            self.columns["is_served"][number] = False
            self._unused.append(number)
            self.unfinished.pop(uid, None)
            self.held_back.discard(uid)
            self.for_preemption.uids.discard(uid)
            self.is_long &= len(self) > LONG_QUEUE // 2

    def note(self, changes: Changes) -> None:
        self.version += 1
        if self.numbers:
            self.for_free_room.add(changes)
            self.for_preemption.add(changes)

    def ahead_of(self, position: QueuePosition) -> Bools:
        """Tells by number whose reservations close their GPUs to a pod in that place."""
        priority, own = self.columns["priority"], -position.negative_priority
        is_first = self.columns["birth"] < position.birth
        if not position.is_urgent:
            is_first |= self.columns["team"] != hash(position.team)
        ahead: Bools = (priority > own) | ((priority == own) & is_first)
        ahead[0] = False
        return ahead

    def namespaces(self) -> set[str]:
        numbers = np.flatnonzero(self.columns["is_served"])
        _, firsts = np.unique(self.columns["namespace"].take(numbers), return_index=True)
        return {self.pods[number].account.namespace for number in numbers.take(firsts).tolist()}

    @property
    def has_spare_pods(self) -> bool:
        return bool((self.columns["is_served"] & self.columns["is_spare"]).any())

    def demand(
        self, gpu_mib: float, without: Iterable[str] = (), *, is_spare: bool = False
    ) -> dict[str, Use]:
        """Returns by namespace what its pods of that kind wait for, if GPUs have that size."""
        columns, counts = self.columns, self.columns["is_served"].copy()
        counts[[self.numbers.get(uid, 0) for uid in without]] = False
        numbers = np.flatnonzero(columns["is_served"] & (columns["is_spare"] == is_spare))
        _, firsts, team = np.unique(
            columns["namespace"].take(numbers), return_index=True, return_inverse=True
        )
        amounts = columns["all_mib"] + columns["all_gpus"] * gpu_mib, columns["all_cores"]
        memory, cores = (np.bincount(team, (a * counts).take(numbers)).tolist() for a in amounts)
        names = (self.pods[number].account.namespace for number in numbers.take(firsts).tolist())
        return dict(zip(names, map(Use, memory, cores), strict=True))

    def demand_of(self, number: int, gpu_mib: float) -> Use:
        mib, gpus, cores = (self.columns[f"all_{name}"].item(number) for name in _DEMANDS)
        return Use(mib + gpus * gpu_mib, cores)

    def _new_number(self, uid: str) -> int:
        if not self._unused:
            size = len(self.columns["is_served"])
            self.columns = {name: np.pad(each, (0, size)) for name, each in self.columns.items()}
            self._unused = list(range(2 * size - 1, size - 1, -1))
        number = self.numbers[uid] = self._unused.pop()
        return number


def _ranked_by(pending_pod: PendingPod) -> tuple[object, ...]:
    return pending_pod.request, pending_pod.nodes, pending_pod.position


def _row(pending_pod: PendingPod) -> dict[str, float]:
    request, spec = pending_pod.request, pending_pod.pod.spec
    largest, nodes = largest_first(request)[0], hash(pending_pod.nodes)
    # Beyond these, asking for less is not always easier: think of MIG, or of several containers.
    shape: object = request
    if len(request.containers) == 1:
        is_whole = largest.cores is None, largest.cores == ALL_CORES
        shape = largest.selector, largest.one_numa_node, largest.is_linked, is_whole
    demand, rules = Demand.of(pending_pod.pod, request), _rules_of(pending_pod.pod)
    if pending_pod.crowded:
        # The scheduler has not judged those nodes by their labels.
        rules = rules, NodeConstraints.of(pending_pod.pod).key, *pending_pod.pod.volume_claims
    return {
        "may_preempt": spec.preemption_policy != "Never",
        "is_spare": request.is_spare,
        "priority": -pending_pod.position.negative_priority,
        "birth": pending_pod.position.birth,
        "group": hash((shape, request.is_spare, pending_pod.account, nodes, rules)),
        "nodes": nodes,
        "namespace": hash(pending_pod.account.namespace),
        "team": hash(pending_pod.position.team),
        "all_mib": demand.memory_mib,
        "all_gpus": demand.memory_gpus,
        "all_cores": demand.cores,
        "mib": largest.memory.mib,
        "millionths": largest.memory.millionths,
        "cores": largest.cores or 0,
        "gpus": largest.gpus,
        "cpu": pending_pod.footprint.cpu_milli,
        "ram": pending_pod.footprint.ram_mib,
    }


def _rules_of(pod: Pod) -> object:
    """Returns all else of the pod that can decide whether it may run beside other pods."""
    spec = pod.spec
    requests = sorted(item for item in requests_of(pod).items() if item[0] not in (CPU, MEMORY))
    terms = anti_affinity_of(pod), affinity_of(pod), *(term for term, _ in spread_of(pod))
    has_terms = spec.affinity or spec.topology_spread_constraints
    return *requests, pod.host_ports, terms if has_terms else ()


def assignment_for(
    asking: PendingPod, node: str, allocation: Allocation, *, is_reserved: bool = False
) -> Assignment:
    return Assignment.planned(
        node, allocation, asking.request, asking.footprint, asking.account, is_reserved=is_reserved
    )
