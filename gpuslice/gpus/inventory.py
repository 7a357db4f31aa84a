"""A node's GPUs, as its GPUNode object records them."""

from typing import Annotated, Any, Literal

import msgspec

from gpuslice.objects.pod import Object
from gpuslice.objects.units import MAX_MEMORY_MIB

MAX_GPUS = 256
# An A100 or H100 has 18.
MAX_PLACEMENTS = 32 * 18
DEFAULT_MAX_CONTAINERS = 32

Mode = Literal["shares", "dra"]
Isolation = Literal["", "mig", "partition"]
Vendor = Literal["nvidia", "amd"]
_PLACEMENTS = "migPlacements"
_Allocatable = Annotated[int, msgspec.Meta(ge=0, le=1 << 30)]


class Gpu(msgspec.Struct, frozen=True, kw_only=True, rename="camel", gc=False):
    id: Annotated[str, msgspec.Meta(min_length=1)]
    vendor: Vendor
    model: str
    # What can be allocated: the driver's own reserve is already taken off.
    memory_mib: Annotated[int, msgspec.Meta(ge=0, le=MAX_MEMORY_MIB)] = msgspec.field(
        name="memoryMiB"
    )
    max_containers: Annotated[int, msgspec.Meta(ge=1, le=1024)] = DEFAULT_MAX_CONTAINERS
    healthy: bool = True
    problem: str = ""
    numa_node: int | None = None
    pci_address: str = ""
    # GPUs with the same value share a PCIe switch, or are joined by NVLink or XGMI.
    pcie_root: str = ""
    fabric: str = ""
    # Whether its memory is the host's RAM.
    unified: bool = False
    # Held by processes that have no share. It cannot be allocated.
    outside_mib: Annotated[int, msgspec.Meta(ge=0, le=MAX_MEMORY_MIB)] = msgspec.field(
        name="outsideMiB", default=0
    )
    # The strongest thing that keeps a container to its limit.
    enforcement: str = ""
    # Closed to new pods by an operator.
    cordoned: bool = False
    architecture: str = ""
    driver_version: str = ""
    # Set if it is a part that the hardware keeps apart from the rest of its GPU.
    isolation: Isolation = ""
    # A MIG instance's part of its GPU's compute.
    compute_percent: Annotated[int, msgspec.Meta(ge=1, le=100)] = 100
    # Set if it is a placement of dynamic MIG: the id of the GPU on which it would be created.
    parent: str = ""

    @property
    def is_open(self) -> bool:
        return self.healthy and not self.cordoned


class Finding(msgspec.Struct, frozen=True, gc=False):
    """Something on the node that an operator should put right. gpuslice doctor says how."""

    check: str
    text: str


class Inventory(msgspec.Struct, frozen=True, kw_only=True):
    gpus: Annotated[tuple[Gpu, ...], msgspec.Meta(max_length=MAX_GPUS)] = msgspec.field(
        name="cards"
    )
    mode: Mode = "shares"
    # Why the node has no GPUs, or cannot offer those that it has.
    problem: str = ""
    findings: tuple[Finding, ...] = ()
    # The token of the drain for which the agent has let go of the driver.
    drained: str = ""
    # The pods whose limits have fallen for a resize, so that their room can be freed.
    shrunk: tuple[str, ...] = ()
    # By GPU id and pod uid, the MiB that a pod is expected to use. A pod that is left out counts
    # with its whole share, and a GPU that is left out takes no spare pods.
    expected_mib: dict[str, dict[str, _Allocatable]] = msgspec.field(name="expectedMiB", default={})
    # The uids of the pods that are past their idle timeout, and may go for a pending pod.
    idle: tuple[str, ...] = ()
    # Where it tells its readings: NAMESPACE/pods/NAME:PORT.
    agent: str = ""
    # Whether its kubelet has taken the agent's driver for tickets.
    tickets: bool = False
    # The Node's allocatable CPU and RAM, which spares the extender a watch on Nodes. 0 is unknown.
    cpu_milli: _Allocatable = msgspec.field(name="cpuMilli", default=0)
    ram_mib: _Allocatable = msgspec.field(name="ramMiB", default=0)

    def __post_init__(self) -> None:
        if len({gpu.id for gpu in self.gpus}) < len(self.gpus):
            raise ValueError("two GPUs have the same id")

    @property
    def slots(self) -> int:
        """Returns how many GPU containers the node can run."""
        return sum(gpu.max_containers for gpu in self.gpus) if self.mode == "shares" else 0

    def spec(self) -> dict[str, Any]:
        """Placements stand apart, as a reader that knows nothing of overlaps must not see them."""
        spec = msgspec.structs.asdict(self)
        spec = dict(zip(self.__struct_encode_fields__, spec.values(), strict=True))
        if placements := tuple(gpu for gpu in self.gpus if gpu.parent):
            spec["cards"] = tuple(gpu for gpu in self.gpus if not gpu.parent)
            spec[_PLACEMENTS] = placements
        return spec


_Placements = Annotated[tuple[Gpu, ...], msgspec.Meta(max_length=MAX_PLACEMENTS)]


class UnreadableInventory(ValueError):
    pass


class GPUNode(Object):
    # Decoded apart, so that one bad object cannot spoil a list or a watch.
    spec: Any = None

    def inventory(self) -> Inventory:
        try:
            inventory = msgspec.convert(self.spec, Inventory)
            if isinstance(self.spec, dict) and (listed := self.spec.get(_PLACEMENTS)):
                gpus = inventory.gpus + msgspec.convert(listed, _Placements)
                inventory = msgspec.structs.replace(inventory, gpus=gpus)
                inventory.__post_init__()
            return inventory
        except (msgspec.ValidationError, ValueError) as error:
            raise UnreadableInventory(str(error)) from None
