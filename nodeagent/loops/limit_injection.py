"""Gives a container what keeps it to its share: the limiter, and on AMD a mask of compute units."""

import contextlib
import logging
from collections.abc import Iterable, Sequence

from gpuslice.allocations.claims import Claimed
from gpuslice.gpus.inventory import Gpu
from gpuslice.gpus.request import RequestError
from gpuslice.kube.events import Events
from gpuslice.objects import names
from gpuslice.objects.pod import Metadata
from gpuslice.objects.pod_details import PodDetails
from gpuslice.objects.units import ALL_CORES, MIB
from gpuslice.requests.compute_priority import compute_priority
from gpuslice.requests.syntax import wants_limiter
from gpuslice.runtime.errors import Failure
from nodeagent.core.cdi import Edits
from nodeagent.core.claimed import Prepared
from nodeagent.core.device import Device
from nodeagent.core.edits import common_environment, setting
from nodeagent.core.masks import choose_parts, mask_variable
from nodeagent.core.settings import NodeSettings
from nodeagent.core.shares import Share, shares_of
from nodeagent.host.limiter_files import LimiterFiles
from nodeagent.host.preload_files import PreloadFiles

log = logging.getLogger(__name__)


class LimitInjector:
    def __init__(
        self, files: LimiterFiles, preload: PreloadFiles, settings: NodeSettings, events: Events
    ) -> None:
        self.files = files
        self._preload = preload
        self._settings = settings
        self._events = events
        self._can_preload = self.has_limiter = False
        try:
            preload.install()
            self._can_preload = True
            if settings.limiter != "off":
                files.install()
                self.has_limiter = True
        except Failure as cause:
            lacking = "limiter" if self._can_preload else "limiter and no default variables"
            log.warning("containers get no %s: %s", lacking, cause)

    def enforcement_on(self, device: Device) -> str:
        if device.isolation == "mig":
            return "mig"
        last_resort = "watchdog" if self._settings.watchdog == "evict" else "none"
        return device.cgroup_limit or ("limiter" if self.has_limiter else last_resort)

    def edits(
        self, pod: PodDetails, container: str, devices: Sequence[Device], gpus: Sequence[Gpu]
    ) -> Edits:
        of_pod = shares_of(pod)
        shares = [share for share in of_pod if share.container == container]
        sizes = {gpu.id: gpu.memory_mib * MIB for gpu in gpus}
        is_part = any(share.memory < sizes[share.gpu] for share in shares)
        gets_limiter = is_part and self.has_limiter and not self._has_opted_out(pod)
        try:
            edits = self._preloaded(devices, gets_limiter)
            if is_part:
                phases = pod.phases({each.container for each in of_pod})
                edits += self._mask(phases, shares, devices)
            if gets_limiter:
                edits += self.files.prepare(shares, devices, compute_priority(pod, container))
        except OSError as error:
            raise Failure(f"cannot write its limits: {error} (setting stateDir)") from None
        return edits

    def claim_edits(self, claim: Prepared, claimed: Claimed, devices: Sequence[Device]) -> Edits:
        """Gives the limiter even for a whole GPU, since a pod that joins may state an amount."""
        gets_limiter = self.has_limiter and not claimed.is_admin
        edits = self._preloaded(devices, gets_limiter)
        if gets_limiter:
            device = next(each for each in devices if each.id == claimed.gpu)
            edits += self.files.mounts_for_claim(claim.namespace, device)
        return edits

    def claim_mask(self, claim: Prepared, devices: Sequence[Device]) -> Edits:
        """The claim's containers run on its compute units together."""
        about = Metadata(uid=claim.uid)
        shares = [
            Share(about, "claim", each.gpu, 0, 0, 0, each.cores, 0, "") for each in claim.gpus
        ]
        return self._mask((), shares, devices)

    def limit_claimant(
        self,
        pod: PodDetails,
        shares: Sequence[Share],
        devices: Sequence[Device],
        gpus: Sequence[Gpu],
    ) -> None:
        if not self.has_limiter:
            return
        sizes = {gpu.id: gpu.memory_mib * MIB for gpu in gpus}
        is_whole = all(
            (each.limit if each.is_pooled else each.memory) >= sizes[each.gpu] for each in shares
        )
        is_limited = not is_whole and not self._has_opted_out(pod)
        priority = compute_priority(pod, shares[0].container)
        try:
            self.files.prepare_claimant(shares, devices, is_limited, priority)
        except OSError as error:
            raise Failure(f"cannot write its limits: {error} (setting stateDir)") from None

    def _preloaded(self, devices: Sequence[Device], has_limiter: bool) -> Edits:
        has_defaults = self._can_preload and self._settings.default_environment
        defaults = common_environment(devices) if has_defaults else {}
        return self._preload.edits(defaults, has_limiter=has_limiter)

    def _has_opted_out(self, pod: PodDetails) -> bool:
        # The annotation can have been changed since admission.
        with contextlib.suppress(RequestError):
            if not wants_limiter(pod.metadata.annotations):
                if self._settings.limiter == "optional":
                    return True
                if pod.metadata.uid not in self.files.pods:
                    message = f"{names.LIMITER} is ignored: this node requires the limiter"
                    self._events.record("Pod", pod.metadata, "GPULimiterRequired", message)
        return False

    def _mask(
        self, phases: Sequence[frozenset[str]], shares: Sequence[Share], devices: Sequence[Device]
    ) -> Edits:
        amd = [
            (share, each.units) for share, each in zip(shares, devices, strict=True) if each.units
        ]
        limited = [(share, units) for share, units in amd if share.cores < ALL_CORES]
        if not limited:
            return Edits()
        masks, own = self.files.masks(), (shares[0].pod.uid, shares[0].container)
        # A container takes over the units of the init containers that ran before it.
        beside = {name for phase in phases if own[1] in phase for name in phase}
        ended = {key for key in masks if key[0] == own[0] and key[1] not in beside}

        def parts_of(keys: Iterable[tuple[str, str]], gpu: str) -> list[int]:
            return [part for key in keys for part in masks[key].get(gpu, ())]

        parts = dict(masks.get(own, {}))
        if own not in masks:
            parts = {
                share.gpu: choose_parts(
                    units,
                    share.cores,
                    parts_of(masks.keys() - ended, share.gpu),
                    parts_of(ended, share.gpu),
                )
                for share, units in limited
                if share.cores
            }
            if parts:
                self.files.keep_mask(shares[0], parts)
        # One with no cores runs on what is free now, but does not keep it from those that come.
        for share, units in limited:
            if not share.cores and (taken := parts_of(masks.keys() - ended, share.gpu)):
                parts[share.gpu] = choose_parts(units, ALL_CORES, taken)
        if not parts:
            return Edits()
        gpus = [(units, parts.get(share.gpu, [])) for share, units in amd]
        return setting({"HSA_CU_MASK": mask_variable(gpus)})
