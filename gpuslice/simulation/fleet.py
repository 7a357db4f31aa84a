"""The fleet file: which simulated nodes a local cluster has."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, cast, get_args

import msgspec
from msgspec.structs import replace

from gpuslice.gpus.inventory import MAX_GPUS, MAX_PLACEMENTS, Gpu, Isolation, Mode, Vendor
from gpuslice.gpus.mig import placement_id
from gpuslice.objects import names
from gpuslice.objects.labels import DNS_NAME, LABEL_KEY, LABEL_VALUE
from gpuslice.objects.resources import number_in
from gpuslice.objects.units import MIB

MAX_NODES = 20_000
DYNAMIC_MIG = "dynamic-mig"
_LONGEST_NAME = 253
# Beyond these, a GPU's size was written in GiB or in KiB.
LEAST_GPU_MIB, _MOST_GPU_MIB = 512, 2 << 20

Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_NODES)]
_COMPUTE_SLICES, _MEMORY_SLICES = 7, 8
# Compute slices, memory slices and starts of an A100 or H100. A real GPU's come from its driver.
_PROFILES = (
    (1, 1, (6, 5, 4, 3, 2, 1, 0)),
    (1, 2, (6, 4, 2, 0)),
    (2, 2, (4, 2, 0)),
    (3, 4, (4, 0)),
    (4, 4, (0,)),
    (7, 8, (0,)),
)
# By memory slices, how much smaller than its name an instance of an H100 is.
_RESERVED_MIB = {1: 256, 2: 384, 4: 512, 8: 1024}
_LEAST_MIB = 8192


def require(field: str, text: str, pattern: str, wanted: str) -> None:
    if len(text) > 320 or not re.fullmatch(pattern, text):
        raise ValueError(f"{field} is {text[:80]!r}; write {wanted}")


def require_labels(whose: str, labels: Mapping[str, str]) -> None:
    for key, value in labels.items():
        require(f"{whose} key", key, LABEL_KEY, "a key such as example.com/zone")
        require(f"label {key}", value, f"({LABEL_VALUE})?", "up to 63 letters, digits, - _ or .")


def _choice(field: str, text: str, choices: Sequence[str]) -> str:
    """Upper and lower case mean the same."""
    if (word := text.strip().lower()) not in choices:
        raise ValueError(f"{field} is {text[:80]!r}; write {' or '.join(filter(None, choices))}")
    return word


def require_cpu_and_memory(cpu: str, memory: str) -> None:
    """Accepts every form that kubectl prints, unless the unit must have been left out."""
    if number_in(cpu) < 0.1:
        raise ValueError(f"cpu is {cpu[:80]!r}; write a number of cores, such as 64 or 7910m")
    if number_in(memory) < (1000 if memory.isdecimal() else 256) * MIB:
        raise ValueError(f"memory is {memory[:80]!r}; write a Kubernetes size, such as 256Gi")


class GpuGroup(msgspec.Struct, forbid_unknown_fields=True):
    """Each entry of `gpus` describes like GPUs, which get the ids `gpu-0`, `gpu-1` and so on."""

    # `nvidia` or `amd`.
    vendor: str
    # The model's name, as the driver gives it.
    model: Annotated[str, msgspec.Meta(min_length=1, max_length=200)]
    # The memory that can be allocated, from 512 MiB to 2 TiB.
    memory_mib: int = msgspec.field(name="memoryMiB")
    # The number of such GPUs. A node can have 256 in all.
    count: Count = 1
    # The architecture that a claim can select, such as `hopper`.
    architecture: Annotated[str, msgspec.Meta(max_length=64)] = ""
    # The driver's version that a claim can select.
    driver_version: Annotated[str, msgspec.Meta(max_length=64)] = msgspec.field(
        name="driverVersion", default=""
    )
    # `mig`, `partition`, or `dynamic-mig` for an A100 or H100. A pool cannot have the last.
    isolation: str = ""
    # Whether its memory is part of the node's RAM.
    unified: bool = False
    # How many of these GPUs each NVLink or XGMI set joins.
    links: Count = 0

    def __post_init__(self) -> None:
        self.model = " ".join(self.model.split())
        self.vendor = _choice("vendor", self.vendor, names.VENDORS)
        self.isolation = _choice("isolation", self.isolation, (*get_args(Isolation), DYNAMIC_MIG))
        if not LEAST_GPU_MIB <= self.memory_mib <= _MOST_GPU_MIB:
            raise ValueError(
                f"memoryMiB is {self.memory_mib}, which no GPU has; "
                "write its size in MiB, such as 16384 for 16 GiB"
            )
        if self.unified and self.isolation in ("mig", DYNAMIC_MIG):
            raise ValueError("a GPU with unified memory has no MIG; remove unified or isolation")
        if self.links and (self.links < 2 or self.count % self.links):
            raise ValueError(
                f"links is {self.links} and count is {self.count}; write how many GPUs are joined, "
                "which is at least 2 and divides count"
            )
        if self.links and self.isolation:
            raise ValueError("a part of a GPU has no links; remove links or isolation")


def simulated_gpus(groups: Sequence[GpuGroup]) -> tuple[Gpu, ...]:
    if sum(group.count for group in groups) > MAX_GPUS:
        raise ValueError(f"a node has at most {MAX_GPUS} GPUs")
    each_gpu = ((group, place) for group in groups for place in range(group.count))
    gpus: list[Gpu] = []
    placements: list[Gpu] = []
    for index, (group, place) in enumerate(each_gpu):
        gpu = Gpu(
            id=f"gpu-{index}",
            vendor=cast(Vendor, group.vendor),
            model=group.model,
            memory_mib=group.memory_mib,
            architecture=group.architecture,
            driver_version=group.driver_version,
            unified=group.unified,
            fabric=f"gpu-{index - place % group.links}" if group.links else "",
        )
        if group.isolation == DYNAMIC_MIG:
            placements += _simulated_placements(gpu)
        else:
            gpus.append(msgspec.structs.replace(gpu, isolation=cast(Isolation, group.isolation)))
    if len(placements) > MAX_PLACEMENTS:
        most = len({each.parent for each in placements[:MAX_PLACEMENTS]})
        raise ValueError(f"a node has at most {most} GPUs with isolation {DYNAMIC_MIG}")
    return (*gpus, *placements)


class NodeGroup(msgspec.Struct, forbid_unknown_fields=True):
    """Each entry of `nodes` describes like nodes. A file can have 4 MiB and 20,000 nodes."""

    # The node's name, of up to 253 characters.
    name: str
    # The GPUs of each node.
    gpus: list[GpuGroup] = []
    # The number of such nodes, which are then named NAME-0, NAME-1 and so on.
    count: Count | None = None
    # The node's CPU, in any form that kubectl prints.
    cpu: str = "64"
    # Its RAM.
    memory: str = "512Gi"
    # The most pods that it runs.
    pods: Count = 256
    # Its labels. Values are read as text, so `gpu: on` stays `on`.
    labels: dict[str, str] = {}
    # `dra` offers the GPUs to ResourceClaims, with consumable capacity turned on.
    mode: str = "shares"
    # Whether it takes tickets. A simulated node never reboots, so it needs none.
    tickets: bool = False

    def __post_init__(self) -> None:
        self.mode = _choice("mode", self.mode, get_args(Mode))
        if len(self.name) + (len(f"-{self.count - 1}") if self.count else 0) > _LONGEST_NAME:
            raise ValueError(f"a node's name has at most {_LONGEST_NAME} characters")
        require("name", self.name, DNS_NAME, "lower-case letters, digits and dashes, such as t4")
        require_cpu_and_memory(self.cpu, self.memory)
        require_labels("a label's", self.labels)
        simulated_gpus(self.gpus)
        if self.mode == "dra" and any(each.isolation == DYNAMIC_MIG for each in self.gpus):
            raise ValueError(f"isolation {DYNAMIC_MIG} needs the mode shares, and not dra")

    def names(self) -> list[str]:
        if self.count is None:
            return [self.name]
        return [f"{self.name}-{index}" for index in range(self.count)]


class Fleet(msgspec.Struct, forbid_unknown_fields=True):
    nodes: list[NodeGroup]

    def __post_init__(self) -> None:
        if sum(1 if group.count is None else group.count for group in self.nodes) > MAX_NODES:
            raise ValueError(f"a fleet has at most {MAX_NODES} nodes")
        for name, times in Counter(name for name, _ in self.each_node()).most_common(1):
            if times > 1:
                raise ValueError(f"two nodes are named {name}")

    def each_node(self) -> Iterator[tuple[str, NodeGroup]]:
        return ((name, group) for group in self.nodes for name in group.names())


def _simulated_placements(gpu: Gpu) -> Iterator[Gpu]:
    """Raises ValueError if that GPU has no such profiles."""
    if gpu.vendor != "nvidia" or not re.search(r"(?<![a-z0-9])[ah]100(?![0-9])", gpu.model.lower()):
        raise ValueError(
            f"isolation dynamic-mig needs an NVIDIA A100 or H100, "
            f"but the vendor is {gpu.vendor} and the model is {gpu.model[:80]!r}"
        )
    if gpu.memory_mib < _LEAST_MIB:
        raise ValueError(
            f"memoryMiB is {gpu.memory_mib}; with dynamic-mig, write that of the whole GPU, "
            "such as 81920"
        )
    # nvidia-smi shows a little less than the size on the box.
    nominal_mib = -(-gpu.memory_mib // 1024) * 1024
    for compute, width, starts in _PROFILES:
        memory = nominal_mib * width // _MEMORY_SLICES
        profile = f"{compute}g.{-(-memory // 1024)}gb"
        for start in starts:
            yield replace(
                gpu,
                id=placement_id(gpu.id, profile, start, width),
                parent=gpu.id,
                model=f"{gpu.model} MIG {profile}",
                memory_mib=memory - _RESERVED_MIB[width],
                max_containers=1,
                isolation="mig",
                compute_percent=100 * compute // _COMPUTE_SLICES,
            )
