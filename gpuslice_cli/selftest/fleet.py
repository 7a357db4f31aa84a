"""Tests the nodes, some at a time."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence

from gpuslice.allocations.overview import NodeView
from gpuslice.gpus.selftest import Result
from gpuslice.gpus.selftest_check import Check
from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError
from gpuslice.runtime.errors import Failure
from gpuslice_cli.fleet.source import Source
from gpuslice_cli.selftest.choice import choices_on
from gpuslice_cli.selftest.manifests import LABELS, Options
from gpuslice_cli.selftest.results import result_of, store
from gpuslice_cli.selftest.trial import Trial
from gpuslice_cli.tables import remark

_AT_ONCE = 32


def must_know(named: Sequence[str], known: Sequence[str]) -> None:
    if unknown := sorted(set(named) - set(known)):
        raise Failure(f"there is no GPU node {unknown[0]!r}; kubectl get gpunodes lists them")


async def try_nodes(
    api: Api, named: Sequence[str], options: Options, tell: Callable[[Result], None]
) -> None:
    """With no names, it tries all nodes that have a GPU."""
    source = Source(api)
    views = {each.name: each for each in await source.nodes()}
    must_know(named, list(views))
    wanted = list(dict.fromkeys(named)) or sorted(name for name in views if views[name].gpus)
    if not wanted:
        raise Failure("no node offers a GPU; gpuslice doctor says why")
    await _remove_leftovers(api, options.namespace)

    async def try_node(name: str) -> None:
        node = views.get(name, NodeView(name))
        results = []
        for choice in choices_on(node):
            trial = Trial(source, node, choice, options)
            checks = await trial.run() if choice.shares else choice.skipped
            results.append(result_of(name, choice.gpu, checks))
        if not results:
            detail = f"the node offers no GPU: {node.problem}".removesuffix(": ")
            check = Check("start", "skipped", detail, "Run gpuslice doctor.")
            results.append(result_of(name, None, [check]))
        for each in results:
            tell(each)
        try:
            await store(api, name, results, {gpu.vendor for gpu in node.gpus})
        except ApiError as error:
            remark(f"The result for {name} was not kept: {error}")

    for at in range(0, len(wanted), _AT_ONCE):
        if at:
            # Pods have come and gone meanwhile.
            views = {each.name: each for each in await source.nodes()}
        # Each removes its pods undisturbed, even after Ctrl-C or another's error.
        some = map(try_node, wanted[at : at + _AT_ONCE])
        for error in filter(None, await asyncio.gather(*some, return_exceptions=True)):
            raise error


async def _remove_leftovers(api: Api, namespace: str) -> None:
    """Cleans up after a run that was killed. Its pods have failed at their deadline."""
    labels = ",".join(f"{key}={value}" for key, value in LABELS.items())
    query = {"labelSelector": labels, "fieldSelector": "status.phase=Failed"}
    with contextlib.suppress(ApiError):
        await api.call("DELETE", paths.namespaced(namespace, "pods"), query=query)
