"""What the page shows, held against the full views that the commands use."""

import asyncio
import copy
import random

import msgspec
import pytest

from extender.page.fleet_view import FleetViews, PageSources
from extender.page.view_cache import PART, Effort, ViewCache
from extender.page.views.pending import PendingSummaries
from extender.page.views.query import Query, natural
from extender.page.views.selection import select_nodes
from extender.page.views.summaries import Summaries
from gpuslice.access.key import AccessKey
from gpuslice.allocations.assignment import Assignment
from gpuslice.allocations.disruption import AllocatedPod
from gpuslice.explain.quotas import Bounds
from gpuslice.gpus.allocation import Load
from gpuslice.gpus.readings import GpuReading
from gpuslice.objects import names
from gpuslice.objects.node import Node
from gpuslice.runtime.program import running
from gpuslice.scheduling.overview import node_view_now, overview_later
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.state.cluster_state import Rules
from gpuslice.scheduling.steps import SteppedSearch
from gpuslice.teams.quota import MEMORY, Allowance, Limit
from tests.builders import inventory, make_gpu
from tests.seeds import seeds
from tests.unit.extender.pools import stored
from tests.waiting import eventually


def finished(work):
    list(counted := SteppedSearch(work))
    return counted.result


def selected(placer, query):
    fleet = finished(Summaries(placer).read())
    return finished(select_nodes(fleet, query, lambda node: node_view_now(placer, (), node)))


def change(placer, chance):
    node, uid = f"n-{chance.randrange(12)}", f"p{chance.randrange(40)}"
    if node not in placer.ledger.inventories or chance.random() < 0.1:
        gpus = (
            make_gpu(size, model=f"M{size}", cordoned=chance.random() < 0.2, max_containers=2)
            | {"outside_mib": chance.choice([0, 500])}
            for size in chance.choices([8000, 24000], k=3)
        )
        placer.ledger.set_inventory(node, inventory(*gpus, problem="no" * (chance.random() < 0.2)))
    elif uid in placer.ledger.uids:
        placer.forget(uid)
    else:
        load = Load(2000, 100, 1, True) if chance.random() < 0.2 else Load(2000, 0, 1)
        team, loads = chance.choice("xy"), {f"gpu-{chance.randrange(3)}": load}
        placer.allocated_pods.put(AllocatedPod(uid, team, uid, 0, "", {}, 0, True, False))
        placer.ledger.allocate(uid, Assignment(node, loads))


@pytest.mark.parametrize("seed", seeds(30, quick=5))
def test_the_totals_are_those_of_the_full_views_while_the_fleet_changes(seed):
    chance, placer = random.Random(seed), Placer(Rules())
    summaries = Summaries(placer)
    for _ in range(30):
        for _ in range(5):
            change(placer, chance)
        query = Query(*map(chance.choice, (["", "x"], ["", "M8000"], ["", "p1", "n-1", "m24"])))
        left = chance.choice([0, 3000, 10**6])
        bounds = Bounds(Allowance([(Limit("q", "k", "", MEMORY, left, ()), left)]))
        fleet = finished(summaries.read())
        work = select_nodes(fleet, query, lambda node: node_view_now(placer, (), node), bounds)
        totals = finished(work).totals

        gpus = [
            (node, gpu, [t for t in gpu.occupants if query.shows(t.namespace, t.name, *about)])
            for node in overview_later(placer)()
            for gpu in node.gpus
            if query.model in ("", gpu.model)
            and (about := (node.name, gpu.model))
            and query.finds(
                *about, *(t.name for t in gpu.occupants if query.namespace in ("", t.namespace))
            )
        ]
        shown = [gpu for _, gpu, own in gpus if own or not query.namespace]
        assert (totals.gpus, totals.capacity) == (len(shown), sum(g.memory_mib for g in shown))
        assert totals.booked == sum(each.memory_mib for *_, own in gpus for each in own)
        largest = (bounds.largest_on(node, gpu)[0] for node, gpu, _ in gpus)
        assert totals.largest_fit == max(largest, default=0)

    listed = [each.name for each in selected(placer, Query.of({"q": " N-"})).nodes]
    assert listed == sorted(placer.ledger.inventories, key=lambda name: int(name[2:]))


