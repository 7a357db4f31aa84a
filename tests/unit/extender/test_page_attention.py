"""The page's counts, searches and orders, and the reading of the whole fleet's agents."""

import contextlib
from types import SimpleNamespace
from unittest.mock import AsyncMock

import msgspec
import pytest

from extender.page.survey import Survey
from extender.page.views import lists
from extender.page.views.query import Query
from extender.page.views.selection import select_nodes
from extender.page.views.summaries import Summaries
from gpuslice.allocations.assignment import Assignment
from gpuslice.allocations.disruption import AllocatedPod
from gpuslice.gpus.allocation import Load
from gpuslice.gpus.readings import ContainerReading, GpuReading
from gpuslice.kube.client import ApiError
from gpuslice.scheduling.overview import node_view_now
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.state.cluster_state import Rules
from gpuslice.scheduling.steps import result_of
from tests.builders import inventory, make_gpu, pod
from tests.simulation.virtual_time import VirtualLoop, virtual_world
from tests.unit.extender.cluster import ServedCluster


def reading(name="pod", namespace="team", used=500, share=1000, **fields):
    return ContainerReading(
        **{"container": "app", "is_bursting": 0 < share < (used or 0)} | fields,
        namespace=namespace,
        pod=name,
        share_mib=share,
        limit_mib=8000,
        used_mib=used,
        cores=0,
        used_cores=0,
        is_throttled=False,
    )


class Fleet:
    def __init__(self, **nodes):
        self.placer, self.readings = Placer(Rules()), {}
        self.summaries = Summaries(self.placer, (), self.readings)
        for name, gpus in nodes.items():
            self.placer.ledger.set_inventory(name, gpus)

    def run(self, node, name, gpus=(0,), namespace="team", share=1000, **measured):
        loads = {f"gpu-{n}": Load(share, 0, 1) for n in gpus}
        allocated = AllocatedPod(name, namespace, name, 0, "", {}, 0, True, False)
        self.placer.allocated_pods.put(allocated)
        self.placer.ledger.allocate(name, Assignment(node, loads))
        self.readings[node] = own = dict(self.readings.get(node, {}))
        for gpu in loads:
            others = own[gpu].containers if gpu in own else []
            own[gpu] = GpuReading(0, [*others, reading(name, namespace, share=share, **measured)])

    def select(self, **address):
        fleet, query = result_of(self.summaries.read()), Query.of(address)
        return result_of(select_nodes(fleet, query, lambda n: node_view_now(self.placer, (), n)))

    def shown(self, **address):
        nodes = self.select(**address).nodes
        return [f"{node.name}/{gpu.id[4:]}" for node in nodes for gpu in node.gpus]


def counts(totals):
    return totals.bursting, totals.idle, totals.underused, totals.closed


def test_a_pod_counts_once_while_it_is_there_and_only_for_those_who_may_see_it():
    fleet = Fleet(a=inventory(8000, 8000, 8000), b=inventory(8000, make_gpu(healthy=False)))
    fleet.run("a", "wide", gpus=(0, 1), used=3500)
    fleet.run("a", "secret", gpus=(1, 2), namespace="other", used=10, idle_seconds=300)
    fleet.run("b", "unknown", used=None)

    totals = fleet.select().totals
    assert (counts(totals), totals) == ((1, 1, 1, 1), fleet.select(show="idle").totals)
    assert (totals.measured, totals.used, totals.burst) == (4000, 2020, 5000)
    assert fleet.shown(show="bursting") == ["a/0", "a/1"]
    assert fleet.shown(show="idle") == fleet.shown(show="underused") == ["a/1", "a/2"]
    assert fleet.shown(show="closed") == ["b/1"]
    assert fleet.shown(show="nonsense") == fleet.shown()

    totals = fleet.select(namespace="team").totals
    assert (counts(totals), totals.used) == ((1, 0, 0, 0), 2000)
    assert fleet.shown(namespace="team", show="idle") == []
    fleet.placer.forget("wide")
    assert counts(fleet.select().totals) == (0, 1, 1, 1)


def test_both_orders_rank_by_the_gpus_that_are_shown():
    fleet = Fleet(a=inventory(8000, 80000), b=inventory(8000, 8000))
    fleet.run("a", "train-a", share=6000)
    fleet.run("b", "train-b", share=4000)
    fleet.run("b", "filler", gpus=(1,), namespace="other", share=8000)
    assert [fleet.shown(sort=order)[0] for order in ("free", "allocated")] == ["a/0", "b/0"]
    for narrow in ({"q": "train"}, {"q": "gpu-0"}, {"namespace": "team"}):
        assert fleet.shown(sort="free", **narrow) == ["b/0", "a/0"]
        assert fleet.shown(sort="allocated", **narrow) == ["a/0", "b/0"]


def test_a_search_takes_words_and_puts_whole_names_first():
    fleet = Fleet(**{f"n-{n}": inventory(8000, make_gpu(model="Tesla T4")) for n in range(23)})
    for n in range(22):
        fleet.run(f"n-{n}", f"train-1{n}")
    fleet.run("n-22", "train-1", gpus=(1,))
    assert fleet.shown(q="train-1")[:2] == fleet.shown(q="team/train-1")[:2] == ["n-22/1", "n-0/0"]
    assert fleet.shown(q="t4  TRAIN") == fleet.shown(q="gpu-1 n-22") == ["n-22/1"]
    assert fleet.shown(q="train-1 nothing") == []


