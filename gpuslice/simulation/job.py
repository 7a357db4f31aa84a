"""What gpuslice simulate asks of the extender's package, which runs as a process of its own."""

from typing import Literal

import msgspec

from gpuslice.objects import names

Mode = Literal["fill", "departures", "timeline"]
BASELINES = ("best-fit", "fgd")
POLICIES = (*names.POLICIES, *BASELINES)


class SimulationConfig(msgspec.Struct, frozen=True):
    nodes: str
    pods: str
    load: float
    seed: int
    policies: list[str]
    mode: Mode
    as_json: bool
    placements: str
    plot: str