@pytest.mark.parametrize("seed", seeds(30, quick=5))
def test_a_summary_agrees_with_the_full_view_on_what_fits_and_what_is_closed(seed):
    chance, placer = random.Random(seed), Placer(Rules())
    summaries = Summaries(placer, ["tolerated"])
    for _ in range(150):
        change(placer, chance)
        node = {
            "metadata": {"name": f"n-{chance.randrange(12)}"},
            "spec": {
                "unschedulable": chance.random() < 0.1,
                "taints": [
                    {"key": chance.choice(["x", *["tolerated"] * 5]), "effect": "NoSchedule"}
                ],
            },
            "status": {"allocatable": {"pods": "9", names.SLOT: chance.choice("09999")}},
        }
        placer.facts.put_node(msgspec.convert(node, Node), 0)
        for summary in finished(summaries.read()):
            view = node_view_now(placer, ["tolerated"], summary.name)
            assert [(gpu.fits, gpu.is_closed, gpu.allocated) for gpu in summary.gpus] == [
                (view.largest_on(gpu)[0], bool(view.why_closed(gpu)), gpu.allocated_mib)
                for gpu in view.gpus
            ]


def test_a_pending_pod_is_read_again_only_if_it_asks_for_something_else():
    unbound = {"p": stored(gpumem=2000)}
    summaries = PendingSummaries(Placer(Rules()), unbound)

    def with_annotation(key, value):
        unbound["p"] = copy.deepcopy(unbound["p"])
        unbound["p"].metadata.annotations[key] = value
        return finished(summaries.read())[0]

    first = with_annotation(names.WOKEN, "1")
    assert with_annotation(names.WOKEN, "2").request is first.request
    assert with_annotation(names.GPUMEM, "3000").demand.memory_mib == 3000


async def test_a_hurried_view_does_not_wait_for_a_slow_agent():
    answers = asyncio.Event()

    class SlowApi:
        async def call(self, *_, **__):
            await answers.wait()
            return msgspec.json.encode({"gpu-0": GpuReading(77, [])})

    placer = Placer(Rules())
    placer.ledger.set_inventory("a", inventory(8000, agent="gpuslice/pods/agent:9401"))
    (key := AccessKey(None)).take("key")
    views, query = FleetViews(SlowApi(), key, placer, PageSources()), Query(is_hurried=True)
    view = await views.build(query, Effort(asyncio.Lock()), is_connected=True)
    assert view.awaits_agents
    answers.set()
    await eventually(lambda: not view.awaits_agents)
    assert view.fleet.nodes[0].gpus[0].used_mib == 77


async def test_a_pod_that_cannot_be_summed_up_does_not_end_the_extender(caplog):
    views = FleetViews(None, None, Placer(Rules()), PageSources({"p": "no pod"}))
    async with running(views.keep_summaries()):
        await eventually(lambda: "summing up the fleet" in caplog.text)


def test_numbers_in_names_are_sorted_by_their_value():
    ordered = ["a", "a-1", "a-2-b9", "a-2-b10", "a-10", "b"]
    assert sorted(set(ordered), key=natural) == ordered


@pytest.mark.parametrize("text", ["", "0", "-3", "x", "1.5", "\N{SUPERSCRIPT TWO}"])
def test_a_page_that_is_no_number_is_the_first(text):
    assert Query.of({"page": text, "teamsPage": text}) == Query()


@pytest.mark.parametrize(("viewers", "views"), [(1, 1), (50, 1), (10, 10), (50, 25)])
async def test_renewing_views_takes_the_same_part_of_the_time_for_any_number(viewers, views):
    now, builds, cost = 0.0, [], 0.1

    async def build(key, effort):
        builds.append((now, key))
        effort.seconds = cost
        return key

    cache = ViewCache(build, lambda: now)
    while now < 600:
        keys = [viewer % views for viewer in range(viewers)]
        assert [each for each, _ in await asyncio.gather(*map(cache.get, keys))] == keys
        now += 3
    renewed = [key for at, key in builds if at > 10]
    assert 0.6 * PART < len(renewed) * cost / 600 <= 1.1 * PART
    assert set(renewed) == set(range(views))
