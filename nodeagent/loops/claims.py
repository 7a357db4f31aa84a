"""Gives each claim its GPUs.

The kubelet prepares a claim once, and all of its containers get the same CDI spec. So the spec
mounts a folder of limits, which is kept up as pods come, and in which the limiter finds its own.
"""

import logging
from collections.abc import Sequence

from gpuslice.allocations.claims import Claimed, ResourceClaim, device_name
from gpuslice.gpus.allocation import Grant
from gpuslice.kube import paths
from gpuslice.objects.pod_details import PodDetails
from gpuslice.runtime.errors import Failure
from nodeagent.core.cdi import Edits
from nodeagent.core.claimed import Prepared, check_room, portions_of
from nodeagent.core.device import Device
from nodeagent.core.edits import NO_OTHER_GPUS, setting, share_variables
from nodeagent.core.shares import Share
from nodeagent.core.startcheck import Refusal
from nodeagent.host.specs import SHARE_KIND, Specs
from nodeagent.host.state_files import ClaimRecords
from nodeagent.kubelet.dra import PreparedDevice
from nodeagent.loops.context import AgentContext
from nodeagent.loops.discovery import Discovery
from nodeagent.loops.limit_injection import LimitInjector

log = logging.getLogger(__name__)

_POD_SECONDS = 5


class Claims:
    def __init__(
        self,
        agent: AgentContext,
        records: ClaimRecords,
        specs: Specs,
        discovery: Discovery,
        injector: LimitInjector,
    ) -> None:
        self._agent, self._pod_cache = agent, agent.pod_cache
        self._records, self._specs = records, specs
        self._discovery, self._injector = discovery, injector
        self._kept_for: object = None
        self._warned: set[str] = set()
        agent.pod_cache.set_claims(records.read())

    async def prepare(self, namespace: str, name: str, uid: str) -> list[PreparedDevice]:
        with self._agent.counters.handover():
            claim = self._pod_cache.claims.get(uid)
            if not claim or not claim.gpus:
                claim = await self._admit(namespace, name, uid)
                # Its containers have not started, and their other claims may have come first.
                for pod in claim.pods_among(self._pod_cache.by_uid.values()):
                    self._forget_limits(pod, claim)
            self._write_spec(claim)
            self._write_limits()
            return [
                PreparedDevice(
                    each.request, device_name(each.gpu), f"{SHARE_KIND}={_cdi_name(claim, index)}"
                )
                for index, each in enumerate(claim.gpus)
            ]

    def unprepare(self, uid: str) -> None:
        """Its other files go with those of the pods that are gone."""
        if uid in self._pod_cache.claims:
            self._records.remove(uid)
            self._pod_cache.set_claims(
                {k: v for k, v in self._pod_cache.claims.items() if k != uid}
            )

    def reconcile(self) -> None:
        """Follows the pods that join a prepared claim, and a new driver."""
        pod_cache = self._pod_cache
        state = pod_cache.changes, self._discovery.usable()
        if not pod_cache.claims or state == self._kept_for:
            return
        self._kept_for = state
        for claim in pod_cache.claims.values():
            try:
                self._write_spec(claim)
            except (Refusal, Failure) as cause:
                log.warning("cannot renew the claim %s/%s: %s", claim.namespace, claim.name, cause)
        try:
            self._write_limits()
        except Failure as cause:
            log.warning("a claim's container gets no limiter: %s", cause)
        self._warn_latecomers()

    async def _admit(self, namespace: str, name: str, uid: str) -> Prepared:
        stored = await self._agent.api.get(paths.claim(namespace, name), ResourceClaim)
        if stored.metadata.uid != uid or not stored.results:
            raise Refusal("the claim has been replaced, or has no GPU allocated")
        gpus = []
        for result in stored.results:
            claimed = result.on(self._discovery.inventory.gpus)
            if not claimed or result.pool != self._agent.node:
                raise Refusal(f"{result.pool}/{result.device} is not one of this node's GPUs")
            gpus.append(claimed)
        claim, pod_cache = Prepared(1, namespace, name, uid, tuple(gpus)), self._pod_cache
        if not await pod_cache.until(
            lambda: claim.pods_among(pod_cache.by_uid.values()), _POD_SECONDS
        ):
            raise Refusal("the API server lists no pod of this claim on this node")
        if any(pod.metadata.uid in self._specs.pods for pod in pod_cache.with_shares()):
            raise Refusal("pods with shares are using this node's GPUs")
        check_room(claim, [each for each in pod_cache.claims_in_use() if each.uid != uid])
        self._records.write(claim)
        pod_cache.set_claims(pod_cache.claims | {uid: claim})
        return claim

    def _write_spec(self, claim: Prepared) -> None:
        usable = self._discovery.usable()
        for each in claim.gpus:
            if each.gpu not in usable:
                raise Refusal(f"GPU {each.gpu} cannot be used now")
        devices = [self._discovery.devices[each.gpu] for each in claim.gpus]
        common = self._common_edits(claim, devices) + NO_OTHER_GPUS
        try:
            for index, each in enumerate(claim.gpus):
                edits = usable[each.gpu].driver + usable[each.gpu].gpu + common
                edits += self._injector.claim_edits(claim, each, devices)
                self._specs.write(claim.uid, _cdi_name(claim, index), edits)
        except OSError as error:
            raise Failure(f"cannot write its files: {error} (settings cdiDir, stateDir)") from None

    def _common_edits(self, claim: Prepared, devices: Sequence[Device]) -> Edits:
        # These list a container's GPUs, and with several requests it may have only some.
        if len({each.request for each in claim.gpus}) > 1:
            return Edits()
        variables = setting(share_variables(list(map(_grant, claim.gpus))))
        return variables + self._injector.claim_mask(claim, devices)

    def _forget_limits(self, pod: PodDetails, claim: Prepared) -> None:
        users = _users_of(pod, claim)
        for share in self._pod_cache.shares_of(pod):
            if share.container in users and not share.container_id:
                self._injector.files.forget_limits(share)

    def _write_limits(self) -> None:
        for pod in self._pod_cache.by_uid.values():
            by_container: dict[str, list[Share]] = {}
            for share in self._pod_cache.shares_of(pod):
                if share.claim:
                    by_container.setdefault(share.container, []).append(share)
            for own in by_container.values():
                if all(share.gpu in self._discovery.devices for share in own):
                    devices = [self._discovery.devices[share.gpu] for share in own]
                    self._injector.limit_claimant(pod, own, devices, self._discovery.inventory.gpus)

    def _warn_latecomers(self) -> None:
        pods = self._pod_cache.by_uid
        self._warned &= pods.keys()
        for _, each in portions_of(self._pod_cache.claims.values(), list(pods.values())):
            if each.is_short and each.pod.metadata.uid not in self._warned:
                self._warned.add(each.pod.metadata.uid)
                message = (
                    f"The claim has only {each.memory_mib} MiB of GPU {each.gpu} left for "
                    f"container {each.container}. Beyond that it bursts, and can be evicted"
                )
                self._agent.events.record("Pod", each.pod.metadata, "GPUClaimShort", message)


def _users_of(pod: PodDetails, claim: Prepared) -> set[str]:
    requests = {each.request for each in claim.gpus}
    return {name for request in requests for name in pod.users_of(claim.name, request)}


def _cdi_name(claim: Prepared, index: int) -> str:
    return f"c{claim.uid}-{index}"


def _grant(claimed: Claimed) -> Grant:
    return Grant(claimed.gpu, claimed.memory_mib, claimed.cores)
