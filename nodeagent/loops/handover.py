"""Gives each container its GPUs.

The kubelet's Allocate names no pod, so it gets a CDI name with no spec behind it yet. Just before
the container starts, the kubelet has recorded who holds that name, and the spec is written. For a
pod with a ticket, the kubelet asks once for all of its containers.
"""

import contextlib
import itertools
import logging
import secrets
from collections.abc import Collection

from gpuslice.allocations.claims import ResourceClaim
from gpuslice.gpus.inventory import Inventory
from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.objects import names
from gpuslice.objects.pod_details import PodDetails
from gpuslice.runtime.errors import Failure
from nodeagent.core.cdi import Edits
from nodeagent.core.edits import (
    NO_OTHER_GPUS,
    Access,
    setting,
    share_variables,
)
from nodeagent.core.settings import NodeSettings
from nodeagent.core.spare import room_for_spare_pods, spare_limits
from nodeagent.core.startcheck import Refusal, check_room, grants_of, has_started
from nodeagent.core.vendors import TRAITS
from nodeagent.host.specs import DRIVER_DEVICE, SHARE_KIND, Specs
from nodeagent.kubelet.checkpoint import Holder, read_holders
from nodeagent.kubelet.dra import PreparedDevice
from nodeagent.loops.context import AgentContext
from nodeagent.loops.discovery import Discovery
from nodeagent.loops.limit_injection import LimitInjector
from nodeagent.loops.mig_instances import MigInstances

log = logging.getLogger(__name__)

_POD_SECONDS = 5
# The kubelet gives up on a call after 30 s.
_SPARE_SECONDS = 15


