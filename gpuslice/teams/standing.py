"""What each namespace is guaranteed, is allowed, has allocated, and still wants."""

from collections.abc import Callable, Iterable, Sequence

import msgspec

from gpuslice.gpus.request import ContainerRequest, Request
from gpuslice.objects.pod import Pod
from gpuslice.objects.units import ALL_CORES, MILLION, WHOLE_GPU
from gpuslice.teams.guarantees import Guarantee, Use
from gpuslice.teams.quota import CORES, MEMORY, Limit


class Amounts(msgspec.Struct, rename="camel"):
    """None: not stated."""

    memory_mib: int | None = msgspec.field(name="memoryMiB", default=None)
    cores: int | None = None


class Demand(msgspec.Struct, rename="camel"):
    pods: int = 0
    memory_mib: int = msgspec.field(name="memoryMiB", default=0)
    # Memory that is asked for in percent or in whole GPUs, whose MiB depend on the GPU.
    memory_gpus: float = 0
    cores: int = 0
    # Not among the pods above, since their requests cannot be read.
    unclear_pods: int = 0

    @classmethod
    def of(cls, pod: Pod, request: Request) -> "Demand":
        def peak(amount: Callable[[ContainerRequest], int]) -> int:
            return pod.peak({each.name: each.gpus * amount(each) for each in request.containers})

        parts = peak(lambda each: each.memory.millionths) / MILLION
        return cls(1, peak(lambda each: each.memory.mib), parts, peak(_cores_of))

    @classmethod
    def total(cls, demands: Iterable["Demand"]) -> "Demand":
        found = cls(*map(sum, zip(*map(msgspec.structs.astuple, demands), strict=True)))
        found.memory_gpus = round(found.memory_gpus * MILLION) / MILLION
        return found


class OtherLimit(msgspec.Struct):
    """On one vendor's GPUs, on the pods of a scope, or on the number of shares."""

    quota: str
    key: str
    most: int
    scoped: bool


class Team(msgspec.Struct, rename="camel"):
    namespace: str
    guarantee: Amounts
    ceiling: Amounts
    allocated: Amounts
    borrowed: Amounts
    # None if the user may not list its pods.
    pending: Demand | None
    other_limits: list[OtherLimit]
    # Why its guarantee does not count.
    problem: str

    @classmethod
    def of(
        cls,
        namespace: str,
        guarantee: Guarantee | None,
        limits: Sequence[Limit],
        use: Use,
        pending: Demand | None,
        problem: str = "",
    ) -> "Team":
        ceilings = (ceiling_of(limits, amount) for amount in (MEMORY, CORES))
        others = (each for each in limits if not is_ceiling(each))
        return cls(
            namespace,
            Amounts(*guarantee or ()),
            Amounts(*(each.most if each else None for each in ceilings)),
            Amounts(*use),
            Amounts(*guarantee.borrowed(use)) if guarantee else Amounts(),
            pending,
            [OtherLimit(each.quota, each.key, each.most, bool(each.scopes)) for each in others],
            problem,
        )


def is_ceiling(limit: Limit) -> bool:
    """Whether it caps the memory or the cores of all the namespace's shares."""
    return limit.amount in (MEMORY, CORES) and not (limit.vendor or limit.scopes)


def ceiling_of(limits: Iterable[Limit], amount: int) -> Limit | None:
    ceilings = (each for each in limits if each.amount == amount and is_ceiling(each))
    return min(ceilings, key=lambda each: each.most, default=None)


def _cores_of(container: ContainerRequest) -> int:
    if container.cores is None:
        return ALL_CORES * (container.memory == WHOLE_GPU)
    return container.cores
