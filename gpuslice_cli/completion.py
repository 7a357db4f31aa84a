"""Completes names from the cluster, for the shell and for kubectl."""

import asyncio
import contextlib
import os
import shlex
import sys
from collections.abc import Callable

import typer

from gpuslice.kube import paths
from gpuslice.kube.client import connect_as_user
from gpuslice.kube.watch import list_all
from gpuslice.objects.pod import Object
from gpuslice.runtime.errors import Failure

_SECONDS = 3


def pod_names(ctx: typer.Context, incomplete: str) -> list[str]:
    return _names(ctx, incomplete, lambda namespace: paths.namespaced(namespace, "pods"))


def node_names(ctx: typer.Context, incomplete: str) -> list[str]:
    return _names(ctx, incomplete, lambda _: paths.GPU_NODES)


def namespace_names(ctx: typer.Context, incomplete: str) -> list[str]:
    return _names(ctx, incomplete, lambda _: "/api/v1/namespaces")


def _names(ctx: typer.Context, beginning: str, path_in: Callable[[str], str]) -> list[str]:
    async def listed() -> list[Object]:
        connecting = connect_as_user(ctx.params.get("kubeconfig"), ctx.params.get("context"))
        async with asyncio.timeout(_SECONDS), connecting as (api, current):
            return await list_all(api, path_in(ctx.params.get("namespace") or current), Object)

    with contextlib.suppress(Failure, TimeoutError):
        found = (each.metadata.name for each in asyncio.run(listed()))
        return [name for name in found if name.startswith(beginning)]
    return []


def for_kubectl() -> None:
    """kubectl passes the words so far, the last one unfinished, and reads a choice a line."""
    words = ["gpuslice", *(sys.argv[1:] or [""])]
    os.environ |= {
        "_GPUSLICE_COMPLETE": "complete_bash",
        "COMP_WORDS": shlex.join(words),
        "COMP_CWORD": str(len(words) - 1),
    }
    os.execv(sys.executable, [sys.executable, "-P", "-m", "gpuslice_cli"])
