"""Turns each reading of a GPU's processes into its containers' use and its unmanaged use."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from gpuslice.gpus.inventory import Gpu
from gpuslice.objects.units import MIB
from nodeagent.core.device import Device
from nodeagent.core.offer import reserved_mib
from nodeagent.core.settings import NodeSettings
from nodeagent.core.shares import Share
from nodeagent.core.usage import Owner, UnmanagedMemory, Usage, attribute, owner_in
from nodeagent.devices.protocol import Cap
from nodeagent.host.limiter_files import LimiterFiles
from nodeagent.host.sysfs import text_in
from nodeagent.limiter.formats import Account
from nodeagent.loops.pod_cache import PodCache


class Sampler:
    def __init__(
        self, proc: Path, settings: NodeSettings, pod_cache: PodCache, files: LimiterFiles
    ) -> None:
        self._files = files
        # By GPU and container id.
        self._launches: dict[str, dict[str, float]] = {}
        self._proc = proc
        self._settings = settings
        self._pod_cache = pod_cache
        self._unmanaged: dict[str, UnmanagedMemory] = {}
        self.usages: dict[str, Usage] = {}

    def sample(self, gpus: tuple[Gpu, ...], devices: Mapping[str, Device]) -> None:
        self._pod_cache.set_gpus(gpus)
        earlier, self.usages = self.usages, {}
        for gpu in gpus:
            device, usage = devices[gpu.id], earlier.get(gpu.id)
            if not usage or usage.at != device.gauges.at or not usage.at:
                reserved = reserved_mib(device, gpu, self._settings) * MIB
                shares = self._pod_cache.shares_on(gpu.id)
                accounts = {
                    share.container_id: account
                    for share in shares
                    if share.container_id and (account := self._files.account(share))
                }
                launched = self._launched(gpu.id, accounts)
                usage = attribute(gpu, device.gauges, shares, self._owner_of, reserved, launched)
                usage = usage._replace(counted=_counted(shares, accounts))
                self._unmanaged.setdefault(gpu.id, UnmanagedMemory()).update(usage.outside)
            self.usages[gpu.id] = usage

    def outside_mib(self, gpu: Gpu) -> int:
        return min(self._unmanaged[gpu.id].mib, gpu.memory_mib)

    def caps(self) -> list[Cap]:
        return [
            Cap(share.gpu, share.pod.uid, share.container_id, share.limit)
            for usage in self.usages.values()
            for share, _, _ in usage.uses
            if share.container_id and usage.is_enforced(share)
        ]

    def _launched(self, gpu: str, accounts: Mapping[str, Account]) -> dict[str, bool]:
        earlier = self._launches.get(gpu, {})
        latest = {name: each.launched_at for name, each in accounts.items() if each.launched_at}
        self._launches[gpu] = latest
        return {container: launch != earlier.get(container) for container, launch in latest.items()}

    def _owner_of(self, pid: int) -> Owner | None:
        return owner_in(text_in(self._proc / f"{pid}/cgroup"))


def _counted(shares: Iterable[Share], accounts: Mapping[str, Account]) -> dict[str, int]:
    """A container can write its own ledger, so no more than its share is believed."""
    return {
        share.container_id: min(max(account.bytes, 0), share.memory)
        for share in shares
        if (account := accounts.get(share.container_id)) and (account.bytes or account.refunds)
    }
