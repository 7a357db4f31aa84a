"""Alibaba's 2023 GPU trace, as a fleet and as pods."""

import csv
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from gpuslice.errors import Failure
from gpuslice.model import names
from gpuslice.model.fleet import CardGroup, Fleet, NodeGroup

T = TypeVar("T")

# The trace counts thousandths of a card and gives no sizes. This makes each one 16 MiB.
CARD_MIB = 16_000


class TraceNode(msgspec.Struct):
    sn: str
    cpu_milli: int
    memory_mib: int
    gpu: int
    model: str


class TracePod(msgspec.Struct):
    name: str
    cpu_milli: int
    memory_mib: int
    num_gpu: int
    gpu_milli: int
    gpu_spec: str = ""


def read_rows(path: Path, kind: type[T]) -> list[T]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = csv.DictReader(file)
            try:
                return [msgspec.convert(row, kind, strict=False) for row in rows]
            except (msgspec.ValidationError, csv.Error, UnicodeError) as error:
                raise Failure(f"{path}, line {rows.line_num}: {error}") from None
    except OSError as error:
        raise Failure(f"cannot read {path}: {error.strerror}") from None


def fleet_of(nodes: Iterable[TraceNode]) -> Fleet:
    return Fleet(
        [
            NodeGroup(
                name=node.sn,
                cpu=f"{node.cpu_milli}m",
                memory=f"{node.memory_mib}Mi",
                gpus=[CardGroup("nvidia", node.model, CARD_MIB, node.gpu)],
            )
            for node in nodes
        ]
    )


def manifest_of(pod: TracePod) -> dict[str, Any]:
    annotations = {}
    if pod.num_gpu:
        annotations = {
            names.GPUS: str(pod.num_gpu),
            names.GPUMEM: f"{pod.gpu_milli / 10:g}%",
            names.GPUCORES: str(pod.gpu_milli // 10),
        }
        if pod.gpu_spec:
            annotations[names.MODEL] = pod.gpu_spec.replace("|", ",")
    requests = {"cpu": f"{pod.cpu_milli}m", "memory": f"{pod.memory_mib}Mi"}
    container = {"name": "app", "image": "trace", "resources": {"requests": requests}}
    return {
        "metadata": {"name": pod.name, "annotations": annotations},
        "spec": {"containers": [container]},
    }
