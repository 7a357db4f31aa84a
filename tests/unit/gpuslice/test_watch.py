"""One object's failure stays with that object."""

import asyncio
import contextlib
import json
from types import SimpleNamespace

import pytest
from prometheus_client import CollectorRegistry

from extender.watches.claims import ClaimHandler
from extender.watches.event_handlers import GpuNodeHandler, PodHandler, QuotaHandler
from gpuslice.allocations.claims import ResourceClaim
from gpuslice.gpus.inventory import GPUNode
from gpuslice.kube.client import ApiError
from gpuslice.kube.events import Events
from gpuslice.kube.faults import report_faults_to
from gpuslice.kube.watch import list_and_watch
from gpuslice.objects.pod import Object, Pod
from gpuslice.objects.pod_details import PodDetails
from gpuslice.runtime.program import running
from gpuslice.teams.quota import ResourceQuota
from nodeagent.loops.pod_cache import PodCache
from tests.builders import inventory, manifest, pod
from tests.unit.extender.cluster import Cluster
from tests.waiting import eventually

RECORD = '{"version":1,"containers":{"app":[{"gpu":"gpu-0","memoryMiB":20000,"cores":0}]}}'
both_ways = pytest.mark.parametrize("way", ["listed", "watched"])


def named(name, content=None, **about):
    content = content or {}
    own = {"name": name, "uid": name, "namespace": "test", "resourceVersion": "2"}
    return content | {"metadata": content.get("metadata", {}) | own | about}


class Server:
    def __init__(self, items):
        self.items, self.lists, self.events = items, 0, []
        self.registry = CollectorRegistry()
        self._lines = asyncio.Queue()

    async def call(self, method, path, body=None, query=None):
        if method == "POST":
            return self.events.append(body)
        self.lists += 1
        page = {"kind": "ThingList", "metadata": {"resourceVersion": "1"}, "items": self.items}
        return json.dumps(page).encode()

    async def lines(self, path, query, silence):
        while True:
            line = await self._lines.get()
            try:
                yield line
            finally:
                self._lines.task_done()

    async def send(self, change, item):
        self._lines.put_nowait(json.dumps({"type": change, "object": item}).encode())
        await self._lines.join()

    @property
    def faults(self):
        return self.registry.get_sample_value("gpuslice_object_faults_total", {"kind": "Thing"})


@contextlib.asynccontextmanager
async def following(kind, handler, items, way="listed"):
    server = Server(items if way == "listed" else [])
    events = Events(server, "test")

    async def watch():
        report_faults_to(events, server.registry)
        await list_and_watch(server, "/things", kind, handler)

    async with running(watch(), events.run()):
        for item in items if way == "watched" else ():
            await server.send("ADDED", item)
        await server.send("BOOKMARK", {"metadata": {"resourceVersion": "3"}, "spec": None})
        yield server


class FailingHandler:
    """Fails for an object with the label `bad`."""

    def __init__(self):
        self.known = set()

    def changed(self, item):
        if "bad" in item.metadata.labels:
            raise OverflowError(item.metadata.labels["bad"])
        self.known.add(item.metadata.uid)

    def deleted(self, item):
        if "bad" in item.metadata.labels:
            raise KeyError
        self.known.discard(item.metadata.uid)

    def listed(self, uids):
        self.known &= uids


@both_ways
@pytest.mark.parametrize(("labels", "cause"), [({"bad": "too big"}, "too big"), (7, "labels")])
async def test_the_others_are_delivered_and_the_cause_is_told_once(way, labels, cause):
    handler, bad = FailingHandler(), named("bad", labels=labels)
    async with following(Object, handler, [named("a"), bad, named("b")], way) as server:
        await server.send("MODIFIED", bad)
        await server.send("ADDED", named("c"))
        (event,) = await eventually(lambda: server.events)
    assert handler.known == {"a", "b", "c"}
    assert (server.lists, server.faults) == (1, 1)
    assert (event["involvedObject"]["kind"], event["involvedObject"]["uid"]) == ("Thing", "bad")
    assert cause in event["message"]


async def test_an_object_that_fails_in_ever_new_ways_makes_no_flood():
    async with following(Object, FailingHandler(), []) as server:
        for number in range(100):
            await server.send("MODIFIED", named("bad", labels={"bad": str(number)}))
    assert server.faults == 8


