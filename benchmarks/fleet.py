"""A fleet of H100 nodes, and a seeded mix of pods for it."""

import contextlib
import random
import re
import tempfile
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from msgspec.structs import replace

from gpuslice.kube.client import Api
from gpuslice.objects import names
from gpuslice.simulation.fleet import Fleet, GpuGroup, NodeGroup
from gpuslice_cli.localcluster.cluster import LocalCluster, local_cluster
from gpuslice_cli.localcluster.processes import Process
from nodeagent.simulation.kubelets import NEVER_START

GPU_MIB = 80_000
GPUS = 8
NOW = {"gracePeriodSeconds": 0}
WEBHOOK = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/gpuslice"
PRIORITY_CLASSES = "/apis/scheduling.k8s.io/v1/priorityclasses"

ExtenderOptions = Annotated[
    list[str] | None, typer.Argument(metavar="-- OPTION", help="For the extender.")
]


def group(nodes: int) -> NodeGroup:
    gpus = [GpuGroup("nvidia", "H100", GPU_MIB, GPUS)]
    return NodeGroup("fleet", gpus, count=nodes, cpu="192", memory="2Ti")


@contextlib.asynccontextmanager
async def cluster_of(
    nodes: int, options: Sequence[str] = (), nodes_a_rack: int = 0
) -> AsyncIterator[LocalCluster]:
    groups = [
        replace(
            group(min(nodes_a_rack, nodes - first)),
            name=f"rack-{first}",
            labels={names.TOPOLOGY[-1]: f"rack-{first}"},
        )
        for first in (range(0, nodes, nodes_a_rack) if nodes_a_rack else ())
    ]
    with tempfile.TemporaryDirectory(prefix="gpuslice-") as folder:
        starting = local_cluster(
            Fleet(groups or [group(nodes)]), Path(folder), extender_options=options
        )
        async with starting as cluster:
            yield cluster


async def add_priority_class(api: Api, value: int) -> None:
    content = {"metadata": {"name": f"priority-{value}"}, "value": value}
    await api.call("POST", PRIORITY_CLASSES, content)


def megabytes(process: Process, field: str) -> float:
    (kib,) = re.findall(rf"{field}:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return int(kib) * 1024 / 1e6


def share(chance: random.Random) -> tuple[int, int]:
    """Memory and cores."""
    return chance.choice([2000, 4000, 8000, 10000, 16000, 24000]), chance.choice([0, 10, 20, 30])


def pod(name: str, chance: random.Random, asks: tuple[int, int] | None = None) -> dict[str, Any]:
    """It never starts, so that no simulated kubelet adds to the load."""
    annotations = {NEVER_START: ""}
    if asks:
        annotations |= {names.GPUMEM: str(asks[0]), names.GPUCORES: str(asks[1])}
    requests = {"cpu": chance.choice("124"), "memory": chance.choice(["4Gi", "8Gi", "16Gi"])}
    container = {"name": "app", "image": "benchmark", "resources": {"requests": requests}}
    return {
        "metadata": {"name": name, "annotations": annotations},
        "spec": {"containers": [container]},
    }
