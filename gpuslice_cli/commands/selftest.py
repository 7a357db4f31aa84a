"""gpuslice selftest"""

from collections import Counter
from typing import Annotated

import typer
from rich.text import Text

from gpuslice.gpus.selftest import Result
from gpuslice.kube.client import Api
from gpuslice.objects.words import counted
from gpuslice_cli import kubectl
from gpuslice_cli.selftest.fleet import must_know, try_nodes
from gpuslice_cli.selftest.manifests import Options
from gpuslice_cli.selftest.results import last_results
from gpuslice_cli.tables import remark
from gpuslice_cli.terminal import console, indented, printable

_MARKS = {"passed": ("✓", "green"), "failed": ("✗", "red"), "skipped": ("-", "yellow")}
_FAILED, _NOT_RUN = 1, 3


@kubectl.command
async def selftest(
    api: Api,
    nodes: kubectl.Nodes = None,
    last: Annotated[bool, typer.Option("--last", help="Show the last results only.")] = False,
    image: Annotated[
        str, typer.Option(help="Any image with python3.", show_default="the agent's")
    ] = "",
    rocm_dir: Annotated[
        str | None,
        typer.Option(help="The node's folder with ROCm.", show_default="/opt, with no --image"),
    ] = None,
    seconds: Annotated[float, typer.Option(min=6, max=30, help="How long the pods work.")] = 10,
    timeout: Annotated[float, typer.Option(min=1, max=3600, help="Seconds for each step.")] = 120,
    namespace: kubectl.Namespace = "",
    output: kubectl.Output = kubectl.Format.TEXT,
) -> int:
    """Share a GPU of each node between two pods, and check their limits. Exits 1 on a failure.

    One pod asks for 1536 MiB and 30 cores, and the other for 2048 MiB and 70. The check start
    passes if both can use the GPU, and limit if each sees its limit as the GPU's size. The check
    allocation passes if each can fill its limit, less its context and 256 MiB. The checks refusal,
    pools and graphs pass if each kind of memory is refused within 256 MiB past the limit. The check
    measurement passes if the agent sees what was allocated, and compute if the work is divided 30
    to 70, give or take 5 points.

    The exit status is 3 if a GPU could not be tested. The last result is stored in the annotation
    gpuslice.io/selftest of the GPUNode. Everything that the test creates has the label
    app.kubernetes.io/name=gpuslice-selftest, and its pods end by themselves if the command is
    killed.
    """
    results: list[Result] = []

    def tell(result: Result) -> None:
        results.append(result)
        if output is kubectl.Format.TEXT:
            _show(result)

    untested = []
    if last:
        stored = await last_results(api)
        must_know(nodes or (), list(stored))
        untested = [node for node in nodes or stored if not stored[node]]
        for node in dict.fromkeys(nodes or stored):
            for each in stored[node]:
                tell(each)
    else:
        rocm = ("" if image else "/opt") if rocm_dir is None else rocm_dir
        options = Options(namespace, image.strip(), rocm, seconds, timeout)
        remark(f"Starting two pods for each node in the namespace {namespace}")
        await try_nodes(api, nodes or (), options, tell)
    outcomes = Counter(each.outcome for each in results)
    if output is kubectl.Format.JSON:
        kubectl.print_json({"results": sorted(results, key=lambda each: each.node)})
    elif outcomes:
        console().print(", ".join(f"{count} {name}" for name, count in outcomes.items()))
    remark(f"{counted(len(untested), 'node')} never tested" if untested else "")
    if outcomes["failed"]:
        return _FAILED
    return _NOT_RUN if outcomes["skipped"] or not results or (nodes and untested) else 0


def _show(result: Result) -> None:
    out = console()
    driver = result.driver_version and f"driver {result.driver_version}"
    about = ", ".join(filter(None, (result.model, result.gpu, driver, result.time)))
    out.print(
        Text.assemble((printable(result.node), "bold"), "  ", printable(about)), soft_wrap=True
    )
    for each in result.checks:
        line = f" {each.check:12} {each.detail}"
        out.print(Text.assemble("  ", _MARKS[each.outcome], printable(line)), soft_wrap=True)
        if each.remedy:
            out.print(indented(f"Fix: {each.remedy}", out.width), style="green", soft_wrap=True)
    out.print()
