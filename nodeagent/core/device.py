"""A GPU as its driver describes it, before any setting applies."""

from collections.abc import Collection

import msgspec

from gpuslice.gpus.inventory import Isolation, Vendor


class Process(msgspec.Struct, frozen=True):
    """What one process has of one GPU. None is unknown."""

    memory: int | None = None
    load: float | None = None
    # Parts of that memory: buffers that other processes may hold too, and what it surely did not
    # import from another.
    shared: int = 0
    allocated: int = 0
    # Whether it uses the video encoder or decoder, which its load leaves out.
    codes_video: bool = False
    # Whether it has work besides its load that shows only in the GPU's own, as ROCm's on RDNA.
    is_unmetered: bool = False


def memory_of(processes: Collection[Process]) -> int | None:
    """Returns the least that they hold. The kernel does not say which buffers are the same."""
    if any(each.memory is None for each in processes):
        return None
    private = sum((each.memory or 0) - each.shared for each in processes)
    shared = max((each.shared for each in processes), default=0)
    return max(private + shared, sum(each.allocated for each in processes))


class Gauges(msgspec.Struct, frozen=True):
    """None is unknown."""

    memory_used: int | None = None
    load: float | None = None
    celsius: float | None = None
    watts: float | None = None
    # By PID.
    processes: dict[int, Process] | None = None
    # When the reading began, on the monotonic clock.
    at: float = 0
    codes_video: bool = False


class Units(msgspec.Struct, frozen=True):
    """An AMD GPU's compute units."""

    count: int
    # A mask is valid only if it is made of aligned runs of this many.
    step: int
    # ROCm numbers a container's GPUs in this order.
    order: int


class Placement(msgspec.Struct, frozen=True):
    """The state of a place where dynamic MIG can create an instance."""

    # The uid of the pod whose instance is there now.
    pod: str = ""
    # Whether it takes no new pod, as when an instance that we cannot destroy overlaps it.
    is_blocked: bool = False
    # Why its instance cannot be created or destroyed.
    failure: str = ""


class Device(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    vendor: Vendor
    model: str
    # Less the driver's reserve. None: the driver sets no bound of its own on unified memory.
    memory_bytes: int | None
    # All that its processes could hold, if that is more: with the reserve, or of all partitions.
    physical_bytes: int = 0
    # Whether the GPU's memory is the host's RAM.
    unified: bool = False
    driver_version: str = ""
    architecture: str = ""
    isolation: Isolation = ""
    compute_percent: int = 100
    # Its compute mode lets only one process have a context.
    is_exclusive: bool = False
    # What is offered in its place while MIG is on; and on those, the GPU's id.
    instances: "tuple[Device, ...]" = ()
    parent: str = ""
    placement: Placement | None = None
    pci_address: str = ""
    pcie_root: str = ""
    numa_node: int | None = None
    # What its NVLinks or XGMI links lead to: PCI addresses, or the name of a switch or hive.
    links: tuple[str, ...] = ()
    # Its own device files, and then those that all of the vendor's GPUs share.
    files: tuple[str, ...] = ()
    # Variables that programs need on this GPU.
    environment: dict[str, str] = {}
    units: Units | None = None
    # What programs call it, if not by its id.
    runtime_name: str = ""
    # "driver" or "dmem", if that can limit a cgroup's memory.
    cgroup_limit: str = ""
    # A fault that the driver reports for as long as it lasts.
    problem: str = ""
    gauges: Gauges = Gauges()
    # The kinds of impossible figure that the backend has left out of this reading.
    dropped: tuple[str, ...] = ()

    @property
    def is_blocked(self) -> bool:
        return bool(self.placement and self.placement.is_blocked)

    @property
    def exists(self) -> bool:
        return not self.placement or bool(self.placement.pod)


class PollResult(msgspec.Struct, frozen=True):
    """One look at all of a vendor's GPUs, each under the key that the backend has for it."""

    # A text is why the GPU cannot be read; None is an answer that has not come yet.
    gpus: dict[str, Device | str | None] = {}
    # Faults that were announced once, since the last round.
    incidents: dict[str, str] = {}
    # Why no GPU can be read.
    problem: str = ""
