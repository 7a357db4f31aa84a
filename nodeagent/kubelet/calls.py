"""The gRPC calls that the agent makes to the kubelet and the runtime."""

import re
from pathlib import Path

import grpc
import msgspec
from google.protobuf.message import Message

from gpuslice.objects import names
from gpuslice.runtime.errors import Failure
from nodeagent.core.offer import ID_PREFIX
from nodeagent.kubelet.proto import podresources_pb2, runtime_pb2

_OPTIONS = (
    # The default is the socket's path, which Go's servers reject.
    ("grpc.default_authority", "localhost"),
    # Else a new channel inherits the back-off of the last one that failed.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
)
_SECONDS = 10
_RUNTIME = "/runtime.v1.RuntimeService"


async def call(socket: Path, method: str, request: Message) -> bytes:
    if not socket.is_socket():
        raise Failure(f"there is no socket {socket}")
    async with grpc.aio.insecure_channel(f"unix:{socket}", _OPTIONS) as channel:
        send: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(method)
        try:
            return await send(request.SerializeToString(), timeout=_SECONDS)
        except grpc.aio.AioRpcError as error:
            raise Failure(f"no answer from the kubelet: {error.details()}") from None


async def advertised_by_others(folder: Path) -> set[tuple[str, str]]:
    """Returns the resources and device ids of the other device plugins that are running."""
    method = "/v1.PodResourcesLister/GetAllocatableResources"
    reply = await call(folder / "kubelet.sock", method, podresources_pb2.AllocatableRequest())
    return {
        (devices.resource_name, device)
        for devices in podresources_pb2.Allocatable.FromString(reply).devices
        if devices.resource_name != names.SLOT
        for device in devices.ids
        if not device.startswith(ID_PREFIX)
    }


class _Handlers(msgspec.Struct, frozen=True, rename="camel"):
    default_runtime_name: str = ""


class RuntimeSetup(msgspec.Struct, frozen=True):
    # None: a version in which CDI is always on.
    has_cdi: bool | None = msgspec.field(name="enableCDI", default=None)
    cdi_dirs: tuple[str, ...] | None = msgspec.field(name="cdiSpecDirs", default=None)
    handlers: _Handlers = msgspec.field(name="containerd", default=_Handlers())


async def setup_of(socket: Path, kubelets_runtime: str) -> RuntimeSetup | None:
    """Asks the container runtime how it is set up. Only containerd tells.

    Returns None if that is not the kubelet's runtime: a machine can have Docker's beside it.
    """
    found = runtime_pb2.VersionReply.FromString(
        await call(socket, f"{_RUNTIME}/Version", runtime_pb2.VersionRequest())
    )
    if _numbers(found.version) != _numbers(kubelets_runtime):
        return None
    status = await call(socket, f"{_RUNTIME}/Status", runtime_pb2.StatusRequest(verbose=True))
    try:
        config = runtime_pb2.StatusReply.FromString(status).info.get("config", "{}")
        return msgspec.json.decode(config, type=RuntimeSetup)
    except msgspec.DecodeError as error:
        raise Failure(f"cannot read the runtime's settings: {error}") from None


def _numbers(version: str) -> list[str]:
    """The kubelet drops suffixes such as Debian's ~ds1."""
    return re.findall("[0-9]+", version)[:3]
