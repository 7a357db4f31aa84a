"""Who belongs to each gang, as the watch and the scheduler's calls show it."""

import math
from collections import Counter
from collections.abc import Callable, Set
from dataclasses import dataclass, field

from gpuslice.allocations.disruption import AllocatedPod, allocated_pod_of
from gpuslice.gpus.request import Request, RequestError
from gpuslice.objects.pod import Metadata, Pod
from gpuslice.objects.resources import Footprint, footprint_of
from gpuslice.requests import reasons
from gpuslice.requests.gangs import (
    MAX_GANG_SIZE,
    ROLLED,
    GangName,
    Terms,
    gang_of,
    run_of,
    stated_size,
    terms_of,
)
from gpuslice.scheduling.state.pending import PendingQueue, QueuePosition, unix_time_of


@dataclass(eq=False)
class Member:
    """A pod that is not bound."""

    pod: Pod
    # None: it needs no GPU.
    request: Request | None
    footprint: Footprint
    # The watch has not shown it yet, so it may be gone already.
    is_unseen: bool = False
    # What the scheduler last offered while it held no node for another member.
    nodes: Set[str] | None = None
    asked_at: float = 0
    # Room was kept for it, and the scheduler never came. None is kept again until it does.
    is_absent: bool = False
    # Whether its nodes are only our own guess, since the scheduler has offered none.
    is_guessed: bool = False
    # Those of its nodes that the scheduler did not offer, and that lacked CPU or RAM then.
    crowded: Set[str] = frozenset()

    @property
    def uid(self) -> str:
        return self.pod.metadata.uid


@dataclass(eq=False)
class Attempt:
    """Room is kept for enough members. Their binds wait until the scheduler has sent them all."""

    progress_at: float
    uids: set[str] = field(default_factory=set)
    arrived: set[str] = field(default_factory=set)
    # The scheduler takes these only once another member is bound, so no bind waits for them.
    followers: set[str] = field(default_factory=set)
    first_arrival_at: float | None = None
    # These offers count on the members that came before.
    offers: dict[str, Set[str]] = field(default_factory=dict)
    # For each bind that waits, its one node.
    chosen: dict[str, Set[str]] = field(default_factory=dict)
    # The scheduler has not taken some member to the room that was kept for it.
    is_refused: bool = False
    # The Bindings are being sent.
    is_binding: bool = False


