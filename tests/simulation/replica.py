"""One extender, put together as extender/service.py does. No other module sees its insides."""

import functools
from typing import NamedTuple

import msgspec

from extender.leader.leadership import Election
from extender.leader.policy_refresh import keep_refreshing, refresh_policy
from extender.leader.tasks import LeaderTasks
from extender.metrics.registry import Metrics
from extender.watches.cluster import volume_watches
from extender.watches.event_handlers import GpuNodeHandler, QuotaHandler
from extender.web.verbs import Verbs
from gpuslice.autoscaling.pools import Pools
from gpuslice.gpus.inventory import GPUNode
from gpuslice.kube import paths
from gpuslice.kube.watch import list_and_watch
from gpuslice.runtime.program import running
from gpuslice.runtime.yamlfile import FollowedFile
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.state.cluster_state import Rules
from gpuslice.scheduling.state.holds import HoldKind
from tests.simulation.api_server import OWN_NAMESPACE

SCHEDULER_LEASE = "gpuslice-scheduler"
_HTTP_TIMEOUT = 30


class _Request(NamedTuple):
    """What a route reads of an HTTP request."""

    body: bytes
    content_length: int = 0
    remote: str = ""

    async def read(self):
        return self.body


class Replica:
    def __init__(self, loop, connection, host, options, pools):
        """The options are the fields of Rules, and the pools are as in the autoscaling file."""
        self._loop, self.connection, self.host = loop, connection, host
        self._placer = placer = Placer(Rules(**options))
        self._metrics = metrics = Metrics(placer)
        election = Election(OWN_NAMESPACE, host, paths.lease(OWN_NAMESPACE, SCHEDULER_LEASE))
        pool_file = FollowedFile(None, Pools, Pools({"pools": pools})) if pools else None
        self._tasks = LeaderTasks(connection, placer, election, metrics, pool_file)
        routes = Verbs(placer, self._tasks).routes(metrics)
        self._handlers = {route.path.removeprefix("/"): route.handler for route in routes}
        self._calls = {}
        self._main = loop.spawn(self._run())
        self.is_alive = True

    async def _run(self):
        api, placer, tasks = self.connection, self._placer, self._tasks
        nodes, quotas = GpuNodeHandler(placer.ledger), QuotaHandler(placer)
        async with running(
            tasks.run(),
            quotas.run(api),
            list_and_watch(api, paths.GPU_NODES, GPUNode, nodes),
            *volume_watches(api, placer.facts.volumes),
        ):
            for handler in (tasks.pods, nodes, quotas):
                await handler.synced.wait()
            tasks.pods.record_listed_demand()
            await refresh_policy(placer)
            tasks.informed.set()
            await keep_refreshing(placer)

    def kill(self):
        """It is cut off first, so that its clean-up changes nothing, as after kill -9."""
        self.is_alive = False
        self.connection.cut()
        for task in (self._main, *self._calls):
            task.cancel()

    def ask(self, verb, arguments):
        """Returns a future for the reply to a call of the scheduler."""
        reply = self._loop.create_future()
        if self.is_alive:
            call = self._loop.spawn(self._handlers[verb](_Request(msgspec.json.encode(arguments))))
            self._calls[call] = self._loop.call_later(_HTTP_TIMEOUT, _fail, reply)
            call.add_done_callback(functools.partial(self._answer, reply))
        else:
            _fail(reply)
        return reply

    def _answer(self, reply, call):
        self._calls.pop(call).cancel()
        if call.cancelled() or call.exception():
            _fail(reply)
        elif not reply.done():
            reply.set_result(msgspec.json.decode(call.result().body))

    def metric(self, name, **labels):
        self._metrics.snapshot()
        return self._metrics.registry.get_sample_value(f"gpuslice_{name}", labels)

    def ownerless_holds(self, pods):
        """Returns the ledger's entries that belong to none of those uids, no move and no growth."""
        placer = self._placer
        return placer.ledger.uids - pods - placer.entries_without_a_pod().keys()

    def leaks(self, bound, waiting):
        """Returns what is kept at rest for anything but the bound pods and the queue."""
        placer = self._placer
        growths = placer.holds.of_kind[HoldKind.GROWTH]
        return (
            (placer.ledger.uids - bound - growths.keys())
            | {
                hold.key
                for hold in placer.holds.by_key.values()
                if hold.owner.uid not in bound | waiting
            }
            | (placer.records.by_uid.keys() - waiting)
            | (placer.gangs.of_pod.keys() - bound - waiting)
        )

    def free_memory(self, node):
        """Returns by GPU the MiB that filter takes to be free."""
        gpus = [gpu.id for gpu in self._placer.gpus_on(node)]
        free = self._placer.ledger.gpu_arrays([node]).free_memory.tolist()
        return dict(zip(gpus, free, strict=True))


def _fail(reply):
    if not reply.done():
        reply.set_result({"Error": "the extender did not answer"})
