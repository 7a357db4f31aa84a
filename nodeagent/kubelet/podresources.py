"""What other device plugins advertise."""

from pathlib import Path

from gpuslice.objects import names
from nodeagent.core.gpu_count import ID_PREFIX
from nodeagent.kubelet.calls import call
from nodeagent.kubelet.proto import podresources_pb2 as api


async def advertised_by_others(folder: Path) -> set[tuple[str, str]]:
    """Pairs of a resource and a device id. The kubelet leaves out a plugin that has stopped."""
    method = "/v1.PodResourcesLister/GetAllocatableResources"
    reply = await call(folder / "kubelet.sock", method, api.AllocatableRequest())
    return {
        (devices.resource_name, device)
        for devices in api.Allocatable.FromString(reply).devices
        if devices.resource_name != names.SLOT
        for device in devices.ids
        if not device.startswith(ID_PREFIX)
    }