class Handover:
    def __init__(
        self,
        agent: AgentContext,
        settings: NodeSettings,
        discovery: Discovery,
        injector: LimitInjector,
    ) -> None:
        self._pod_cache, self._counters = agent.pod_cache, agent.counters
        self._discovery, self._injector, self._readings = discovery, injector, agent.gpu_metrics
        self.instances = MigInstances(discovery, agent.pod_cache)
        self._plugin_folder = agent.host.path(settings.device_plugin_dir)
        self.specs = Specs(agent.host.path(settings.cdi_dir))
        self._written_for: dict[str, Access] | None = None
        # Of the pods with a ticket, as their specs were written.
        self._allocations: dict[str, str | None] = {}
        self._holders: list[Holder] = []
        self._read_at_change = -1

    def slots(self, inventory: Inventory) -> frozenset[str]:
        """A bound pod always keeps its slots, since the kubelet would fail it for good."""
        is_open = not inventory.problem and any(gpu.healthy for gpu in inventory.gpus)
        is_open = is_open and inventory.mode == "shares"
        # On an open node the file can wait for the pod's status to change.
        if not is_open or self._read_at_change != self._pod_cache.changes:
            self._read_at_change = self._pod_cache.changes
            with contextlib.suppress(Failure):
                self._holders = read_holders(self._plugin_folder)
        holders = [each for each in self._holders if not self._pod_cache.is_gone(each.pod_uid)]
        held = frozenset().union(*(each.slots for each in holders))
        # A kubelet that has just restarted still counts the slots of pods that are gone.
        recorded = frozenset().union(*(each.slots for each in self._holders))
        kept = held | _first_slots(self._slots_to_come(), but=recorded)
        return kept | _first_slots(inventory.slots - len(kept) if is_open else 0, but=kept)

    def allocate(self) -> tuple[list[str], dict[str, str]]:
        devices = self._discovery.devices.values()
        given = [f"{SHARE_KIND}=t{secrets.token_hex(12)}"]
        if all(TRAITS[device.vendor].mounts_driver for device in devices):
            given.insert(0, DRIVER_DEVICE)
        return given, {}

    async def prepare(self, slots: Collection[str]) -> None:
        with self._counters.handover():
            # An app container takes over the slot of an init container, so there can be several.
            holders = [each for each in read_holders(self._plugin_folder) if each.slots & {*slots}]
            if not holders:
                raise Refusal("the kubelet has no record of who holds this slot")
            for holder in holders:
                self._write(holder, await self._pod_with_instances(holder.pod_uid))

    async def prepare_ticket(self, pod_uid: str) -> dict[str, str]:
        """Returns the CDI device of each container that has the ticket."""
        with self._counters.handover():
            pod = await self._pod_with_instances(pod_uid)
            holders = _ticket_holders(pod)
            self._allocations[pod_uid] = pod.metadata.annotations.get(names.ALLOCATION)
            for holder in holders:
                self._write(holder, pod)
            return {holder.container: f"{SHARE_KIND}={holder.device}" for holder in holders}

    def expects_pods(self) -> bool:
        """Tells whether the kubelet has yet to admit a pod that needs a slot."""
        with contextlib.suppress(Failure):
            self._holders = read_holders(self._plugin_folder)
        return self._slots_to_come() > 0

    def clean_up(self) -> None:
        """Removes the files of pods that are gone, and renews the specs after a driver change."""
        if not self._pod_cache.complete or not self._discovery.settled.is_set():
            return
        try:
            for uid in list(filter(self._pod_cache.is_gone, self.specs.pods)):
                self.specs.remove(uid)
            for uid in list(filter(self._pod_cache.is_gone, self._injector.files.pods)):
                self._injector.files.remove(uid)
            self._renew()
        except (OSError, Failure) as error:
            log.warning("cannot tidy the CDI specs: %s", error)

    def _slots_to_come(self) -> int:
        pods = self._pod_cache.by_uid
        return sum(
            names.SLOT in container.resources.limits
            for uid in pods.keys() - {each.pod_uid for each in self._holders}
            for container in pods[uid].all_containers
        )

    async def _pod_with_instances(self, uid: str) -> PodDetails:
        if not (pod := await self._pod_cache.find(uid, _POD_SECONDS)):
            raise Refusal("the API server does not list this pod on this node")
        gpus = [share.gpu for share in self._pod_cache.shares_of(pod)]
        await self.instances.await_instances(uid, gpus)
        # Its program may be one that cannot wait for memory.
        await self._pod_cache.until(lambda: self._spare_pods_fit_on(gpus), _SPARE_SECONDS)
        return pod

    def _spare_pods_fit_on(self, gpus: Collection[str]) -> bool:
        for usage in (each for each in self._readings.current() if each.gpu.id in gpus):
            shares = self._pod_cache.shares_on(usage.gpu.id)
            limits = sum(spare_limits(shares).values())
            if limits and limits > room_for_spare_pods(usage.gpu, usage, shares):
                return False
        return True

    def _renew(self) -> None:
        """A container restarts with no word to us if it has a ticket, or the kubelet is new."""
        accesses, pods = self._discovery.usable(), self._pod_cache.by_uid
        is_new_driver = accesses != self._written_for
        holders = read_holders(self._plugin_folder) if is_new_driver else []
        allocations = {
            uid: pod.metadata.annotations.get(names.ALLOCATION)
            for uid, pod in pods.items()
            if pod.ticket and uid in self.specs.pods
        }
        for uid, allocation in allocations.items():
            if is_new_driver or allocation != self._allocations.get(uid, allocation):
                holders += _ticket_holders(pods[uid])
        self._written_for, self._allocations = accesses, allocations
        for holder in holders:
            pod = pods.get(holder.pod_uid)
            if pod and self._has_started(pod):
                try:
                    self._write(holder, pod)
                except Refusal:
                    self.specs.withdraw(holder.pod_uid, holder.device)

    def _write(self, holder: Holder, pod: PodDetails) -> None:
        gpus = self._discovery.inventory.gpus
        grants = grants_of(pod, holder.container, gpus)
        if not self._has_started(pod):
            if self._pod_cache.claims_in_use():
                raise Refusal("pods with claims are using this node's GPUs")
            started = [each for each in self._pod_cache.by_uid.values() if self._has_started(each)]
            check_room(pod, started, gpus)
        devices = [self._discovery.devices[grant.gpu] for grant in grants]
        accesses = self._discovery.usable()
        driver, edits = Edits(), Edits()
        for device in devices:
            self.instances.check(holder.pod_uid, device.id)
            if device.id not in accesses:
                raise Refusal(f"GPU {device.id} cannot be used: {device.problem}")
            driver += accesses[device.id].driver
            edits += accesses[device.id].gpu
        edits += setting(share_variables(grants)) + NO_OTHER_GPUS
        edits += self._injector.edits(pod, holder.container, devices, gpus)
        try:
            if holder.has_driver:
                self.specs.write_driver(driver + NO_OTHER_GPUS)
            self.specs.write(
                holder.pod_uid, holder.device, edits if holder.has_driver else driver + edits
            )
        except OSError as error:
            raise Failure(f"cannot write the CDI spec: {error} (setting cdiDir)") from None

    def _has_started(self, pod: PodDetails) -> bool:
        return pod.metadata.uid in self.specs.pods or has_started(pod, pod.container_ids)


def _ticket_holders(pod: PodDetails) -> list[Holder]:
    uid = pod.metadata.uid
    return [
        Holder(uid, each.name, frozenset(), f"t{uid}-{each.name}", False)
        for each in pod.all_containers
        if each.has_ticket
    ]


def _first_slots(count: int, but: Collection[str]) -> frozenset[str]:
    slots = (f"slot-{number}" for number in itertools.count())
    return frozenset(itertools.islice((each for each in slots if each not in but), max(count, 0)))


class Tickets:
    """Answers the kubelet about tickets: the claims through which a pod waits for the agent."""

    def __init__(self, api: Api, handover: Handover) -> None:
        self._api = api
        self._handover = handover

    async def prepare(self, namespace: str, name: str, uid: str) -> list[PreparedDevice]:
        claim = await self._api.get(paths.claim(namespace, name), ResourceClaim)
        holder = claim.ticket_holder
        if claim.metadata.uid != uid or not holder or len(claim.pod_names) > 1:
            raise Refusal("the claim is not the ticket of one pod")
        devices = await self._handover.prepare_ticket(holder.uid)
        return [PreparedDevice(container, container, name) for container, name in devices.items()]

    def unprepare(self, uid: str) -> None:
        """The pod's files go when the pod does."""
