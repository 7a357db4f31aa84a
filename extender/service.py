"""Puts the extender's parts together."""

import asyncio
import contextlib
import logging
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from extender.cluster.binder import Binder
from extender.cluster.certificate import CertificateKeeper
from extender.cluster.mirror import NodeMirror, PodMirror
from extender.cluster.studies import keep_studying, study
from extender.cluster.waker import Waker
from extender.core.placer import Placer, Rules
from extender.memory import collect_seldom
from extender.metrics import Metrics
from extender.web.calls import application
from extender.web.verbs import NOT_READY, Verbs
from extender.web.webhook import webhook_route
from gpuslice.kube import paths
from gpuslice.kube.client import connect
from gpuslice.kube.watch import follow
from gpuslice.model.inventory import GPUNode
from gpuslice.model.pod import Pod
from gpuslice.program import running
from gpuslice.serving import Address, serve, status_routes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settings:
    kubeconfig: Path | None
    rules: Rules
    scheduler_name: str
    namespace: str
    listen: Address
    metrics_listen: Address
    webhook_listen: Address
    webhook_hosts: list[str]
    certificate_lifetime: timedelta


async def run_extender(settings: Settings) -> None:
    async with contextlib.AsyncExitStack() as stack:
        api = await stack.enter_async_context(connect(settings.kubeconfig))
        placer = Placer(settings.rules)
        metrics = Metrics(placer)
        pods, nodes = PodMirror(placer), NodeMirror(placer.ledger)
        binder = Binder(api, placer)
        keeper = CertificateKeeper(
            api, settings.namespace, settings.webhook_hosts, settings.certificate_lifetime
        )
        placing = asyncio.Event()

        def why_not_ready() -> str:
            if not placing.is_set():
                return NOT_READY
            return "" if keeper.trusted else "the webhook's certificate is not in place"

        status = status_routes(why_not_ready, metrics.registry, metrics.snapshot)
        verbs = Verbs(placer, binder, placing).routes(metrics)
        webhook = webhook_route(
            manage_whole_gpus=settings.rules.manage_whole_gpus,
            scheduler=settings.scheduler_name,
            metrics=metrics,
        )
        # In this order, so that binds in progress finish before the watches stop.
        for part in (
            running(
                follow(api, paths.PODS, Pod, pods, paths.UNFINISHED),
                follow(api, paths.GPU_NODES, GPUNode, nodes),
                keeper.run(),
            ),
            serve(application(status), settings.metrics_listen),
            serve(application([webhook]), settings.webhook_listen, keeper.tls),
            serve(application(verbs + status), settings.listen),
        ):
            await stack.enter_async_context(part)

        await pods.synced.wait()
        await nodes.synced.wait()
        await binder.take_over(pods.inherited.values())
        pods.inherited.clear()
        pods.teach()
        await study(placer)
        collect_seldom()
        placing.set()
        log.info(
            "placing pods: %d nodes, %d pods",
            len(placer.ledger.states()),
            len(placer.ledger.uids),
        )
        async with running(binder.settle_overdue(), keep_studying(placer)):
            await Waker(api, placer, metrics).run()
