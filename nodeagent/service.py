"""Wires the agent together."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from aiohttp import web
from prometheus_client import CollectorRegistry

from gpuslice.access.gate import Gate
from gpuslice.kube import paths
from gpuslice.kube.client import connect
from gpuslice.kube.events import Events
from gpuslice.kube.faults import report_faults_to
from gpuslice.kube.named_watches import NamedWatches
from gpuslice.runtime.metricchoice import ChosenMetrics
from gpuslice.runtime.options import (
    SPARE_WINDOW_SECONDS,
    HamiMetrics,
    Logging,
    MetricsConfig,
    OpenMetrics,
    SpareWindow,
    name_option,
    seconds_option,
)
from gpuslice.runtime.program import LogLevel, running
from gpuslice.runtime.serving import parse_address, serve, status_routes
from nodeagent.core.expected_use import ExpectedUse
from nodeagent.core.idle_clock import activity_of
from nodeagent.core.report import report
from nodeagent.host.files import Host
from nodeagent.host.state_files import IdleFile
from nodeagent.loops.configuration import Configuration
from nodeagent.loops.context import AgentContext
from nodeagent.loops.idle.evictor import IdleEvictor
from nodeagent.loops.idle.timers import IdleMetrics, IdleTimers
from nodeagent.loops.pod_cache import PodCache
from nodeagent.loops.publisher import Publisher
from nodeagent.loops.rejected_pods import keep_removing_rejected_pods
from nodeagent.metrics import Counters, GpuMetrics, IdleCounters
from nodeagent.runner import Runner

log = logging.getLogger(__name__)

# Each namespace with an idle pod keeps one, and those must not hold up other calls.
_CONNECTIONS = 1000


@dataclass
class Options:
    """Publishes this node's GPUs, and hands them to the containers that allocated them."""

    node: Annotated[str, name_option(envvar="NODE_NAME", help="The name of this node.")]
    config: Annotated[
        Path | None, typer.Option(help="A YAML file of node settings.", dir_okay=False)
    ] = None
    host_root: Annotated[
        Path, typer.Option(help="Where the host's / is mounted.", exists=True, file_okay=False)
    ] = Path("/")
    kubeconfig: Annotated[
        Path | None,
        typer.Option(
            help="The credentials, whose token must name the node, as one from kubectl create "
            "token --bound-object-kind Node does. Default: the pod's service account.",
            dir_okay=False,
        ),
    ] = None
    metrics_listen: Annotated[
        str,
        typer.Option(
            metavar="HOST:PORT", help="The address for /metrics, /healthz, /readyz and /usage."
        ),
    ] = ":9401"
    read_seconds: Annotated[
        float, seconds_option(help="The time between two readings of the GPUs.")
    ] = 2
    pod: Annotated[
        str,
        typer.Option(
            metavar="NAMESPACE/NAME",
            help="The agent's own pod. Without it, the commands and the page show no measured use.",
        ),
    ] = ""
    spare_window_seconds: SpareWindow = SPARE_WINDOW_SECONDS
    hami_metrics: HamiMetrics = False
    metrics_config: MetricsConfig = None
    open_metrics: OpenMetrics = False
    log_level: Logging = LogLevel.INFO

    def __post_init__(self) -> None:
        listen = self.listen = parse_address("--metrics-listen", self.metrics_listen)
        self.address = f"http://{listen}" if listen.host == "127.0.0.1" else ""
        namespace, _, name = self.pod.partition("/")
        if name:
            self.address = f"{namespace}/pods/{name}:{listen.port}"


async def run_agent(options: Options) -> None:
    node, stale_seconds = options.node, 3 * options.read_seconds + 2
    configuration, registry = Configuration(node, options.config), CollectorRegistry()
    chosen = ChosenMetrics(registry, options.metrics_config)
    usage = GpuMetrics(node, stale_seconds, chosen, as_hami=options.hami_metrics)
    registry.register(usage)
    runner: Runner | None = None
    pod_cache = PodCache()
    timers = IdleTimers(NamedWatches(paths.NAMESPACES), stale_seconds)
    registry.register(IdleMetrics(node, timers))

    def time_idle_pods() -> None:
        usages = {each.gpu.id: each for each in usage.current()}
        activities = (
            activity_of(pod, own, usages, has_started=bool(pod.container_ids))
            for pod in pod_cache.with_gpus()
            if (own := {share.gpu for share in pod_cache.shares_of(pod)})
        )
        timers.observe(activities, pod_cache.by_uid)

    # Polling would miss a reading now and then, and with it a burst.
    usage.on_change = time_idle_pods

    def why_not_ready() -> str:
        """A node with no GPU yet is ready: it must not hold up a rollout."""
        if not runner or not pod_cache.complete:
            return "waiting for the API server to list this node and its pods"
        return runner.problem

    def application(gate: Gate) -> web.Application:
        async def tell_readings(request: web.Request) -> web.Response:
            await gate.check_usage(request)
            readings = report(usage.current(), pod_cache.claims, timers.idleness_of)
            return web.Response(body=msgspec.json.encode(readings), content_type="application/json")

        app = web.Application()
        app.add_routes(status_routes(why_not_ready, chosen, gate.check_metrics))
        app.add_routes([web.get("/usage", tell_readings)])
        return app

    async with (
        connect(options.kubeconfig, connections=_CONNECTIONS) as api,
        serve(application(Gate(api, is_open=options.open_metrics)), options.listen),
    ):
        agent = AgentContext(
            node=node,
            address=options.address,
            host=Host(options.host_root.resolve()),
            round_seconds=options.read_seconds,
            stale_seconds=stale_seconds,
            expected_use=ExpectedUse(options.spare_window_seconds),
            timers=timers,
            api=api,
            configuration=configuration,
            pod_cache=pod_cache,
            events=Events(api, "gpuslice-agent", node),
            publisher=Publisher(api, node),
            counters=Counters(registry),
            gpu_metrics=usage,
        )
        report_faults_to(agent.events, registry)
        watches = configuration.run(api, options.read_seconds), pod_cache.run(api, node)
        idle = IdleEvictor(api, agent.events, timers, IdleCounters(registry))
        async with running(
            *watches,
            idle.run(),
            keep_removing_rejected_pods(api, node, options.read_seconds),
            agent.publisher.run(),
            agent.events.run(),
            agent.registration.run(),
        ):
            settings = await configuration.other_than(None)
            while True:
                timers.keep_in(IdleFile(agent.host.path(settings.state_dir, "idle.json")))
                runner = Runner(agent, settings)
                async with running(runner.run()), runner.lingering():
                    settings = await configuration.other_than(settings)
                log.info("the settings have changed")
                await agent.registration.detach()
