"""Asks the container runtime how it is set up. Only containerd tells."""

import re
from pathlib import Path

import msgspec

from gpuslice.runtime.errors import Failure
from nodeagent.kubelet.calls import call
from nodeagent.kubelet.proto import runtime_pb2 as api

_SERVICE = "/runtime.v1.RuntimeService"


class _Handlers(msgspec.Struct, frozen=True, rename="camel"):
    default_runtime_name: str = ""


class RuntimeSetup(msgspec.Struct, frozen=True):
    # None: a version in which CDI is always on.
    has_cdi: bool | None = msgspec.field(name="enableCDI", default=None)
    cdi_dirs: tuple[str, ...] | None = msgspec.field(name="cdiSpecDirs", default=None)
    handlers: _Handlers = msgspec.field(name="containerd", default=_Handlers())


async def setup_of(socket: Path, kubelets_runtime: str) -> RuntimeSetup | None:
    """None if that is not the kubelet's runtime: a machine can have Docker's beside it."""
    found = api.VersionReply.FromString(
        await call(socket, f"{_SERVICE}/Version", api.VersionRequest())
    )
    if _numbers(found.version) != _numbers(kubelets_runtime):
        return None
    status = await call(socket, f"{_SERVICE}/Status", api.StatusRequest(verbose=True))
    try:
        config = api.StatusReply.FromString(status).info.get("config", "{}")
        return msgspec.json.decode(config, type=RuntimeSetup)
    except msgspec.DecodeError as error:
        raise Failure(f"cannot read the runtime's settings: {error}") from None


def _numbers(version: str) -> list[str]:
    """The kubelet drops suffixes such as Debian's ~ds1."""
    return re.findall("[0-9]+", version)[:3]
