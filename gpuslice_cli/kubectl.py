"""kubectl's habits: its options, its kubeconfig, and its kinds of output."""

import enum
import functools
import inspect
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from gpuslice.kube.client import Api, connect_as_user
from gpuslice.runtime.options import parse_seconds
from gpuslice.runtime.program import run
from gpuslice_cli.completion import namespace_names, node_names, pod_names


class Format(enum.StrEnum):
    TEXT = "text"
    JSON = "json"


def _node_name(text: str) -> str:
    """Also takes node/NAME, as kubectl and doctor write it."""
    return text.strip().removeprefix("node/")


_node_argument = functools.partial(typer.Argument, parser=_node_name, autocompletion=node_names)

Kubeconfig = Annotated[
    Path | None,
    typer.Option(help="The credentials. Default: $KUBECONFIG, or ~/.kube/config.", dir_okay=False),
]
Context = Annotated[
    str | None, typer.Option(help="The kubeconfig's context. Default: the current one.")
]
Namespace = Annotated[
    str,
    typer.Option(
        "--namespace",
        "-n",
        help="The namespace. Default: the context's.",
        autocompletion=namespace_names,
    ),
]
Node = Annotated[str, _node_argument(metavar="NODE", help="The node's name.")]
Nodes = Annotated[list[str] | None, _node_argument(metavar="NODE", help="The nodes. Default: all.")]
PodName = Annotated[
    str, typer.Argument(metavar="POD", help="The pod's name.", autocompletion=pod_names)
]
Timeout = Annotated[
    float | None,
    typer.Option(
        parser=parse_seconds, metavar="SECONDS", help="How long to wait. Default: for ever."
    ),
]
AllNamespaces = Annotated[bool, typer.Option("--all-namespaces", "-A", help="Every namespace.")]
Output = Annotated[Format, typer.Option("--output", "-o", case_sensitive=False, help="The format.")]


def with_cluster(
    kubeconfig: Path | None, context: str | None, job: Callable[[Api, str], Awaitable[int | None]]
) -> None:
    """The job gets the context's namespace, and gives the exit status."""

    async def connected() -> None:
        async with connect_as_user(kubeconfig, context) as (api, namespace):
            raise typer.Exit(await job(api, namespace) or 0)

    run(connected(), stopped_status=130)


def command(job: Callable[..., Awaitable[int | None]]) -> Callable[..., None]:
    """Makes a command of a job that takes a client first, and may return the exit status.

    The command also has the options that choose the cluster, and fills in an empty Namespace.
    """

    def connect(kubeconfig: Kubeconfig = None, context: Context = None, **options: object) -> None:
        def start(api: Api, current: str) -> Awaitable[int | None]:
            if job.__annotations__.get("namespace") == Namespace:
                options["namespace"] = options["namespace"] or current
            return job(api, **options)

        with_cluster(kubeconfig, context, start)

    _, *own = inspect.signature(job).parameters.values()
    *of_the_cluster, _ = inspect.signature(connect).parameters.values()
    vars(connect)["__signature__"] = inspect.Signature([*own, *of_the_cluster])
    return functools.wraps(job)(connect)


def print_json(content: object) -> None:
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(content)) + b"\n")
    sys.stdout.flush()
