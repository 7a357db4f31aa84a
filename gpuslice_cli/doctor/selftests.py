"""What gpuslice selftest last found."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from gpuslice.gpus.selftest import LastTest, Result, stored_in
from gpuslice.objects.pod import Object
from gpuslice.objects.words import counted
from gpuslice_cli.doctor.findings import Finding, finding


def selftest_findings(gpu_node: Object) -> Iterator[Finding]:
    for result in stored_in(gpu_node):
        if failed := ", ".join(result.failures):
            problem = f"the last self-test failed on {result.model}: {failed}"
            yield finding("selftest", problem, f"node/{gpu_node.metadata.name}")


def outcomes_of(last: Mapping[str, Sequence[Result]]) -> dict[str, str]:
    """By node."""
    return {node: LastTest.of(results).outcome for node, results in last.items()}


def summary_of(outcomes: Mapping[str, str]) -> str:
    counts = sorted(Counter(outcomes.values()).items())
    told = ", ".join(f"{outcome} on {counted(count, 'node')}" for outcome, count in counts)
    return told and f"gpuslice selftest: {told}"
