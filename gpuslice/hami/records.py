"""The format of HAMi's records. What counts of one is for records.record_of to say."""

import re

from gpuslice.gpus.allocation import Grant, UnreadableAllocation
from gpuslice.objects.pod import Container
from gpuslice.objects.resources import number_in
from gpuslice.objects.units import ALL_CORES, MAX_MEMORY_MIB
from gpuslice.objects.vendors import BY_RECORD

RECORDS = {vendor.name: key for key, vendor in BY_RECORD.items()}

# Id, type, MiB and cores. A MIG slice's id is its GPU's, with a suffix in brackets.
_DEVICE = re.compile(r"([^,\[]{1,128}+)(?:\[[^,]*\])?,[^,]*+,([0-9]{1,10}),([0-9]{1,10})(?:,.*)?")
# HAMi 2.5 writes this for a container with no GPU.
_NO_DEVICE = ",,0,0"


def entries_in(record: str) -> list[str]:
    return record.removesuffix(";").split(";")


def devices_in(entry: str) -> list[str]:
    return [device for device in entry.split(":") if device and device != _NO_DEVICE]


def grant_of(key: str, device: str, container: Container) -> Grant:
    if not (match := _DEVICE.fullmatch(device)):
        raise UnreadableAllocation(f"{key} is not in HAMi's format")
    vendor, cores = BY_RECORD[key], int(match[3])
    if vendor.has_compute_units and cores:
        # That figure is compute units. The percentage stands in the limit; without one it is all.
        cores = int(number_in(container.resources.limits.get(vendor.cores, ALL_CORES)))
    return Grant(match[1], min(max(int(match[2]), 1), MAX_MEMORY_MIB), min(cores, ALL_CORES))
