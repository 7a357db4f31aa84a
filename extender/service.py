"""Puts the extender's parts together."""

import contextlib
import functools
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from extender.admission.certificate import CertificateKeeper
from extender.admission.credentials import CredentialKeeper
from extender.admission.pass_webhook import pass_route
from extender.admission.rules.pods import Additions
from extender.admission.rules.request import NO_CONTEXT, Conventions
from extender.admission.rules.whole_gpu_pods import is_left_without_a_plugin
from extender.admission.uninstall_webhook import uninstall_route
from extender.admission.validating_webhook import ValidatingWebhook
from extender.admission.webhook import webhook_route
from extender.execution.tickets import TicketOffice
from extender.leader.leadership import Election
from extender.leader.policy_refresh import keep_refreshing, refresh_policy
from extender.leader.tasks import NOT_READY, LeaderTasks
from extender.memory import collect_seldom, keep_sweeping
from extender.metrics.registry import Metrics
from extender.page.fleet_view import PageSources
from extender.page.routes import FleetRoutes
from extender.watches.event_handlers import GpuNodeHandler, QuotaHandler
from extender.watches.limit_ranges import LimitRangeHandler
from extender.watches.volumes import volume_watches
from extender.web.client_auth import ClientAuth
from extender.web.json_routes import ReviewReads, application
from extender.web.shutdown import GracefulShutdown
from extender.web.verbs import Verbs
from gpuslice.access.gate import Gate
from gpuslice.autoscaling.pools import Pools
from gpuslice.gpus.inventory import GPUNode
from gpuslice.kube import paths
from gpuslice.kube.client import connect
from gpuslice.kube.events import Events
from gpuslice.kube.faults import report_faults_to
from gpuslice.kube.watch import list_and_watch
from gpuslice.objects.pod_details import PodDetails
from gpuslice.runtime.metricchoice import ChosenMetrics
from gpuslice.runtime.program import running
from gpuslice.runtime.serving import Address, serve, status_routes
from gpuslice.runtime.yamlfile import FollowedFile
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.state.cluster_state import Rules
from gpuslice.teams.quota import ResourceQuota


@dataclass(frozen=True)
class Settings:
    kubeconfig: Path | None
    rules: Rules
    scheduler_name: str
    # None: those that no vendor's plugin could serve.
    manage_whole_gpus: bool | None
    has_tickets: bool
    election: Election
    client_auth: ClientAuth
    hami_metrics: bool
    listen: Address
    metrics_listen: Address
    webhook_listen: Address
    webhook_hosts: list[str]
    certificate_lifetime: timedelta
    additions: Additions
    metrics_config: Path | None
    has_page: bool
    open_metrics: bool
    linger_seconds: float
    conventions: Conventions = NO_CONTEXT.conventions
    pools: FollowedFile[Pools] | None = None


async def run_extender(settings: Settings) -> None:
    async with contextlib.AsyncExitStack() as stack:
        api = await stack.enter_async_context(connect(settings.kubeconfig))
        placer = Placer(settings.rules)
        metrics = Metrics(placer, as_hami=settings.hami_metrics)
        # A queue of their own, so that bad objects cannot crowd out other Events.
        fault_events = Events(api, "gpuslice-extender", settings.election.host)
        report_faults_to(fault_events, metrics.registry)
        aliases = settings.conventions.aliases
        nodes, quotas = GpuNodeHandler(placer.ledger), QuotaHandler(placer.ledger, aliases)
        limit_ranges = LimitRangeHandler(api, aliases)
        leader_tasks = LeaderTasks(api, placer, settings.election, metrics, settings.pools)
        metrics.leads = lambda: bool(leader_tasks.leadership.term)
        keeper = CertificateKeeper(
            api, settings.election.namespace, settings.webhook_hosts, settings.certificate_lifetime
        )

        def why_not_ready() -> str:
            if not leader_tasks.is_ready:
                return NOT_READY
            return "" if keeper.trusted else "the webhook's certificate is not in place"

        chosen = ChosenMetrics(metrics.registry, settings.metrics_config)
        gate = Gate(api, is_open=settings.open_metrics)
        status = status_routes(why_not_ready, chosen, gate.check_metrics, metrics.snapshot)
        sources = PageSources(
            leader_tasks.pods.unbound,
            nodes.selftests,
            limit_ranges.ranges_in,
            leader_tasks.scale_plan,
            settings.additions.tolerated_taints,
        )
        page = FleetRoutes(api, gate, placer, leader_tasks, sources)
        fleet = page.routes() if settings.has_page else []
        verbs = Verbs(placer, leader_tasks).routes(metrics)
        claims, reads = leader_tasks.claims, ReviewReads()
        office = TicketOffice(api, placer.ledger, settings.election.namespace, quotas.counts_claims)

        async def takes_whole_gpus(pod: PodDetails) -> bool:
            if settings.manage_whole_gpus is not None:
                return settings.manage_whole_gpus
            await leader_tasks.nodes.synced.wait()
            return is_left_without_a_plugin(pod, placer, claims.extended_resources())

        webhook = functools.partial(
            webhook_route,
            api,
            takes_whole_gpus=takes_whole_gpus,
            extended_resources=claims.extended_resources,
            tickets=office if settings.has_tickets else None,
            reads=reads,
            scheduler=settings.scheduler_name,
            metrics=metrics,
            additions=settings.additions,
            conventions=settings.conventions,
            limit_ranges=limit_ranges,
            gpus_of=placer.gpus_on,
        )
        webhooks = webhook(has_last_webhook=lambda: keeper.has_last_webhook), webhook(is_last=True)
        validating = ValidatingWebhook(api, settings.election.namespace).routes(metrics, reads)
        validating.append(uninstall_route(claims.ticket_holders, settings.scheduler_name, metrics))
        shutdown = GracefulShutdown(settings.linger_seconds)
        # In this order, so that binds in progress finish before the watches stop.
        for part in (
            running(
                leader_tasks.run(),
                list_and_watch(api, paths.QUOTAS, ResourceQuota, quotas),
                list_and_watch(api, paths.GPU_NODES, GPUNode, nodes),
                limit_ranges.run(),
                *volume_watches(api, placer.facts.volumes),
                fault_events.run(),
                keeper.run(),
                CredentialKeeper(api, settings.election.namespace, gate.key).run(),
                keep_sweeping(),
            ),
            serve(application(status + fleet), settings.metrics_listen),
            serve(
                application(
                    [*webhooks, *validating, pass_route(gate.key, metrics)], shutdown.check
                ),
                settings.webhook_listen,
                keeper.tls,
            ),
            shutdown.draining(),
            serve(
                application(verbs + status, *settings.client_auth.checks),
                settings.listen,
                settings.client_auth.tls,
            ),
        ):
            await stack.enter_async_context(part)

        for handler in (leader_tasks.pods, nodes, quotas):
            await handler.synced.wait()
        leader_tasks.pods.record_listed_demand()
        await refresh_policy(placer)
        collect_seldom()
        leader_tasks.informed.set()
        if settings.has_page:
            await stack.enter_async_context(running(page.views.keep_summaries()))
        await keep_refreshing(placer)
