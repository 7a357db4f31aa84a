"""The one process that carries a local cluster's nodes."""

from pathlib import Path

from gpuslice.autoscaling.pools import Pools
from gpuslice.kube.client import connect
from gpuslice.runtime.options import SPARE_WINDOW_SECONDS, SpareWindow
from gpuslice.runtime.program import command, forever, run, start_logging
from gpuslice.runtime.yamlfile import FollowedFile, read_yaml
from gpuslice.simulation.fleet import Fleet
from nodeagent.simulation.nodes import simulate

# Each namespace with an idle pod keeps one.
_CONNECTIONS = 1000


def run_nodes(
    fleet: Path,
    kubelet_kubeconfig: Path,
    agent_kubeconfig: Path,
    ready_file: Path,
    autoscaling_config: Path | None = None,
    open_metrics: bool = False,
    spare_window_seconds: SpareWindow = SPARE_WINDOW_SECONDS,
    port: int = 0,
    metrics_config: Path | None = None,
) -> None:
    pools = FollowedFile.of(autoscaling_config, Pools) if autoscaling_config else None

    async def serve() -> None:
        async with (
            connect(kubelet_kubeconfig) as kubelet_api,
            connect(agent_kubeconfig, connections=_CONNECTIONS) as agent_api,
            simulate(
                read_yaml(fleet, Fleet),
                kubelet_api,
                agent_api,
                pools,
                open_metrics=open_metrics,
                spare_window_seconds=spare_window_seconds,
                port=port,
                metrics_config=metrics_config,
            ),
        ):
            ready_file.touch()
            await forever()

    start_logging()
    run(serve())


if __name__ == "__main__":
    command(run_nodes)()
