"""gpuslice resize"""

from typing import Annotated

import typer

from gpuslice.gpus.allocation import read_allocation
from gpuslice.kube.client import Api
from gpuslice.objects import names
from gpuslice.objects.pod import Pod
from gpuslice.objects.words import mib
from gpuslice.runtime.errors import Failure
from gpuslice_cli import kubectl
from gpuslice_cli.fleet.resizing import ask_for, await_resize
from gpuslice_cli.fleet.source import find_pod
from gpuslice_cli.tables import remark
from gpuslice_cli.terminal import say


def resize(
    name: kubectl.PodName,
    gpumem: Annotated[
        str, typer.Option(metavar="SIZE", help="The new share, such as 8Gi, 8000 or 50%.")
    ] = "",
    gpumem_limit: Annotated[str, typer.Option(metavar="SIZE", help="How far it may burst.")] = "",
    gpucores: Annotated[
        str, typer.Option(metavar="PERCENT", help="The new cores, such as 30.")
    ] = "",
    container: Annotated[
        str, typer.Option("--container", "-c", help="The container. Default: the main one.")
    ] = "",
    timeout: kubectl.Timeout = None,
    namespace: kubectl.Namespace = "",
    output: kubectl.Output = kubectl.Format.TEXT,
    kubeconfig: kubectl.Kubeconfig = None,
    context: kubectl.Context = None,
) -> None:
    """Change a running pod's share with no restart, and wait until that is done."""
    written = {names.GPUMEM: gpumem, names.GPUMEM_LIMIT: gpumem_limit, names.GPUCORES: gpucores}
    if not (amounts := {key: text.strip() for key, text in written.items() if text.strip()}):
        raise typer.BadParameter("give --gpumem, --gpumem-limit or --gpucores")

    async def change(api: Api, current: str) -> None:
        pod: Pod = await find_pod(api, name, namespace or current)
        try:
            pod = await ask_for(api, pod, {container.strip(): amounts})
            pod = await await_resize(api, pod, timeout, remark)
        except Failure as cause:
            raise Failure(f"{pod.full_name}: {cause}") from None
        allocation = read_allocation(pod)
        containers = allocation.containers if allocation else {}
        if output is kubectl.Format.JSON:
            about = {"namespace": pod.metadata.namespace, "name": pod.metadata.name}
            kubectl.print_json(about | {"containers": containers})
            return
        for own, grants in containers.items():
            first = grants[0]
            limit = f", up to {mib(first.limit_mib)}," if first.limit_mib else ""
            say(
                f"{pod.full_name}: {own} has {mib(first.memory_mib)}{limit} and {first.cores} cores"
            )

    kubectl.with_cluster(kubeconfig, context, change)
