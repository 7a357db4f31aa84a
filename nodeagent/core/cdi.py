"""CDI specs. Reading one drops every field that version 0.5.0 lacks, so any runtime takes ours."""

from collections.abc import Callable
from typing import Self

import msgspec


class _Fields(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    pass


class DeviceNode(_Fields, frozen=True):
    """No major or minor: the runtime looks them up, and they change when a module is reloaded.

    Only a file that the host may lack has them.
    """

    path: str
    host_path: str = ""
    file_mode: int = 0
    type: str = ""
    major: int = 0
    minor: int = 0


class Mount(_Fields, frozen=True):
    host_path: str
    container_path: str
    options: tuple[str, ...] = ()
    type: str = ""


class Hook(_Fields, frozen=True):
    hook_name: str
    path: str
    args: tuple[str, ...] = ()
    env: tuple[str, ...] = ()
    timeout: int | None = None


class Edits(_Fields, frozen=True):
    env: tuple[str, ...] = ()
    device_nodes: tuple[DeviceNode, ...] = ()
    mounts: tuple[Mount, ...] = ()
    hooks: tuple[Hook, ...] = ()

    def __add__(self, later: Self) -> "Edits":
        variables = {each.partition("=")[0]: each for each in self.env + later.env}
        return Edits(
            tuple(variables.values()),
            tuple(dict.fromkeys(self.device_nodes + later.device_nodes)),
            tuple(dict.fromkeys(self.mounts + later.mounts)),
            tuple(dict.fromkeys(self.hooks + later.hooks)),
        )

    def relocated(self, on_host: Callable[[str], str]) -> "Edits":
        """Any user of the container may open the devices, which needs no group."""
        return Edits(
            self.env,
            tuple(
                DeviceNode(each.path, on_host(each.host_path or each.path), 0o666)
                for each in self.device_nodes
            ),
            tuple(
                msgspec.structs.replace(each, host_path=on_host(each.host_path))
                for each in self.mounts
            ),
            self.hooks,
        )


class SpecDevice(_Fields, frozen=True):
    name: str
    container_edits: Edits = Edits()


class Spec(_Fields, frozen=True):
    cdi_version: str
    kind: str
    devices: tuple[SpecDevice, ...]
    container_edits: Edits = Edits()


def spec_of(qualified_name: str, edits: Edits) -> Spec:
    kind, _, name = qualified_name.partition("=")
    return Spec("0.5.0", kind, (SpecDevice(name, edits),))