def test_a_search_tells_a_tenant_nothing_of_other_names_not_even_by_its_order():
    fleet = Fleet(a=inventory(8000), b=inventory(8000))
    fleet.run("a", "job-a")
    fleet.run("b", "job-b")
    fleet.run("b", "job", namespace="other")
    assert fleet.shown(q="job") == ["b/0", "a/0"]
    assert fleet.shown(q="job", namespace="team") == ["a/0", "b/0"]
    assert fleet.shown(q="job other", namespace="team") == []


def test_the_teams_put_a_whole_name_first_too():
    cluster = ServedCluster(a=inventory(8000))
    for namespace in ("deep-speech", "speech", "vision"):
        (own := pod(gpumem=1000)).metadata.namespace = namespace
        cluster.run(own)
    found = lists.teams(cluster.placer, (), Query.of({"q": "speech"}))
    assert [team.namespace for team in found] == ["speech", "deep-speech"]


def test_reserved_gpus_are_closed_and_unified_ones_fit_only_the_free_ram():
    cluster = ServedCluster(
        a=inventory(9000), b=inventory(make_gpu(8000, unified=True), ram_mib=3000)
    )
    cluster.run(pod(gpumem=2000), ["a"])
    cluster.pending(pod(gpumem=8500))
    cluster.wait(Rules.reserve_after_seconds + 1)
    fleet = sorted(result_of(Summaries(cluster.placer).read()), key=lambda node: node.name)
    assert [(node.most_free, node.totals.closed) for node in fleet] == [(0, 1), (3000, 0)]


@pytest.mark.parametrize(
    ("seconds", "timeout", "fate", "words"),
    [
        (None, 40, "evict", None),
        (19, 40, "evict", None),
        (299, None, "", None),
        (300, None, "", "idle for 5m, with no timeout"),
        (20, 40, "evict", "idle for 20s of 40s: will be evicted"),
        (349, 40, "gang", "idle for 5m49s of 40s: kept by its gang"),
        (349, 40, "of a newer agent", "idle for 5m49s of 40s"),
    ],
)
def test_what_is_said_of_an_idle_pod(seconds, timeout, fate, words):
    own = reading(idle_seconds=seconds, idle_timeout_seconds=timeout, idle_fate=fate)
    assert (own.idleness_in_words() if own.is_idle else None) == words


class Agents:
    """Stands for the API server, which relays to them."""

    def __init__(self):
        self.asked = []

    async def call(self, method, path, query, headers):
        self.asked.append(query["node"])
        if query["node"] == "n-7":
            raise ApiError(503, "no answer")
        return msgspec.json.encode({"gpu-0": GpuReading(77, [])})


@contextlib.contextmanager
def surveyed(count):
    """Gives the survey, the nodes that it has asked, and a function that lets time pass."""
    agent = inventory(8000, agent="gpuslice/pods/agent:9401")
    fleet = Fleet(**{f"n-{n}": agent for n in range(count)}, empty=agent)
    for n in range(count):
        fleet.run(f"n-{n}", f"p-{n}", namespace="team" if n else "small")
    nodes, loop, agents = result_of(fleet.summaries.read()), VirtualLoop(0), Agents()

    def wait(seconds, *viewed):
        for _ in range(seconds // 3):
            for namespace in viewed:
                survey.note_viewer(namespace)
            loop.run_for(3)

    with virtual_world(loop, 0):
        key = SimpleNamespace(issue=AsyncMock(return_value="pass"))
        loop.spawn((survey := Survey(agents, key, lambda: nodes)).run())
        yield survey, agents.asked, wait
        loop.cancel_all()


def test_agents_are_read_only_while_someone_looks_and_only_for_what_she_sees():
    with surveyed(300) as (survey, asked, wait):
        wait(60)
        assert asked == []
        wait(6, "small")
        assert asked == ["n-0"]
        wait(6, "")
        assert set(asked) == {f"n-{n}" for n in range(300)}
        assert msgspec.structs.astuple(survey.coverage(""))[:2] == (300, 299)
        assert msgspec.structs.astuple(survey.coverage("small"))[:2] == (1, 1)

        wait(12)
        asked.clear()
        wait(300)
        assert (asked, survey.readings) == ([], {})


@pytest.mark.parametrize("viewed", [[""], ["", "team", "small"]])
def test_a_larger_fleet_and_more_viewers_cost_no_more_calls_a_second(viewed):
    with surveyed(700) as (survey, asked, wait):
        wait(3, *viewed)
        assert len(asked) <= 64 * 3 + 32
        wait(12, *viewed)
        assert len(survey.readings) == 700
        asked.clear()
        wait(120, *viewed)
        assert len(set(asked)) == 700
        assert len(asked) <= 8 * 120
        assert 80 < survey.coverage("").age_seconds <= 700 / 8 + 4
