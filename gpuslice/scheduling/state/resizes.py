"""The running pods whose share is to change, and the room that is kept for each that grows.

The write of a larger allocation names the pod's version, as a Binding does. So its room is kept
until the pod is seen at another version, when the write has either landed or never can.
"""

from collections.abc import Callable, Collection, Container, Iterator
from dataclasses import dataclass

from gpuslice.allocations.records import OwnAllocation, record_of
from gpuslice.allocations.resizing import (
    UnknownGpu,
    acknowledgement,
    asked_time,
    larger_of,
    resized,
    smaller_of,
    unfinished_resize,
)
from gpuslice.gpus.allocation import Allocation, Load, pod_loads
from gpuslice.gpus.fit import capacity, excess, taken_by
from gpuslice.gpus.inventory import Inventory
from gpuslice.gpus.request import RequestError
from gpuslice.gpus.unified_memory import TOO_LITTLE_RAM, ram_held_by
from gpuslice.objects.pod import Pod
from gpuslice.objects.resources import footprint_of
from gpuslice.requests.parsing import read_request
from gpuslice.scheduling.state.holds import Hold, HoldKind, Holds, key_of
from gpuslice.scheduling.state.ledger import Growth, Ledger
from gpuslice.scheduling.state.pending import PendingQueue, QueuePosition
from gpuslice.teams.accounts import account_of, charges_of

_CLOSED = "its GPU is unhealthy, cordoned or not reported"
STILL_IN_USE = "the container's use has not been seen to be below the new size"


@dataclass(eq=False)
class Resize:
    """For one version of a pod."""

    pod: Pod
    token: str
    position: QueuePosition
    has: Allocation
    # None until the pod's GPUs are known.
    wanted: Allocation | None = None
    refusal: str = ""
    # Why it cannot grow yet.
    obstacle: str = ""
    is_granted: bool = False
    # An earlier leader may have sent a write for this version.
    is_suspect: bool = False

    @property
    def key(self) -> str:
        return key_of(HoldKind.GROWTH, self.pod.metadata.uid)

    @property
    def grows(self) -> bool:
        return bool(self.wanted and larger_of(self.has, self.wanted) != self.has)

    @property
    def shrinks(self) -> bool:
        return bool(self.wanted and smaller_of(self.has, self.wanted) != self.has)


