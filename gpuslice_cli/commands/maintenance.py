"""gpuslice cordon, drain and uncordon"""

import asyncio
import secrets
from collections.abc import Sequence
from typing import Annotated

import typer

from gpuslice.kube.client import Api
from gpuslice.requests.maintenance import ALL
from gpuslice.runtime.errors import Failure
from gpuslice_cli import kubectl
from gpuslice_cli.fleet.cordons import Drain, cordon_gpus, gpus_named, uncordon_gpus
from gpuslice_cli.terminal import say

GpuNames = Annotated[
    list[str] | None,
    typer.Argument(metavar="GPU", help="Ids, their beginnings, or PCI addresses. Default: all."),
]


@kubectl.command
async def cordon(api: Api, node: kubectl.Node, gpus: GpuNames = None) -> None:
    """Close a node's GPUs to new pods. Those that they have keep running."""
    named = await gpus_named(api, node, gpus)
    await cordon_gpus(api, node, named)
    say(f"{_subject(node, named)} cordoned")


@kubectl.command
async def uncordon(api: Api, node: kubectl.Node, gpus: GpuNames = None) -> None:
    """Open a node's GPUs to new pods again. After a drain, the agent takes the driver again."""
    named = await gpus_named(api, node, gpus)
    await uncordon_gpus(api, node, named)
    say(f"{_subject(node, named)} uncordoned")


@kubectl.command
async def drain(
    api: Api,
    node: kubectl.Node,
    gpus: GpuNames = None,
    evicts: Annotated[
        bool, typer.Option("--evict", help="Evict the pods, within their disruption budgets.")
    ] = False,
    timeout: kubectl.Timeout = None,
) -> None:
    """Cordon, and wait until the GPUs are empty. For a node, until the driver can be unloaded."""
    named = await gpus_named(api, node, gpus)
    token = "" if gpus else secrets.token_hex(4)
    draining = Drain(api, node, named, await cordon_gpus(api, node, named, token), evicts)
    say(f"{_subject(node, named)} cordoned")
    try:
        async with asyncio.timeout(timeout):
            await draining.finish()
    except TimeoutError:
        raise Failure(f"still {draining.state}. The GPUs stay cordoned") from None
    say(f"{_subject(node, named)} drained" + (": the driver can be unloaded" if token else ""))


def _subject(node: str, named: Sequence[str]) -> str:
    return f"{node}: all GPUs" if ALL in named else f"{node}: {', '.join(named)}"
