"""Puts the extender's parts together."""

import contextlib
from datetime import timedelta

from extender.admission.certificate import CertificateKeeper
from extender.admission.credentials import CredentialKeeper
from extender.admission.pass_webhook import pass_route
from extender.admission.rules.jobs import PriorityClass
from extender.admission.validating_webhook import ValidatingWebhook
from extender.admission.webhook import PodWebhook
from extender.admission.workload_webhooks import job_route, workload_route
from extender.execution.tickets import TicketOffice
from extender.leader.policy_refresh import keep_refreshing, refresh_policy
from extender.leader.tasks import NOT_READY, LeaderTasks
from extender.memory import collect_seldom, keep_sweeping
from extender.metrics.registry import Metrics
from extender.options import Options
from extender.page.fleet_view import PageSources
from extender.page.routes import FleetRoutes
from extender.watches.cluster import LimitRangeHandler, volume_watches
from extender.watches.event_handlers import GpuNodeHandler, QuotaHandler
from extender.web.json_routes import ReviewReads, application
from extender.web.shutdown import GracefulShutdown
from extender.web.verbs import Verbs
from gpuslice.access.gate import Gate
from gpuslice.gpus.inventory import GPUNode
from gpuslice.kube import paths
from gpuslice.kube.client import connect
from gpuslice.kube.events import Events
from gpuslice.kube.faults import report_faults_to
from gpuslice.kube.mirror import Store
from gpuslice.kube.watch import list_and_watch
from gpuslice.requests.limit_ranges import LimitRange
from gpuslice.runtime.metricchoice import ChosenMetrics
from gpuslice.runtime.program import running
from gpuslice.runtime.serving import serve, status_routes
from gpuslice.scheduling.placer import Placer


async def run_extender(options: Options) -> None:
    async with contextlib.AsyncExitStack() as stack:
        api = await stack.enter_async_context(connect(options.kubeconfig))
        placer = Placer(options.rules)
        metrics = Metrics(placer, as_hami=options.hami_metrics)
        # A queue of their own, so that bad objects cannot crowd out other Events.
        fault_events = Events(api, "gpuslice-extender", options.election.host)
        report_faults_to(fault_events, metrics.registry)
        aliases = options.conventions.aliases
        nodes, quotas = GpuNodeHandler(placer.ledger), QuotaHandler(placer, aliases)
        limit_ranges = LimitRangeHandler(api, aliases)
        leader_tasks = LeaderTasks(api, placer, options.election, metrics, options.pools)
        metrics.leads = lambda: bool(leader_tasks.leadership.term)
        hosts = options.webhook_host or [f"gpuslice-webhook.{options.namespace}.svc"]
        lifetime = timedelta(seconds=options.certificate_seconds)
        keeper = CertificateKeeper(api, options.namespace, hosts, lifetime)

        def why_not_ready() -> str:
            if not leader_tasks.is_ready:
                return NOT_READY
            return "" if keeper.trusted else "the webhook's certificate is not in place"

        chosen = ChosenMetrics(metrics.registry, options.metrics_config)
        gate = Gate(api, is_open=options.open_metrics)
        status = status_routes(why_not_ready, chosen, gate.check_metrics, metrics.snapshot)
        sources = PageSources(
            leader_tasks.pods.unbound,
            nodes.selftests,
            limit_ranges.ranges_in,
            leader_tasks.scale_plan,
            options.additions.tolerated_taints,
        )
        page = FleetRoutes(api, gate, placer, leader_tasks, sources)
        fleet = page.routes() if options.page else []
        verbs = Verbs(placer, leader_tasks).routes(metrics)
        reads = ReviewReads()
        office = TicketOffice(api, placer.ledger, options.namespace, quotas.counts_claims)
        webhook = PodWebhook(
            api, options, placer, leader_tasks, limit_ranges, office, keeper, reads
        )
        validating = ValidatingWebhook(api, options, leader_tasks.claims.ticket_holders, placer)
        reviews = webhook.routes(metrics) + validating.routes(metrics, reads)
        classes = Store(PriorityClass)
        reviews += [pass_route(gate.key, metrics), job_route(placer, classes, metrics)]
        reviews.append(workload_route(options.conventions.taken_over_schedulers, metrics))
        shutdown = GracefulShutdown(options.linger_seconds or 0)
        # In this order, so that binds in progress finish before the watches stop.
        for part in (
            running(
                leader_tasks.run(),
                quotas.run(api),
                list_and_watch(api, paths.GPU_NODES, GPUNode, nodes),
                list_and_watch(api, paths.LIMIT_RANGES, LimitRange, limit_ranges),
                classes.follow(api, paths.PRIORITY_CLASSES),
                *volume_watches(api, placer.facts.volumes),
                fault_events.run(),
                keeper.run(),
                CredentialKeeper(api, options.namespace, gate.key).run(),
                keep_sweeping(),
            ),
            serve(application(status + fleet), options.status_address),
            serve(application(reviews, shutdown.check), options.webhook_address, keeper.tls),
            shutdown.draining(),
            serve(
                application(verbs + status, *options.client_auth.checks),
                options.verbs_address,
                options.client_auth.tls,
            ),
        ):
            await stack.enter_async_context(part)

        for handler in (leader_tasks.pods, nodes, quotas):
            await handler.synced.wait()
        leader_tasks.pods.record_listed_demand()
        await refresh_policy(placer)
        collect_seldom()
        leader_tasks.informed.set()
        if options.page:
            await stack.enter_async_context(
                running(page.views.keep_summaries(), page.views.survey.run())
            )
        await keep_refreshing(placer)
