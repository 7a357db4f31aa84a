"""gpuslice demo"""

import contextlib
import os
import shlex
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

from gpuslice.allocations.claims import ResourceClaim
from gpuslice.gpus.inventory import GPUNode
from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.kube.watch import list_all
from gpuslice.objects.pod_details import PodDetails
from gpuslice.runtime.program import run
from gpuslice.runtime.yamlfile import read_yaml
from gpuslice.simulation.fleet import Fleet
from gpuslice_cli.commands.local import BinDir
from gpuslice_cli.gpu_bars import draw_gpus
from gpuslice_cli.localcluster import manifests
from gpuslice_cli.localcluster.cluster import LocalCluster, local_cluster
from gpuslice_cli.terminal import console, indented, steps

_PODS = paths.namespaced("default", "pods")
_WITH_PODS = ("Pod", "Deployment")


def demo(
    exit_after: Annotated[
        bool, typer.Option("--exit", help="Stop the cluster once the result is shown.")
    ] = False,
    bin_dir: BinDir = None,
) -> None:
    """Share simulated GPUs between example pods, through a real kube-scheduler."""

    async def show() -> None:
        fleet = read_yaml(manifests.DEPLOY / "demo-fleet.yaml", Fleet)
        async with contextlib.AsyncExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gpuslice-")))
            with steps() as progress:
                starting = local_cluster(
                    fleet, folder, bin_dir, progress, with_prometheus=not exit_after
                )
                cluster = await stack.enter_async_context(starting)
                progress("Creating the pods of deploy/examples")
                await _run_examples(cluster)
            await _report(cluster.api)
            if not exit_after:
                _invite(cluster)
                await cluster.supervise()

    run(show(), stopped_status=130 if exit_after else 0)


async def _run_examples(cluster: LocalCluster) -> None:
    examples = manifests.load_folder("examples")
    await manifests.create(cluster.api, examples, "default")
    expected = sum(
        each["spec"].get("replicas", 1) for each in examples if each["kind"] in _WITH_PODS
    )

    async def all_decided() -> bool:
        pods = await list_all(cluster.api, _PODS, PodDetails)
        return sum(pod.status.phase == "Running" or bool(pod.refusal) for pod in pods) == expected

    await cluster.processes["kube-scheduler"].until(all_decided)


async def _report(api: Api) -> None:
    out = console()
    gpu_nodes = await list_all(api, paths.GPU_NODES, GPUNode)
    pods = await list_all(api, _PODS, PodDetails)
    for line in draw_gpus(gpu_nodes, pods, await list_all(api, paths.CLAIMS, ResourceClaim)):
        out.print(line)
    for pod in pods:
        if pod.refusal:
            out.print(Text.assemble("\n", (pod.metadata.name, "bold"), " does not fit, and waits:"))
            out.print(indented(pod.refusal, out.width))


def _invite(cluster: LocalCluster) -> None:
    lines = [f"export KUBECONFIG={shlex.quote(str(cluster.kubeconfig))}"]
    folders = [Path(sys.argv[0]).absolute().parent]
    if kubectl := cluster.programs.get("kubectl"):
        folders.append(Path(kubectl).parent)
    lines.append(f'export PATH={shlex.quote(os.pathsep.join(map(str, folders)))}:"$PATH"')
    lines += [
        "kubectl gpuslice nodes",
        "kubectl gpuslice why too-big",
        "kubectl gpuslice top",
        "kubectl gpuslice report --since 10m",
        "kubectl gpuslice advise --min-history 1m",
        "kubectl scale deployment notebook --replicas 8 && kubectl gpuslice pods",
    ]
    print(f"\nThe fleet's web page is at {cluster.page_url}/")
    print("The cluster stays up until you press Ctrl-C. In another terminal, try:\n")
    print(*(f"  {line}" for line in lines), sep="\n", flush=True)
