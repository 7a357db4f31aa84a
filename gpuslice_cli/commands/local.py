"""gpuslice local"""

import contextlib
import shlex
from pathlib import Path
from typing import Annotated

import typer

from gpuslice.runtime.options import OpenMetrics
from gpuslice.runtime.program import run
from gpuslice.runtime.yamlfile import read_yaml
from gpuslice.simulation.fleet import Fleet
from gpuslice_cli.localcluster.cluster import local_cluster
from gpuslice_cli.localcluster.extender_options import CLOSED
from gpuslice_cli.terminal import steps

BinDir = Annotated[
    Path | None,
    typer.Option(
        help="A folder with etcd and the kube-* programs. Default: $GPUSLICE_BIN_DIR, PATH, "
        "then a download from conda-forge."
    ),
]


def local(
    fleet: Annotated[Path, typer.Option(help="A YAML file of the nodes to simulate.")],
    directory: Annotated[Path, typer.Option("--dir", help="For ready.json, credentials and logs.")],
    bin_dir: BinDir = None,
    open_metrics: OpenMetrics = True,
    prometheus: Annotated[
        bool, typer.Option(help="Run one for report and advise, unless the metrics are closed.")
    ] = True,
    extender_options: Annotated[
        list[str] | None,
        typer.Argument(metavar="-- OPTION", help="For the extender: gpuslice-extender --help."),
    ] = None,
) -> None:
    """Run a real control plane with simulated GPU nodes, until stopped."""

    async def serve() -> None:
        nodes, options = read_yaml(fleet, Fleet), extender_options or []
        if not open_metrics:
            options.append(CLOSED)
        async with contextlib.AsyncExitStack() as stack:
            with steps() as progress:
                starting = local_cluster(
                    nodes, directory, bin_dir, progress, options, with_prometheus=prometheus
                )
                cluster = await stack.enter_async_context(starting)
            print(f"export KUBECONFIG={shlex.quote(str(cluster.kubeconfig))}", flush=True)
            await cluster.supervise()

    run(serve())
