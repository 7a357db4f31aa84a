"""Each vendor's resource names, and what HAMi does differently for it."""

import msgspec


class Vendor(msgspec.Struct, frozen=True):
    name: str
    # Resources. The count is also that of the vendor's own device plugin.
    count: str
    memory: str
    percentage: str | None
    cores: str
    # HAMi's annotations: the GPUs that it gave a pod, and those that it has yet to hand over.
    record: str
    unfinished_record: str
    # Types to use, types to avoid, ids to use, ids to avoid.
    selectors: tuple[str, str, str, str]
    # HAMi reads cores above 100 as 100.
    caps_cores: bool = False
    # HAMi records compute units, and gives all of them to a container that states no cores.
    has_compute_units: bool = False
    # HAMi names these GPUs by ids that we do not have.
    has_foreign_ids: bool = False

    @property
    def shares(self) -> tuple[str, ...]:
        """Returns the resources that its own device plugin does not know."""
        return tuple(filter(None, (self.memory, self.percentage, self.cores)))


NVIDIA = Vendor(
    name="nvidia",
    count="nvidia.com/gpu",
    memory="nvidia.com/gpumem",
    percentage="nvidia.com/gpumem-percentage",
    cores="nvidia.com/gpucores",
    record="hami.io/vgpu-devices-allocated",
    unfinished_record="hami.io/vgpu-devices-to-allocate",
    selectors=(
        "nvidia.com/use-gputype",
        "nvidia.com/nouse-gputype",
        "nvidia.com/use-gpuuuid",
        "nvidia.com/nouse-gpuuuid",
    ),
    caps_cores=True,
)
AMD = Vendor(
    name="amd",
    count="amd.com/gpu",
    memory="amd.com/gpumem",
    percentage=None,
    cores="amd.com/gpucores",
    record="hami.io/amd-devices-allocated",
    unfinished_record="hami.io/amd-devices-to-allocate",
    selectors=(
        "amd.com/use-gputype",
        "amd.com/nouse-gputype",
        "amd.com/use-gpu-uuid",
        "amd.com/nouse-gpu-uuid",
    ),
    has_compute_units=True,
    has_foreign_ids=True,
)

VENDORS = {each.name: each for each in (NVIDIA, AMD)}
BY_RESOURCE = {key: each for each in VENDORS.values() for key in (each.count, *each.shares)}
BY_RECORD = {each.record: each for each in VENDORS.values()}
