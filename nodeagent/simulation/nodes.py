"""Registers a fleet's nodes and publishes their GPUs as an agent would."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import cast

from aiohttp import web
from msgspec.structs import replace

from gpuslice.access.gate import Gate
from gpuslice.autoscaling.pools import Pools
from gpuslice.gpus.inventory import Inventory, Mode
from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.kube.events import Events
from gpuslice.kube.mirror import Mirror
from gpuslice.kube.watch import list_and_watch
from gpuslice.objects import names
from gpuslice.objects.pod import Object
from gpuslice.objects.resources import footprint_in
from gpuslice.requests.maintenance import with_cordons
from gpuslice.runtime.options import SPARE_WINDOW_SECONDS
from gpuslice.runtime.program import for_each, running
from gpuslice.runtime.serving import Address, serve
from gpuslice.runtime.yamlfile import FollowedFile
from gpuslice.simulation.fleet import Fleet, NodeGroup, simulated_gpus
from nodeagent.loops.publisher import Publisher
from nodeagent.loops.reconciler import Reconciler
from nodeagent.loops.slices import SlicePublisher
from nodeagent.simulation.adoption import Adoption
from nodeagent.simulation.idling import Idling
from nodeagent.simulation.kubelets import Kubelets
from nodeagent.simulation.metering import Metering
from nodeagent.simulation.objects import kubelet_labels, status_of
from nodeagent.simulation.usage import agent_routes

_AT_ONCE = 16


@contextlib.asynccontextmanager
async def simulate(
    fleet: Fleet,
    kubelet_api: Api,
    agent_api: Api,
    pools: FollowedFile[Pools] | None = None,
    *,
    open_metrics: bool = False,
    spare_window_seconds: float = SPARE_WINDOW_SECONDS,
    port: int = 0,
    metrics_config: Path | None = None,
) -> AsyncIterator[Publisher]:
    """Enters once every node and GPUNode exists. pools: whose new nodes it adopts."""
    groups = dict(fleet.each_node())
    publisher, events = Publisher(agent_api), Events(agent_api, "gpuslice-agent")
    metering = Metering(agent_api, events, publisher, spare_window_seconds)
    writers: list[Reconciler] = [publisher]
    if any(group.mode == "dra" for group in fleet.nodes):
        writers.append(SlicePublisher(agent_api, publisher))

    def inventory_of(group: NodeGroup) -> Inventory:
        allocatable = footprint_in({"cpu": group.cpu, "memory": group.memory})._asdict()
        gpus = tuple(replace(each, enforcement="none") for each in simulated_gpus(group.gpus))
        return Inventory(
            gpus=gpus,
            expected_mib=metering.with_no_pods(gpus),
            tickets=group.tickets,
            mode=cast(Mode, group.mode),
            agent=f"http://{address}",
            **allocatable,
        )

    async def register(name: str) -> None:
        group = groups[name]
        inventory, labels = inventory_of(group), kubelet_labels(name) | group.labels
        status = status_of(
            group, inventory, is_in_pool=bool(pools and pools.content.of_node(labels))
        )
        node = {"metadata": {"name": name, "labels": labels}, "status": status}
        await kubelet_api.call("POST", paths.NODES, node)
        for writer in writers if inventory.gpus else ():
            writer.publish(name, inventory)

    idling = Idling(agent_api, events, publisher)
    app = web.Application()
    gate = Gate(agent_api, is_open=open_metrics)
    app.add_routes(
        agent_routes(kubelet_api, gate, publisher.wanted, idling.idleness_of, metrics_config)
    )
    async with serve(app, Address("127.0.0.1", port)) as address:
        await for_each(groups, register, _AT_ONCE)
        cordons = list_and_watch(agent_api, paths.NODES, Object, _Cordons(writers))
        kubelets = Kubelets(kubelet_api, groups, [idling, metering])
        jobs = [*(each.run() for each in writers), kubelets.run(), events.run(), cordons]
        jobs += idling.run(), metering.run()
        if pools:
            adoption = Adoption(
                kubelet_api, pools, groups.keys(), publisher, inventory_of, kubelets.add_node
            )
            jobs.append(adoption.run())
        async with running(*jobs):
            for writer in writers:
                await writer.up_to_date.wait()
            yield publisher


class _Cordons(Mirror[Object]):
    def __init__(self, writers: Sequence[Reconciler]) -> None:
        super().__init__()
        self._writers = writers

    def put(self, node: Object) -> None:
        name = node.metadata.name
        if inventory := self._writers[0].wanted.get(name):
            gpus = with_cordons(inventory.gpus, node.metadata.annotations)
            drained = node.metadata.annotations.get(names.DRAIN, "")
            for writer in self._writers:
                writer.publish(name, replace(inventory, gpus=gpus, drained=drained))
