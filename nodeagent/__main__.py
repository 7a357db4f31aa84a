"""The gpuslice-agent command."""

import asyncio
import contextlib
from pathlib import Path
from typing import Annotated

import typer

from gpuslice.kube.client import connect
from gpuslice.model.inventory import Inventory
from gpuslice.program import LogLevel, command, run, running, start_logging
from nodeagent.devices.nvidia import NvidiaBackend
from nodeagent.loops.publisher import Publisher

_READ_EVERY_SECONDS = 2


async def _serve(node: str, kubeconfig: Path | None) -> None:
    with contextlib.closing(NvidiaBackend()) as backend:
        async with connect(kubeconfig) as api:
            publisher = Publisher(api, node)
            async with running(publisher.run()):
                while True:
                    reading = await asyncio.to_thread(backend.read)
                    publisher.publish(node, Inventory(cards=reading.cards, problem=reading.problem))
                    await asyncio.sleep(_READ_EVERY_SECONDS)


def agent(
    node: Annotated[str, typer.Option(envvar="NODE_NAME", help="This node's name.")],
    kubeconfig: Annotated[
        Path | None, typer.Option(help="Default: the pod's service account.", dir_okay=False)
    ] = None,
    log_level: Annotated[LogLevel, typer.Option(case_sensitive=False)] = LogLevel.INFO,
) -> None:
    """Reads this node's GPUs and publishes them as its GPUNode."""
    start_logging(log_level)
    run(_serve(node, kubeconfig))


def main() -> None:
    command(agent)()


if __name__ == "__main__":
    main()
