"""The agent's work under one set of settings."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator
from typing import NoReturn

from msgspec.structs import replace

from gpuslice.gpus.inventory import Gpu, Inventory
from gpuslice.gpus.mig import layout
from gpuslice.objects import names
from gpuslice.objects.pod import Metadata
from gpuslice.requests import reasons
from gpuslice.runtime.program import running, wait_at_most
from nodeagent.core.claimed import mode_now, with_pools_divided
from nodeagent.core.node_events import events_between
from nodeagent.core.offer import gpu_counts
from nodeagent.core.settings import NodeSettings
from nodeagent.host.limiter_files import LimiterFiles
from nodeagent.host.preload_files import PreloadFiles
from nodeagent.host.state_files import ClaimRecords
from nodeagent.kubelet.dra import DraPlugin
from nodeagent.loops.adviser import Adviser
from nodeagent.loops.claims import Claims
from nodeagent.loops.context import AgentContext
from nodeagent.loops.discovery import Discovery
from nodeagent.loops.enforcer import Enforcer, Scene
from nodeagent.loops.gpu_count import GpuCountAdvertiser
from nodeagent.loops.handover import Handover, Tickets
from nodeagent.loops.limit_injection import LimitInjector
from nodeagent.loops.maintenance import Maintenance
from nodeagent.loops.resizing import Resizing
from nodeagent.loops.sampler import Sampler
from nodeagent.loops.slices import SlicePublisher

log = logging.getLogger(__name__)

# The kubelet looks for new plugins every second.
_REGISTRATION_SECONDS = 5
# What a Binding that was under way may take to land, and the most that we wait for the kubelet.
_BINDING_SECONDS = 2
_LEAVING_SECONDS = 20


class Runner:
    def __init__(self, agent: AgentContext, settings: NodeSettings) -> None:
        self._agent, self._settings = agent, settings
        host, pod_cache, node = agent.host, agent.pod_cache, agent.configuration
        counters, stale = agent.counters, agent.stale_seconds
        discovery = self._discovery = Discovery(
            host, settings, agent.round_seconds, lambda: node.runtime, counters.drop
        )
        files = LimiterFiles(host, settings.state_dir, settings.sys_dir, settings.proc_dir)
        preload = PreloadFiles(host, settings.state_dir, settings.sys_dir)
        injector = self._injector = LimitInjector(files, preload, settings, agent.events)
        self._sampler = Sampler(host.path(settings.proc_dir), settings, pod_cache, files)
        self._resizing = Resizing(files, pod_cache, stale)
        self._adviser = Adviser(files, settings, stale, counters.drop)
        self._enforcer = Enforcer(agent.api, agent.events, counters, settings, stale)
        self._maintenance = Maintenance(agent, settings, discovery)
        self._handover = Handover(agent, settings, discovery, injector)
        self._plugin = agent.registration
        self._gpu_count = GpuCountAdvertiser(host.path(settings.device_plugin_dir))
        self._records = ClaimRecords(host.path(settings.state_dir, "claims"))
        self._claims = Claims(agent, self._records, self._handover.specs, discovery, injector)
        registry = host.path(settings.plugin_registry_dir)
        tickets = Tickets(agent.api, self._handover)
        self._dra = DraPlugin(registry, agent.node, self._claims)
        self._tickets = DraPlugin(registry, agent.node, tickets, names.TICKET_DRIVER)
        self._started_at = time.monotonic()
        self._serves_claims = False
        self._is_leaving = False
        self._slices = SlicePublisher(agent.api, agent.publisher, agent.node)
        self._changed = asyncio.Event()
        self._failure = ""

    @property
    def problem(self) -> str:
        dra_problem = self._dra.problem if self._settings.mode == "dra" else ""
        return self._failure or self._plugin.problem or dra_problem or self._awaited_plugin

    @property
    def _awaited_plugin(self) -> str:
        """Says which other plugin has yet to register. Some never do, so the wait has an end."""
        since = max(self._started_at, self._plugin.changed_at)
        if time.monotonic() >= since + _REGISTRATION_SECONDS:
            return ""
        problems = [self._gpu_count.problem]
        if self._agent.configuration.has_dra:
            problems += [self._tickets.problem, self._dra.problem * self._serves_claims]
        return next(filter(None, problems), "")

    async def run(self) -> None:
        agent, discovery = self._agent, self._discovery
        discovery.on_update.append(self._changed.set)
        agent.pod_cache.on_change = agent.configuration.on_change = self._changed.set
        for plugin in (self._plugin, self._tickets, self._dra, self._gpu_count):
            plugin.on_change = self._changed.set
        if self._plugin.problem:
            # An agent that was killed has left the node open.
            await agent.publisher.close(agent.node, reasons.AGENT_IS_AWAY)
        # Until then every pod would pass for an unmanaged process.
        await agent.pod_cache.listing()
        self._handover.instances.follow_pods()
        self._maintenance.follow()
        async with running(
            discovery.run(), self._enforcer.run(), self._maintenance.keep_evicting()
        ):
            await discovery.settled.wait()
            self._started_at = time.monotonic()
            self._refresh_inventory()
            if self._settings.mode == "dra":
                self._records.begin()
            # A node that was in that mode may still have slices, or pods with claims.
            self._serves_claims = self._settings.mode == "dra" or self._records.ever_used
            for_claims = (self._dra.run(), self._slices.run()) if self._serves_claims else ()
            self._plugin.attach(agent.host.path(self._settings.device_plugin_dir), self._handover)
            async with running(*for_claims, self._serve_tickets(), self._gpu_count.run()):
                await self._follow_changes()

    @contextlib.asynccontextmanager
    async def lingering(self) -> AsyncIterator[None]:
        """On a signal, closes the node and stays for the pods that are on their way to it."""
        try:
            yield
        except asyncio.CancelledError:
            agent, self._is_leaving = self._agent, True
            if agent.announced.slots:
                deadline = time.monotonic() + _LEAVING_SECONDS
                self._announce(agent.announced)
                await wait_at_most(_REGISTRATION_SECONDS, agent.publisher.up_to_date)
                await asyncio.sleep(_BINDING_SECONDS)
                while self._is_awaited() and time.monotonic() < deadline:
                    await asyncio.sleep(0.1)
            raise

    def _is_awaited(self) -> bool:
        return not self._plugin.problem and self._handover.expects_pods()

    async def _serve_tickets(self) -> NoReturn:
        """An older kubelet would log an error for the socket again and again."""
        while not self._agent.configuration.has_dra:
            await asyncio.sleep(self._agent.round_seconds)
        await self._tickets.run()

    async def _follow_changes(self) -> NoReturn:
        while True:
            await self._changed.wait()
            self._changed.clear()
            self._refresh_inventory()

    def _refresh_inventory(self) -> None:
        """An exit would come again at each start, and the kubelet would fail every new GPU pod."""
        try:
            self._update()
        except Exception as error:
            failure = f"cannot update the node's state: {type(error).__name__}: {error}"
            if failure != self._failure:
                log.exception("cannot update the node's state")
            self._failure = failure
        else:
            self._failure = ""

    def _update(self) -> None:
        agent, found = self._agent, self._discovery.inventory
        self._maintenance.follow()
        self._handover.instances.follow_pods()
        mode, changing = mode_now(
            self._settings.mode,
            has_shares=bool(agent.pod_cache.with_shares()),
            has_claims=bool(agent.pod_cache.claims_in_use()),
        )
        inventory = replace(
            found,
            gpus=self._measured(found.gpus),
            expected_mib=agent.expected_use.mib,
            idle=agent.timers.offered(),
            shrunk=self._resizing.shrunk,
            mode=mode,
            agent=agent.address,
            tickets=not self._tickets.problem,
            problem=found.problem or changing,
            drained=self._maintenance.drained,
            **agent.configuration.allocatable._asdict(),
        )
        self._handover.clean_up()
        self._claims.reconcile()
        self._plugin.advertise(self._handover.slots(inventory))
        self._gpu_count.advertise(
            gpu_counts(inventory) if self._settings.advertise_gpu_count else {}
        )
        self._announce(inventory)

    def _measured(self, gpus: tuple[Gpu, ...]) -> tuple[Gpu, ...]:
        agent, sampler, devices = self._agent, self._sampler, self._discovery.devices
        sampler.sample(gpus, devices)
        self._resizing.update(gpus, sampler.usages)
        self._discovery.set_caps(self._resizing.with_own_caps(sampler.caps()))
        usages = {gpu: with_pools_divided(usage) for gpu, usage in sampler.usages.items()}
        starved = self._adviser.advise(usages.values())
        gpus = tuple(
            replace(
                device,
                outside_mib=device.memory_mib
                if devices[device.id].is_blocked
                else sampler.outside_mib(device),
                enforcement=self._injector.enforcement_on(devices[device.id]),
            )
            for device in self._maintenance.cordoned(gpus)
        )
        shares_on, now = agent.pod_cache.shares_on, time.monotonic()
        scenes = [Scene(gpu, usages[gpu.id], shares_on(gpu.id), gpu.id in starved) for gpu in gpus]
        self._enforcer.consider(scenes)
        # Without both, no owner could wait for its memory, and no spare pod would keep its limit.
        can_lend = self._injector.has_limiter and self._settings.watchdog == "evict"
        fresh = (each for each in scenes if can_lend and now - each.usage.at <= agent.stale_seconds)
        agent.expected_use.update(((each.usage, each.shares) for each in fresh), now)
        in_use = {
            gpu.id
            for gpu in gpus
            if gpu.parent and (sampler.usages[gpu.id].uses or devices[gpu.id].runtime_name)
        }
        agent.gpu_metrics.show(layout(gpus, in_use), devices, sampler.usages)
        return gpus

    def _announce(self, inventory: Inventory) -> None:
        agent = self._agent
        is_registering = self._plugin.problem or self._awaited_plugin
        is_new = time.monotonic() < self._started_at + _REGISTRATION_SECONDS
        if is_registering and is_new and not self._is_leaving:
            # The last record stands meanwhile, so that tickets stay on for the cluster.
            return
        before, agent.announced = agent.announced, inventory
        is_away = inventory.slots and (self._is_leaving or is_registering)
        problem = inventory.problem or (reasons.AGENT_IS_AWAY if is_away else "")
        agent.publisher.publish(agent.node, replace(inventory, problem=problem))
        self._slices.publish(agent.node, inventory)
        for events in events_between(before, inventory):
            # kubectl describe node looks for the name in place of the uid.
            about = Metadata(name=agent.node, uid=agent.node)
            agent.events.record("Node", about, events.reason, events.message, warning=events.bad)
