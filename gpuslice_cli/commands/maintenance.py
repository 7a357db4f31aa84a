"""gpuslice cordon, drain and uncordon"""

import asyncio
import secrets
from collections.abc import Sequence
from typing import Annotated

import typer

from gpuslice.kube.client import Api
from gpuslice.requests.maintenance import ALL
from gpuslice.runtime.errors import Failure
from gpuslice.runtime.options import parse_seconds
from gpuslice_cli import kubectl
from gpuslice_cli.completion import node_names
from gpuslice_cli.fleet.cordons import cordon_gpus, gpus_named, uncordon_gpus
from gpuslice_cli.fleet.draining import Drain
from gpuslice_cli.terminal import say

Node = Annotated[str, typer.Argument(metavar="NODE", autocompletion=node_names)]
GpuNames = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[GPU]...", help="Ids, their beginnings, or PCI addresses. Default: all."
    ),
]


def cordon(
    node: Node,
    cards: GpuNames = None,
    kubeconfig: kubectl.Kubeconfig = None,
    context: kubectl.Context = None,
) -> None:
    """Close a node's GPUs to new pods. Those that they have keep running."""

    async def close(api: Api, _: str) -> int:
        named = await gpus_named(api, node, cards)
        await cordon_gpus(api, node, named)
        say(f"{_subject(node, named)} cordoned")
        return 0

    kubectl.with_cluster(kubeconfig, context, close)


def uncordon(
    node: Node,
    cards: GpuNames = None,
    kubeconfig: kubectl.Kubeconfig = None,
    context: kubectl.Context = None,
) -> None:
    """Open them again. After a drain, the agent takes the driver again."""

    async def open_again(api: Api, _: str) -> int:
        named = await gpus_named(api, node, cards)
        await uncordon_gpus(api, node, named)
        say(f"{_subject(node, named)} uncordoned")
        return 0

    kubectl.with_cluster(kubeconfig, context, open_again)


def drain(
    node: Node,
    cards: GpuNames = None,
    evicts: Annotated[
        bool, typer.Option("--evict", help="Evict the pods, within their disruption budgets.")
    ] = False,
    timeout: Annotated[
        float | None, typer.Option(parser=parse_seconds, metavar="SECONDS", help="Default: none.")
    ] = None,
    kubeconfig: kubectl.Kubeconfig = None,
    context: kubectl.Context = None,
) -> None:
    """Cordon, and wait until the GPUs are empty. For a node, until the driver can be unloaded."""

    async def empty(api: Api, _: str) -> int:
        named = await gpus_named(api, node, cards)
        token = "" if cards else secrets.token_hex(4)
        draining = Drain(api, node, named, await cordon_gpus(api, node, named, token), evicts)
        say(f"{_subject(node, named)} cordoned")
        try:
            async with asyncio.timeout(timeout):
                await draining.finish()
        except TimeoutError:
            raise Failure(f"still {draining.state}. The GPUs stay cordoned") from None
        say(f"{_subject(node, named)} drained" + ": the driver can be unloaded" * bool(token))
        return 0

    kubectl.with_cluster(kubeconfig, context, empty)


def _subject(node: str, named: Sequence[str]) -> str:
    return f"{node}: all GPUs" if ALL in named else f"{node}: {', '.join(named)}"
