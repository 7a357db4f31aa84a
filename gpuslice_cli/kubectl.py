"""kubectl's habits: its options, its kubeconfig, and its kinds of output."""

import enum
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from gpuslice.kube.client import Api, connect_as_user
from gpuslice.runtime.program import run
from gpuslice_cli.completion import namespace_names


class Format(enum.StrEnum):
    TEXT = "text"
    JSON = "json"


Kubeconfig = Annotated[
    Path | None, typer.Option(help="Default: $KUBECONFIG, or ~/.kube/config.", dir_okay=False)
]
Context = Annotated[str | None, typer.Option(help="Default: the current context.")]
Namespace = Annotated[
    str | None,
    typer.Option(
        "--namespace", "-n", help="Default: the context's.", autocompletion=namespace_names
    ),
]
AllNamespaces = Annotated[bool, typer.Option("--all-namespaces", "-A", help="Every namespace.")]
Output = Annotated[Format, typer.Option("--output", "-o", case_sensitive=False)]


def with_cluster(
    kubeconfig: Path | None, context: str | None, job: Callable[[Api, str], Awaitable[int]]
) -> None:
    """The job gets the context's namespace, and gives the exit status."""
    status = 0

    async def connected() -> None:
        nonlocal status
        async with connect_as_user(kubeconfig, context) as (api, namespace):
            status = await job(api, namespace)

    run(connected(), stopped_status=130)
    raise typer.Exit(status)


def print_json(content: object) -> None:
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(content)) + b"\n")
    sys.stdout.flush()
