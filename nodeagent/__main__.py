"""The gpuslice-agent command."""

from pathlib import Path
from typing import Annotated

import typer

from gpuslice.runtime.options import (
    HamiMetrics,
    MetricsConfig,
    OpenMetrics,
    parse_name,
    parse_seconds,
)
from gpuslice.runtime.program import LogLevel, command, run, start_logging
from gpuslice.runtime.serving import parse_address
from nodeagent.service import Options, run_agent


def agent(
    node: Annotated[
        str,
        typer.Option(envvar="NODE_NAME", parser=parse_name, metavar="NAME", help="This node."),
    ],
    config: Annotated[
        Path | None, typer.Option(help="A YAML file of node settings.", dir_okay=False)
    ] = None,
    host_root: Annotated[
        Path, typer.Option(help="Where the host's / is mounted.", exists=True, file_okay=False)
    ] = Path("/"),
    kubeconfig: Annotated[
        Path | None, typer.Option(help="Default: the pod's service account.", dir_okay=False)
    ] = None,
    metrics_listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="For Prometheus and probes.")
    ] = ":9401",
    read_seconds: Annotated[
        float, typer.Option(parser=parse_seconds, metavar="N", help="Time between readings.")
    ] = 2,
    pod: Annotated[
        str, typer.Option(metavar="NAMESPACE/NAME", help="Its own, by which readings are fetched.")
    ] = "",
    hami_metrics: HamiMetrics = False,
    metrics_config: MetricsConfig = None,
    open_metrics: OpenMetrics = False,
    log_level: Annotated[LogLevel, typer.Option(case_sensitive=False)] = LogLevel.INFO,
) -> None:
    """Publishes this node's GPUs, and hands them to the containers that allocated them."""
    start_logging(log_level)
    listen = parse_address("--metrics-listen", metrics_listen)
    root = host_root.resolve()
    options = Options(
        node,
        kubeconfig,
        config,
        root,
        listen,
        read_seconds,
        hami_metrics,
        metrics_config,
        pod,
        open_metrics,
    )
    run(run_agent(options))


def main() -> None:
    command(agent)()


if __name__ == "__main__":
    main()