@dataclass(eq=False)
class Gang:
    name: GangName
    pending: dict[str, Member] = field(default_factory=dict)
    # Not those that are terminating.
    bound: dict[str, AllocatedPod] = field(default_factory=dict)
    # Those of them that a plan evicts. No replacement may count on them, however the watch lags.
    victims: set[str] = field(default_factory=set)
    # By run, or by uid for a pod that has none, how many members have done their work.
    successes: Counter[str] = field(default_factory=Counter)
    # What its members state, and what the last to come did.
    stated: Counter[Terms] = field(default_factory=Counter)
    newest: Terms = field(default_factory=Terms)
    # What its PodGroup says.
    group: Terms | None = None
    # Since when some members have run without the others.
    broken_since: float | None = None
    # When its oldest member came into the queue, and the priorities of its pending members.
    birth: int = 0
    team: str = ""
    priorities: Counter[int] = field(default_factory=Counter)
    attempt: Attempt | None = None
    failures: int = 0
    # Those of failed attempts, which the next one does without if it can.
    avoided: set[str] = field(default_factory=set)
    ever_offered: set[str] = field(default_factory=set)
    has_evicted: bool = False
    # Set if the scheduler has refused the room that it had cleared, by a rule that we cannot
    # judge: the GPU nodes that it could choose from then.
    in_vain_on: Set[str] | None = None

    @property
    def size(self) -> int | None:
        """Returns None while the gang waits for a PodGroup that it can follow."""
        if self.group and self.group.unsupported:
            return None
        # A rollout may lower the size, and would never make enough pods for the old one.
        if self.newest.size and self.name.name.startswith(ROLLED):
            return self.newest.size
        sizes = (terms.size for terms in self.stated if terms.size)
        return max(sizes, default=self.group.size if self.group else None)

    @property
    def why_no_size(self) -> str:
        if self.group:
            return reasons.unsupported_pod_group(self.group.unsupported)
        return reasons.no_pod_group(self.name.name)

    @property
    def within(self) -> list[str]:
        """Returns the node labels of which all members must have the same value."""
        return sorted({terms.within for terms in (*self.stated, self.group) if terms} - {""})

    @property
    def near(self) -> str:
        return max((terms.near for terms in (*self.stated, self.group) if terms), default="")

    @property
    def timeout(self) -> float:
        """Every member must have opted in."""
        return max((terms.timeout or math.inf for terms in self.stated), default=math.inf)

    @property
    def succeeded(self) -> int:
        return self.successes.total()

    @property
    def staying(self) -> int:
        return len(self.bound) - len(self.victims)

    @property
    def needed(self) -> int:
        """Returns how many more must be bound together. After that the rest go one by one."""
        size = self.size or 0
        return 0 if size < 2 else max(size - self.staying - self.succeeded, 0)

    @property
    def is_waiting(self) -> bool:
        return self.size is None or self.needed > 0

    @property
    def is_complete(self) -> bool:
        return (self.size or math.inf) <= MAX_GANG_SIZE and len(self.pending) >= self.needed

    @property
    def position(self) -> QueuePosition:
        """Members that are bound hold GPUs to no purpose, so the rest go before their equals."""
        position = QueuePosition(-min(self.priorities, default=0), self.birth, self.team)
        return position.before_its_equals() if self.bound else position

    def take_out(self, uid: str) -> bool:
        """Returns whether that was a pending member."""
        if member := self.pending.pop(uid, None):
            self.priorities -= Counter([member.pod.spec.priority])
        return bool(member)