class Resizes:
    def __init__(self, ledger: Ledger, holds: Holds, queue: PendingQueue) -> None:
        self._ledger, self._holds, self._queue = ledger, holds, queue
        self.by_uid: dict[str, Resize] = {}
        # The uids of those that are to be offered the free room.
        self.due: set[str] = set()
        self.on_change: Callable[[], None] = lambda: None

    def observe(self, pod: Pod) -> None:
        """Takes a bound pod whose own allocation is in the ledger already."""
        about, token = pod.metadata, unfinished_resize(pod.metadata)
        before = self.by_uid.get(about.uid)
        if before and before.pod.metadata.resource_version == about.resource_version:
            return
        cleared = before and self._cleared_for(before)
        self.forget(about.uid)
        if (
            token
            and not about.deletion_timestamp
            and isinstance(own := record_of(pod), OwnAllocation)
        ):
            is_same = before and before.token == token
            position = (
                before.position
                if before and is_same
                else self._queue.position_at(pod, asked_time(about))
            )
            self.by_uid[about.uid] = Resize(pod, token, position, own.allocation)
            if cleared and is_same:
                self._holds.keep(cleared)
            self.due.add(about.uid)
            self.on_change()

    def forget(self, uid: str) -> None:
        if resize := self.by_uid.pop(uid, None):
            self.due.discard(uid)
            self._holds.release(resize.key)

    def in_need_of_room(self) -> list[Resize]:
        lacking = (resize for resize in self.by_uid.values() if resize.obstacle and resize.grows)
        unheld = (resize for resize in lacking if resize.key not in self._holds.by_key)
        return sorted(unheld, key=lambda resize: resize.position)

    def clear_for(self, resize: Resize, expires: float) -> Hold:
        """Keeps the room that victims are to leave."""
        self._holds.keep(
            hold := Hold(HoldKind.GROWTH, resize.pod.metadata, self._growth(resize), expires)
        )
        self.due.add(hold.owner.uid)
        return hold

    def stop_clearing(self, uid: str) -> None:
        if (resize := self.by_uid.get(uid)) and self._cleared_for(resize):
            self._holds.release(resize.key)

    def note_room(self, nodes: Collection[str], namespaces: Container[str]) -> None:
        changed = set(nodes)
        self.due.update(
            uid
            for uid, each in self.by_uid.items()
            if each.pod.spec.node_name in changed or each.pod.metadata.namespace in namespaces
        )

    def take_over(self) -> None:
        """Keeps the room for every growth that an earlier leader may be writing."""
        for resize in self.by_uid.values():
            self._read(resize)
            if resize.grows:
                resize.is_suspect = True
                self._holds.keep(Hold(HoldKind.GROWTH, resize.pod.metadata, self._growth(resize)))

    def grant(self, before: QueuePosition | None = None) -> Iterator[None]:
        """Grants the growths that are due and ahead of that place. Pauses after each."""
        due = sorted((self.by_uid[uid] for uid in self.due), key=lambda each: each.position)
        for resize in due:
            if before and resize.position >= before:
                return
            if self.by_uid.get(uid := resize.pod.metadata.uid) is resize:
                self.due.discard(uid)
                self._try_to_grant(resize)
                yield

    def withdraw(self, resize: Resize) -> None:
        """Its write was refused, and none is on its way."""
        if self.by_uid.get(resize.pod.metadata.uid) is resize:
            resize.is_granted, resize.refusal = False, "the API server refused the new allocation"
            self._holds.release(resize.key)

    def next_allocation(self, resize: Resize) -> Allocation | None:
        """Returns as much of the resize as can be done now, or None."""
        has, wanted = resize.has, resize.wanted
        if not wanted or resize.refusal or resize.is_suspect:
            return None
        inventory = self._ledger.inventories.get(resize.pod.spec.node_name)
        shrunk = inventory.shrunk if isinstance(inventory, Inventory) else ()
        if acknowledgement(resize.pod.metadata) in shrunk:
            step = wanted if resize.is_granted else smaller_of(has, wanted)
        else:
            step = larger_of(has, wanted) if resize.is_granted else has
        return step if step != has or step == wanted else None

    def _cleared_for(self, resize: Resize) -> Hold | None:
        hold = self._holds.by_key.get(resize.key)
        return hold if hold and hold.cause else None

    def _read(self, resize: Resize) -> None:
        if resize.wanted or resize.refusal:
            return
        state = self._ledger.states().get(resize.pod.spec.node_name)
        try:
            resize.wanted = resized(
                read_request(resize.pod), resize.has, state.gpus if state else ()
            )
        except RequestError as cause:
            resize.refusal = str(cause)
        except UnknownGpu:
            resize.obstacle = _CLOSED

    def _try_to_grant(self, resize: Resize) -> None:
        self._read(resize)
        if resize.grows and not (resize.is_granted or resize.is_suspect or resize.refusal):
            growth = self._growth(resize)
            with self._ledger.set_aside(resize.key):
                resize.obstacle = self._obstacle(resize, growth)
            if not resize.obstacle:
                resize.is_granted = True
                self._holds.keep(Hold(HoldKind.GROWTH, resize.pod.metadata, growth))
        self.on_change()

    def _growth(self, resize: Resize) -> Growth:
        assert resize.wanted
        pod, loads = resize.pod, {}
        before = pod_loads(resize.has, pod)
        grown = pod_loads(larger_of(resize.has, resize.wanted), pod)
        for gpu, after in grown.items():
            memory, cores = (
                after.memory_mib - before[gpu].memory_mib,
                after.cores - before[gpu].cores,
            )
            if memory or cores:
                loads[gpu] = Load(memory, cores, 0, after.exclusive > before[gpu].exclusive)
        node, footprint = pod.spec.node_name, footprint_of(pod)
        gpus = self._ledger.states()[node].gpus if node in self._ledger.unified_nodes else ()
        more_ram = ram_held_by(grown, gpus, footprint) - ram_held_by(before, gpus, footprint)
        return Growth(
            node, loads, account=account_of(pod), is_reserved=True, held_ram_mib=max(more_ram, 0)
        )

    def _obstacle(self, resize: Resize, growth: Growth) -> str:
        ledger = self._ledger
        state = ledger.states().get(growth.node)
        pairs = zip(state.gpus, state.promised, strict=True) if state and not state.closed else ()
        gpus = {gpu.id: (gpu, load) for gpu, load in pairs if gpu.is_open}
        if not gpus.keys() >= growth.loads.keys():
            return _CLOSED
        charges = charges_of(growth.loads, [gpu for gpu, _ in gpus.values()])
        if objection := ledger.teams.allowance(growth.account).objection(charges):
            return f"it {objection}"
        for name, more in growth.loads.items():
            gpu, load = gpus[name]
            lack = excess(taken_by(load + more, gpu), capacity(gpu))
            if (
                (lack.memory_mib and more.memory_mib)
                or lack.cores
                or (lack.seats and more.exclusive)
            ):
                return f"its GPU has too little {'memory' if lack.memory_mib else 'compute'} free"
            number = ledger.reserved_gpus.get(growth.node, {}).get(name)
            if number and not resize.position.outranks(self._queue.pods[number].position):
                return "its GPU is reserved for a pod that is ahead in the queue"
        if growth.held_ram_mib and growth.held_ram_mib > ledger.free_ram(growth.node):
            return TOO_LITTLE_RAM
        return ""
