"""What gpuslice selftest last found on a node, which its GPUNode keeps."""

from collections.abc import Iterable

import msgspec

from gpuslice.gpus.selftest_check import Check, Outcome
from gpuslice.objects.pod import Object

ANNOTATION = "gpuslice.io/selftest"


class Result(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    node: str
    gpu: str = ""
    vendor: str = ""
    model: str = ""
    driver_version: str = ""
    enforcement: str = ""
    time: str
    outcome: Outcome
    checks: list[Check]

    @property
    def failures(self) -> list[str]:
        return [each.check for each in self.checks if each.outcome == "failed"]


class LastTest(msgspec.Struct, frozen=True, gc=False):
    """Of a whole node."""

    outcome: str = "not run"
    time: str = ""
    failures: tuple[str, ...] = ()

    @classmethod
    def of(cls, results: Iterable[Result]) -> "LastTest":
        worst = min(results, key=lambda each: each.outcome, default=None)
        return cls(worst.outcome, worst.time, tuple(worst.failures)) if worst else cls()


def stored_in(gpu_node: Object) -> list[Result]:
    try:
        return msgspec.json.decode(gpu_node.metadata.annotations[ANNOTATION], type=list[Result])
    except (KeyError, msgspec.DecodeError):
        return []