class Gangs:
    def __init__(self, request_of: Callable[[Pod], Request | None], queue: PendingQueue) -> None:
        self._request_of, self._queue = request_of, queue
        self.by_name: dict[GangName, Gang] = {}
        self.of_pod: dict[str, Gang] = {}
        self._stated: dict[str, Terms] = {}
        self._groups: dict[GangName, Terms] = {}
        # By uid, the gangs of the members that are terminating, though no plan evicts them.
        self.departing: dict[str, Gang] = {}
        # Those to look at before the next pod is placed.
        self.changed: dict[Gang, None] = {}
        self.attempting: dict[Gang, None] = {}
        # Until when each makes no attempt.
        self.resting: dict[Gang, float] = {}
        # Members with no GPU that the scheduler is to try again. The others have grants.
        self.to_requeue: dict[str, Member] = {}
        self.outcomes = Counter(bound=0, abandoned=0)

    def waiting_gang_of(self, uid: str) -> Gang | None:
        gang = self.of_pod.get(uid)
        return gang if gang and uid in gang.pending and (gang.is_waiting or gang.attempt) else None

    def observe(self, pod: Pod) -> None:
        about = pod.metadata
        name, known = gang_of(about), self.of_pod.get(about.uid)
        if not (name or known):
            return
        try:
            if not name or pod.finished or about.deletion_timestamp:
                if known and name and about.uid in known.bound and about.uid not in known.victims:
                    self.departing[about.uid] = known
                self.remove(about.uid)
            elif not pod.spec.node_name:
                self.put_pending(pod, name).is_unseen = False
            else:
                gang = self._join(pod, name)
                if gang.take_out(about.uid) or about.uid not in gang.bound:
                    self.changed[gang] = None
                gang.bound[about.uid] = allocated_pod_of(pod)
        except RequestError:
            # Filter says why.
            self.remove(about.uid)

    def put_pending(self, pod: Pod, name: GangName) -> Member:
        """Raises RequestError."""
        uid, request = pod.metadata.uid, self._request_of(pod)
        gang = self._join(pod, name)
        if not (member := gang.pending.get(uid)):
            member = gang.pending[uid] = Member(pod, request, footprint_of(pod), is_unseen=True)
            created = unix_time_of(pod.metadata.creation_timestamp)
            _, birth, gang.team = self._queue.position_at(pod, created)
            gang.birth = min(gang.birth, birth) if gang.birth else birth
            gang.priorities[pod.spec.priority] += 1
            gang.in_vain_on = None
            gang.newest = self._stated[uid]
            if not gang.bound and run_of(pod.metadata) not in gang.successes:
                # The next run under the same name.
                gang.successes.clear()
            self.changed[gang] = None
        elif member.request != request:
            member.request, gang.in_vain_on = request, None
            self.changed[gang] = None
        member.pod = pod
        return member

    def remove(self, uid: str) -> None:
        if not (gang := self.of_pod.pop(uid, None)):
            return
        gang.take_out(uid)
        gang.bound.pop(uid, None)
        gang.victims.discard(uid)
        self.to_requeue.pop(uid, None)
        self._state(gang, uid, None)
        self.changed[gang] = None
        if not (gang.pending or gang.bound):
            del self.by_name[gang.name], self.changed[gang]
            self.resting.pop(gang, None)
            self.end_attempt(gang)

    def take_loss(self, pod: Metadata) -> Gang | None:
        """Removes a pod that has gone. Returns its gang, if other members of that run on."""
        uid, gang = pod.uid, self.of_pod.get(pod.uid)
        if not gang or uid not in gang.bound or uid in gang.victims:
            gang = self.departing.pop(uid, None)
        self.remove(uid)
        return gang if gang and gang.staying else None

    def set_victim(self, uid: str, is_victim: bool) -> None:
        if (gang := self.of_pod.get(uid)) and uid in gang.bound:
            (gang.victims.add if is_victim else gang.victims.discard)(uid)
            self.changed[gang] = None

    def keep_only(self, uids: set[str]) -> None:
        self.departing = {uid: gang for uid, gang in self.departing.items() if uid in uids}
        for uid in self.of_pod.keys() - uids:
            member = self.of_pod[uid].pending.get(uid)
            if not (member and member.is_unseen):
                self.remove(uid)

    def set_group(self, name: GangName, terms: Terms | None) -> None:
        self._groups.pop(name, None)
        if terms:
            self._groups[name] = terms
        if gang := self.by_name.get(name):
            gang.group = terms
            self.changed[gang] = None

    def count_successes(self, gang: Gang, run: str, count: int) -> None:
        """A count never falls, since the Pods that it stands for may be deleted."""
        if self.by_name.get(gang.name) is gang and count > gang.successes[run]:
            gang.successes[run] = count
            self.changed[gang] = None

    def end_attempt(self, gang: Gang) -> None:
        gang.attempt = None
        self.attempting.pop(gang, None)

    def step_down(self) -> None:
        """The next leader hears from the scheduler anew."""
        self.resting.clear()
        self.to_requeue.clear()
        for gang in self.by_name.values():
            self.end_attempt(gang)
            gang.victims.clear()
            gang.broken_since = None
            self.changed[gang] = None
            for member in gang.pending.values():
                member.nodes, member.asked_at, member.is_absent = None, 0, False

    def _join(self, pod: Pod, name: GangName) -> Gang:
        uid = pod.metadata.uid
        try:
            terms = terms_of(pod.metadata)
        except RequestError:
            if not pod.spec.node_name:
                raise
            # A slip in an edit must not take a running member out of its gang.
            terms = self._stated.get(uid, Terms(stated_size(pod.metadata)))
        if uid in self.of_pod and self.of_pod[uid].name != name:
            self.remove(uid)
        if not (gang := self.by_name.get(name)):
            gang = self.by_name[name] = Gang(name, group=self._groups.get(name))
        self.of_pod[uid] = gang
        if terms != self._stated.get(uid):
            self._state(gang, uid, terms)
            self.changed[gang] = None
        return gang

    def _state(self, gang: Gang, uid: str, terms: Terms | None) -> None:
        if before := self._stated.pop(uid, None):
            gang.stated -= Counter([before])
            if terms and gang.newest == before:
                gang.newest = terms
        if terms:
            self._stated[uid] = terms
            gang.stated[terms] += 1
