"""The result for a GPU, and the last ones of a node, which its GPUNode keeps."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

import msgspec

from gpuslice.gpus.inventory import Gpu
from gpuslice.gpus.selftest import ANNOTATION, Result, stored_in
from gpuslice.gpus.selftest_check import Check, Outcome
from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.kube.watch import list_all
from gpuslice.objects.pod import Object


def result_of(node: str, gpu: Gpu | None, checks: Sequence[Check]) -> Result:
    """It has passed if the pods ran and no check failed."""
    failed = any(each.outcome == "failed" for each in checks)
    outcome: Outcome = "failed" if failed else checks[0].outcome
    time = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    result = Result(node=node, time=time, outcome=outcome, checks=list(checks))
    if not gpu:
        return result
    fields = {
        key: getattr(gpu, key) for key in ("vendor", "model", "driver_version", "enforcement")
    }
    return msgspec.structs.replace(result, gpu=gpu.id, **fields)


async def last_results(api: Api) -> dict[str, list[Result]]:
    """Returns them by node. The list is empty for one that was never tested."""
    gpu_nodes = await list_all(api, paths.GPU_NODES, Object)
    return {each.metadata.name: stored_in(each) for each in gpu_nodes}


async def store(api: Api, node: str, results: Iterable[Result], vendors: set[str]) -> None:
    """A test that could not run leaves the last result of that vendor's GPUs in place."""
    path = paths.named(paths.GPU_NODES, node)
    new = {each.vendor: each for each in results if each.outcome != "skipped"}
    if new and (gpu_node := await api.find(path, Object)):
        kept = {each.vendor: each for each in stored_in(gpu_node) if each.vendor in vendors}
        text = msgspec.json.encode(list((kept | new).values())).decode()
        await api.patch(path, {"metadata": {"annotations": {ANNOTATION: text}}})