@pytest.mark.parametrize("labels", [{"bad": ""}, 7])
async def test_an_object_that_fails_is_not_taken_for_deleted_until_it_is(labels):
    handler, bad = FailingHandler(), named("a", labels=labels)
    handler.known = {"a", "gone"}
    async with following(Object, handler, [bad]) as server:
        assert handler.known == {"a"}
        server.items = []
        await server.send("DELETED", bad)
        await eventually(lambda: not handler.known)


@both_ways
@pytest.mark.parametrize("field", ["affinity", "priority"])
async def test_a_bound_pod_that_cannot_be_decoded_keeps_its_share_and_no_more(way, field):
    cluster, agent = Cluster(a=inventory(24000)), PodCache()
    spec = {"nodeName": "a", field: "odd"}
    pods = [named("p", manifest(allocation=RECORD, spec=spec)), named("q", manifest(spec=spec))]
    async with following(Pod, PodHandler(cluster.placer), pods, way) as server:
        assert server.faults == 2
    assert cluster.refusal(pod(gpumem=4001)) == "no GPU has 4001 MiB of memory free"
    assert cluster.filter(pod(gpumem=4000)).nodes == ["a"]
    async with following(PodDetails, agent, [*pods, named("r", labels=7)], way):
        assert [share.memory >> 20 for share in agent.shares_on("gpu-0")] == [20000]


@pytest.mark.parametrize(("asks", "nodes"), [({"allocation": RECORD}, []), ({}, ["a"])])
async def test_only_our_own_record_closes_a_node_if_its_pod_cannot_be_handled(asks, nodes):
    cluster = Cluster(a=inventory(24000))
    cluster.placer.observe = lambda _: 1 / 0
    bound = named("p", manifest(spec={"nodeName": "a"}, **asks))
    async with following(Pod, PodHandler(cluster.placer), [bound]) as server:
        assert cluster.filter(pod(gpumem=1)).nodes == nodes
        await server.send("DELETED", bound)
        assert cluster.filter(pod(gpumem=1)).nodes == ["a"]


@both_ways
async def test_a_quota_that_cannot_be_read_allows_nothing_in_its_namespace(way):
    cluster = Cluster(a=inventory(24000))
    quota = named("team", {"spec": {"hard": {"gpuslice.io/gpumem": None}}})
    async with following(ResourceQuota, QuotaHandler(cluster.placer), [quota], way) as server:
        assert "ResourceQuota team" in cluster.refusal(pod(gpumem=1))
        elsewhere = pod(gpumem=1)
        elsewhere.metadata.namespace = "other"
        assert cluster.filter(elsewhere).nodes == ["a"]
        await server.send("DELETED", quota)
        assert cluster.filter(pod(gpumem=1)).nodes == ["a"]


async def test_a_claim_that_cannot_be_read_holds_its_whole_device():
    cluster = Cluster(a=inventory(24000))
    result = {"request": "r", "driver": "gpu.gpuslice.io", "pool": "a", "device": "gpu-0"}
    results = [result | {"consumedCapacity": {"memory": []}}]
    claim = named("c", {"status": {"allocation": {"devices": {"results": results}}}})
    async with following(ResourceClaim, ClaimHandler(cluster.placer.ledger), [claim]):
        assert cluster.refusal(pod(gpumem=1)) == "no GPU has 1 MiB of memory free"


async def test_a_gpunode_that_cannot_be_decoded_closes_its_node():
    cluster = Cluster(a=inventory(24000))
    async with following(GPUNode, GpuNodeHandler(cluster.placer.ledger), [named("a", labels=7)]):
        assert "GPUNode cannot be read" in cluster.refusal(pod(gpumem=1))


@pytest.mark.parametrize(("asked", "pause"), [(None, 0.1), (2, 2), (32, 5)])
async def test_a_watch_pauses_as_a_busy_server_asks(monkeypatch, asked, pause):
    class Busy:
        async def call(self, *_, **__):
            raise ApiError(429, "too many requests", asked)

    async def stop(seconds):
        raise InterruptedError(seconds)

    monkeypatch.setattr(
        "gpuslice.kube.watch.asyncio", SimpleNamespace(**vars(asyncio) | {"sleep": stop})
    )
    with pytest.raises(InterruptedError) as raised:
        await list_and_watch(Busy(), "/things", Object, None)
    assert raised.value.args == (pause,)
