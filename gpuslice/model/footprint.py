"""CPU and RAM, counted as kube-scheduler counts them."""

import functools
import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from gpuslice.model.pod import Pod, Quantity
from gpuslice.model.units import MIB

_QUANTITY = re.compile(r"\+?([0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE]([+-]?[0-9]{1,2})|([a-zA-Z]{0,2}))")
_SCALES = {"n": 1e-9, "u": 1e-6, "m": 1e-3, "": 1.0}
_SCALES |= {letter: 1000.0**power for power, letter in enumerate("kMGTPE", start=1)}
_SCALES |= {f"{letter}i": 1024.0**power for power, letter in enumerate("KMGTPE", start=1)}
_MOST = 1 << 30


class Footprint(NamedTuple):
    cpu_milli: int = 0
    ram_mib: int = 0


NOTHING = Footprint()


def number_in(quantity: Quantity) -> float:
    """0 for what the API server would not have accepted."""
    if not (match := _QUANTITY.fullmatch(str(quantity))):
        return 0
    return float(f"{match[1]}e{match[2] or 0}") * _SCALES.get(match[3] or "", 0)


@functools.lru_cache(4096)
def _amount(quantity: Quantity, unit: float) -> int:
    return math.ceil(round(min(number_in(quantity) / unit, _MOST), 6))


def footprint_in(amounts: Mapping[str, Quantity]) -> Footprint:
    return Footprint(_amount(amounts.get("cpu", 0), 1e-3), _amount(amounts.get("memory", 0), MIB))


def footprint_of(pod: Pod) -> Footprint:
    spec = pod.spec
    asked = {each.name: footprint_in(each.resources.requests) for each in pod.all_containers}
    cpu = ram = 0
    for phase in pod.phases() if spec.init_containers else [asked]:
        cpu = max(cpu, sum(asked[name].cpu_milli for name in phase))
        ram = max(ram, sum(asked[name].ram_mib for name in phase))
    stated = footprint_in(spec.resources.requests) if spec.resources else NOTHING
    overhead = footprint_in(spec.overhead) if spec.overhead else NOTHING
    return Footprint(
        (stated.cpu_milli or cpu) + overhead.cpu_milli, (stated.ram_mib or ram) + overhead.ram_mib
    )
