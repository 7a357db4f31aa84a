"""Who holds which slot, from the kubelet's own file.

It is no public API, but the PodResources API leaves out init containers and the pod's UID.
"""

from pathlib import Path
from typing import NamedTuple

import msgspec
from google.protobuf.message import DecodeError

from gpuslice.objects import names
from gpuslice.runtime.errors import Failure
from nodeagent.host.specs import DRIVER_DEVICE, SHARE_KIND
from nodeagent.kubelet.proto.deviceplugin_pb2 import ContainerResponse

FILE = "kubelet_internal_checkpoint"


class Holder(NamedTuple):
    pod_uid: str
    container: str
    slots: frozenset[str]
    # The name of its CDI device.
    device: str
    # Whether Allocate gave it the driver's CDI device too.
    has_driver: bool


class _Entry(msgspec.Struct):
    PodUID: str
    ContainerName: str
    ResourceName: str
    DeviceIDs: dict[str, list[str]]
    AllocResp: bytes | None


class _Data(msgspec.Struct):
    PodDeviceEntries: list[_Entry] | None


class _Checkpoint(msgspec.Struct):
    Data: _Data


def read_holders(folder: Path) -> list[Holder]:
    """The kubelet drops a finished pod's entries only when it next hands out a slot."""
    try:
        checkpoint = msgspec.json.decode((folder / FILE).read_bytes(), type=_Checkpoint)
        entries = checkpoint.Data.PodDeviceEntries or []
        return [_holder(entry) for entry in entries if entry.ResourceName == names.SLOT]
    except FileNotFoundError:
        return []
    except (OSError, msgspec.DecodeError, DecodeError, ValueError) as error:
        raise Failure(
            f"cannot read the kubelet's {FILE}, whose format may have changed: {error}"
        ) from None


def _holder(entry: _Entry) -> Holder:
    response = ContainerResponse.FromString(entry.AllocResp or b"")
    devices = [device.name for device in response.cdi_devices]
    ours = [name.partition("=")[2] for name in devices if name.startswith(f"{SHARE_KIND}=")]
    if len(ours) != 1:
        raise ValueError(f"container {entry.ContainerName} has no CDI device of ours")
    return Holder(
        entry.PodUID,
        entry.ContainerName,
        frozenset(slot for slots in entry.DeviceIDs.values() for slot in slots),
        ours[0],
        DRIVER_DEVICE in devices,
    )
