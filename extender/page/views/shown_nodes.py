"""A node's view with all that the page says of it, its GPUs and their pods."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import msgspec
from msgspec.structs import asdict, replace

from extender.page.views.query import Query, natural
from extender.page.views.summaries import CONCERNS, NodeSummary
from gpuslice.allocations.overview import GpuView, NodeView, Occupant
from gpuslice.explain.quotas import Bounds
from gpuslice.gpus.readings import ContainerReading
from gpuslice.gpus.selftest import LastTest
from gpuslice.scheduling.placer import Placer


class Mark(msgspec.Struct, frozen=True):
    text: str
    level: Literal["soft", "warn", "bad"]


class ShownOccupant(Occupant, frozen=True, kw_only=True):
    # Whether the filters and the search let it through. The others still fill the GPU's bar.
    matches: bool
    # Those that use a claim.
    pods: Sequence[str]
    marks: Sequence[Mark]


class ShownGpu(GpuView, frozen=True, kw_only=True):
    state: str
    free_mib: int = msgspec.field(name="freeMiB")
    fits_mib: int = msgspec.field(name="fitsMiB")


class ShownNode(NodeView, frozen=True, kw_only=True):
    # With no default, so that it is written also for a node that has none.
    gpus: tuple[GpuView, ...] = msgspec.field(name="cards")
    # How many GPUs it has of each, also those that the view leaves out.
    models: dict[str, int]
    selftest: LastTest


class NodeShower(NamedTuple):
    placer: Placer
    query: Query
    bounds: Bounds

    def show(self, node: NodeView, summary: NodeSummary, selftest: LastTest) -> ShownNode:
        reading, models = summary.reading, Counter(gpu.gpu.model for gpu in summary.gpus)
        gpus = (
            self._gpu(node, gpu, reading[gpu.id].containers if gpu.id in reading else ())
            for gpu in node.with_use(reading).gpus
        )
        return ShownNode(
            **asdict(replace(node, gpus=tuple(gpus))), models=models, selftest=selftest
        )

    def _gpu(self, node: NodeView, gpu: GpuView, read: Sequence[ContainerReading]) -> ShownGpu:
        ordered = sorted(gpu.occupants, key=lambda each: natural(f"{each.namespace}/{each.name}"))
        hidden = list(filter(self._is_hidden, ordered))
        occupants = [
            self._occupant(node.name, gpu, each, read)
            for each in ordered
            if not self._is_hidden(each)
        ]
        if hidden:
            total = asdict(Occupant.sum_of(hidden))
            occupants.append(ShownOccupant(**total, matches=False, pods=(), marks=()))
        return ShownGpu(
            **asdict(replace(gpu, occupants=tuple(occupants))),
            state=node.why_closed(gpu),
            free_mib=gpu.room.memory_mib,
            fits_mib=self.bounds.largest_on(node, gpu)[0],
        )

    def _is_hidden(self, occupant: Occupant) -> bool:
        return self.query.hides_others and occupant.namespace != self.query.namespace

    def _occupant(
        self, node: str, gpu: GpuView, occupant: Occupant, read: Sequence[ContainerReading]
    ) -> ShownOccupant:
        namespace, name = occupant.namespace, occupant.name
        own = [each for each in read if each.holder == (namespace, name, occupant.is_claim)]
        concern = CONCERNS.get(self.query.show)
        pods = self._pods_of(node, occupant) if occupant.is_claim else []
        found_by = node, gpu.id, gpu.model, *(f"{namespace}/{each}" for each in pods)
        marks = [*self._marks_of_record(node, occupant), *_marks_of_use(occupant, own)]
        return ShownOccupant(
            **asdict(occupant),
            matches=self.query.shows(namespace, name, *found_by)
            and (not concern or any(map(concern, own))),
            pods=pods,
            marks=list(dict.fromkeys(marks)),
        )

    def _pods_of(self, node: str, claimed: Occupant) -> list[str]:
        claims = self.placer.ledger.claims.get(node, {}).values()
        pods = (
            pod
            for claim in claims
            if (claim.metadata.namespace, claim.metadata.name) == (claimed.namespace, claimed.name)
            for pod in claim.pod_names
        )
        return sorted(pods, key=natural)

    def _marks_of_record(self, node: str, occupant: Occupant) -> Iterator[Mark]:
        if occupant.is_claim:
            yield Mark("claim", "soft")
            return
        if occupant.spare_mib:
            yield Mark("spare", "soft")
        placer = self.placer
        for uid in placer.ledger.assignments_on(node):
            pod = placer.name_of(uid)
            if pod and (pod.name, pod.namespace) == (occupant.name, occupant.namespace):
                if uid in placer.records.by_uid or occupant.is_reserved:
                    yield Mark("reserved", "warn")
                if uid in placer.resizes.by_uid:
                    yield Mark("resize pending", "warn")
                if uid in placer.allocated_pods.leaving:
                    yield Mark("terminating", "soft")


def _marks_of_use(occupant: Occupant, read: Sequence[ContainerReading]) -> Iterator[Mark]:
    for each in read:
        subject = f"{each.pod if occupant.is_claim else each.container} " if len(read) > 1 else ""
        if each.is_over_limit:
            yield Mark(f"{subject}is over its limit" if subject else "over its limit", "bad")
        elif each.is_bursting:
            yield Mark(f"{subject}bursts", "warn")
        if each.uses_little:
            yield Mark(f"{subject}uses little", "soft")
        if each.is_idle:
            pod = f"{each.pod} " if occupant.is_claim else ""
            yield Mark(
                pod + each.idleness_in_words(), "warn" if each.idle_timeout_seconds else "soft"
            )
