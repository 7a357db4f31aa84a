"""The fleet as one namespace may see it, with the others only as sums."""

from collections.abc import Generator, Iterable, Iterator, Sequence

import msgspec
from msgspec.structs import replace

from gpuslice.allocations.overview import BORROWERS, GpuView, NodeView, Occupant
from gpuslice.gpus.readings import GpuReading, Readings
from gpuslice.scheduling.state.ledger import Ledger
from gpuslice.teams.guarantees import Use


def overview_for(
    namespace: str, nodes: Iterable[NodeView], ledger: Ledger
) -> Generator[None, None, list[msgspec.Raw]]:
    """Returns each node as JSON, since encoding a large fleet at once would hold up placement."""
    encoded = []
    for node in nodes:
        gpus = tuple(
            replace(gpu, tenants=tuple(_occupants(namespace, gpu, ledger))) for gpu in node.cards
        )
        encoded.append(msgspec.Raw(msgspec.json.encode(replace(node, cards=gpus))))
        yield
    return encoded


def readings_for(namespace: str, readings: Readings) -> Readings:
    def own_part(gpu: GpuReading) -> GpuReading:
        return replace(gpu, containers=[c for c in gpu.containers if c.namespace == namespace])

    return {
        node: {gpu: own_part(reading) for gpu, reading in gpus.items()}
        for node, gpus in readings.items()
    }


def _occupants(namespace: str, gpu: GpuView, ledger: Ledger) -> Iterator[Occupant]:
    yield from (each for each in gpu.tenants if each.namespace == namespace)
    others = [each for each in gpu.tenants if each.namespace != namespace]
    borrowers, staying = _split_off_borrowers(others, ledger)
    if staying:
        yield Occupant.sum_of(staying)
    if borrowers:
        # With a name of its own, gpuslice why can try each GPU without its borrowers.
        yield Occupant.sum_of(borrowers, BORROWERS, gpu.id)


def _split_off_borrowers(
    occupants: Sequence[Occupant], ledger: Ledger
) -> tuple[list[Occupant], list[Occupant]]:
    """Returns as many as the guarantees would let go, the largest first, and then the rest."""
    borrowers, staying, taken = list[Occupant](), list[Occupant](), dict[str, list[Use]]()
    for occupant in sorted(occupants, key=lambda each: -each.memory_mib):
        namespace, guarantee = occupant.namespace, ledger.guarantees.get(occupant.namespace)
        if guarantee is not None and not (occupant.is_claim or occupant.is_reserved):
            uses = [*taken.get(namespace, ()), Use(occupant.memory_mib, occupant.cores)]
            left = ledger.use_of(namespace).minus(*uses)
            if all(guarantee.can_spare(left, use) for use in uses):
                taken[namespace] = uses
                borrowers.append(occupant)
                continue
        staying.append(occupant)
    return borrowers, staying
