"""Plans keep their pods' rules and outlive their leader, under the real scheduler.

tests/simulation has the same cases, so only those that rest on the scheduler's own ways are quick.
"""

import asyncio

import pytest

from gpuslice.kube import paths
from gpuslice.scheduling.state.vacancies import VACANCY_SECONDS
from tests.builders import container
from tests.cluster.environment import gpus
from tests.cluster.teams import new_team
from tests.cluster.test_gangs import NO_ROOM, all_bound, gang, with_cpus
from tests.cluster.test_guarantees import guarantee
from tests.cluster.test_order import bound_names, only_on, pending
from tests.cluster.test_preemption import a_later_pod_preempts, evicted, fill, leaving
from tests.cluster.test_resizing import edit
from tests.simulation.manifests import HOST, RACK, apart_from, host_port, near
from tests.waiting import eventually

slow = pytest.mark.slow
WHOLE = 24000


async def racks(env, count, nodes, gpus_each=1):
    """Returns the names of the nodes, rack after rack."""
    names = {f"r{rack}-n{node}": f"r{rack}" for rack in range(count) for node in range(nodes)}
    await env.add_nodes(**dict.fromkeys(names, gpus(gpus_each)))
    for name, rack in names.items():
        await env.api.patch(paths.named(paths.NODES, name), {"metadata": {"labels": {RACK: rack}}})
    return list(names)


async def take(env, nodes, each=1):
    pods = {
        f"on-{node}-{n}": {"gpus": 1, "spec": only_on(node)} for node in nodes for n in range(each)
    }
    await fill(env, **pods)


async def urgent(env, *rules, spec=None):
    spec = {"containers": [container()]} | await env.priority(100) | (spec or {})
    for rule in rules:
        rule(spec)
    return {"gpus": 1, "model": "A10", "labels": {"app": "urgent"}, "spec": spec}


async def let_go(env, victims):
    for name in victims:
        await env.delete(name)
        await env.release(name)


async def all_victims(env, count):
    """Lets them end, once it is sure that no more are evicted."""
    victims = await evicted(env, count) if count else set()
    await a_later_pod_preempts(env)
    assert len(await leaving(env)) == count
    await let_go(env, victims)
    return victims


async def test_workers_that_must_be_near_their_leader_start_with_it(env):
    await env.add_nodes(a=gpus(8))
    near("leader", HOST)(spec := {})
    workers = await gang(env, "g", 4, count=3, gpus=1, spec=spec)
    await env.refusal(workers[-1], "affinity")
    await env.create("leader", gang="g", gang_size=4, gpus=1, labels={"app": "leader"})
    assert await all_bound(env, ["leader", *workers]) == ["a"] * 4


async def test_a_gang_that_needs_one_rack_evicts_in_one_rack(env):
    await take(env, await racks(env, 2, nodes=2))
    members = await gang(env, "g", 2, **await urgent(env, near("urgent", RACK)))
    await all_victims(env, 2)
    assert len({node[:2] for node in await all_bound(env, members)}) == 1
    assert await leaving(env) == set()


async def test_the_next_leader_evicts_the_rest_of_a_gang(env, proxy):
    await env.add_nodes(a=gpus(8), b=gpus(8), c=gpus(8))
    await all_bound(env, members := await gang(env, "g", 24, gpus=1, finalizer=True))
    extender, is_dead = env.cluster.processes["extender"], asyncio.Event()

    async def die_at_the_first_eviction(send):
        answer = await send()
        if not is_dead.is_set() and await leaving(env):
            is_dead.set()
            extender.kill()
        return answer

    proxy.meddle = die_at_the_first_eviction
    await env.create("urgent", **await urgent(env))
    await eventually(is_dead.is_set)
    assert len(await leaving(env)) < len(members)
    await env.restart_extender()
    await let_go(env, await evicted(env, len(members)))
    await env.bound("urgent")


@slow
async def test_a_gang_that_no_rack_can_hold_evicts_nobody(env):
    await take(env, await racks(env, 3, nodes=2))
    members = await gang(env, "g", 4, **await urgent(env, near("urgent", RACK)))
    await env.refusal(members[-1], NO_ROOM)
    await all_victims(env, 0)


@slow
async def test_a_gang_whose_members_share_a_host_port_evicts_nobody_on_one_node(env):
    await take(env, await racks(env, 1, nodes=1, gpus_each=2), each=2)
    members = await gang(env, "g", 2, **await urgent(env, host_port(8080)))
    await env.refusal(members[-1], NO_ROOM)
    await all_victims(env, 0)


@slow
async def test_a_gang_clears_a_rack_although_two_racks_have_a_free_gpu(env):
    await take(env, (await racks(env, 2, nodes=2))[::2])
    members = await gang(env, "g", 2, **await urgent(env, near("urgent", RACK)))
    await all_victims(env, 1)
    await all_bound(env, members)


@slow
async def test_replicas_that_avoid_each_other_evict_one_pod_on_each_node(env):
    await take(env, await racks(env, 1, nodes=4, gpus_each=4), each=4)
    asks, replicas = await urgent(env, apart_from("urgent")), [f"urgent-{n}" for n in range(4)]
    for name in replicas:
        await env.create(name, **asks)
    await all_victims(env, 4)
    await all_bound(env, replicas)
    assert await leaving(env) == set()


@slow
async def test_replicas_evict_only_for_as_many_as_the_cpus_can_run(env):
    await take(env, await racks(env, 1, nodes=1, gpus_each=4), each=4)
    node = await env.api.get(paths.named(paths.NODES, "r0-n0"), dict)
    cpus = int(node["status"]["allocatable"]["cpu"]) * 5 // 8
    asks, replicas = await urgent(env, spec=with_cpus(cpus)), {f"urgent-{n}" for n in range(4)}
    for name in replicas:
        await pending(env, name, **asks)
    await all_victims(env, 1)

    async def placed():
        return replicas & await bound_names(env)

    assert len(await eventually(placed)) == 1
    assert await leaving(env) == set()


async def vacancies_end(env):
    async def have_ended():
        return "vacancy" not in await env.gpuslice("nodes", "-ojson")

    await eventually(have_ended, 2 * VACANCY_SECONDS, least_pause=5)


@slow
async def test_a_member_keeps_its_priority_after_a_restart_and_a_replacement(env):
    await env.add_nodes(a=gpus(3))
    asks = await urgent(env)
    await all_bound(env, await gang(env, "g", 2, **asks))
    await env.restart_extender()
    await env.delete("g-0")
    await env.run("again", gang="g", gang_size=2, **asks)
    await env.delete("again")
    await vacancies_end(env)
    await take(env, ["a"], each=2)
    await env.create("once-more", gang="g", gang_size=2, **asks)
    await all_victims(env, 1)
    await env.bound("once-more")


@slow
async def test_gangs_reserve_once_each_and_not_at_all_if_a_member_fits_no_node(env):
    await env.restart_extender("--reserve-after-seconds=1")
    await env.add_nodes(a=gpus(4), later=gpus(model="Later"))
    for name in ("one", "two"):
        await all_bound(env, await gang(env, name, 2, gpus=1, model="A10"))
        await env.delete(f"{name}-1")
    await vacancies_end(env)
    await take(env, ["a"], each=2)
    await env.create("launcher", gang="job", gang_size=2, spec=only_on("nowhere"))
    await pending(env, "worker", gang="job", gang_size=2, gpus=1, model="A10")
    await env.run("on-later", model="Later")
    for name in ("one", "two"):
        await pending(env, f"{name}-1", gang=name, gang_size=2, gpus=1, model="A10")
    await eventually(lambda: env.events("one-1", "GPUReserved"))
    # Each of these takes the reservation over in a later pass through the queue.
    for priority in (1, 2, 3):
        polite = await env.priority(priority, preemptionPolicy="Never")
        await env.create(name := f"later-{priority}", model="Later", spec=polite)
        await eventually(lambda name=name: env.events(name, "GPUReserved"))
    counts = [len(await env.events(name, "GPUReserved")) for name in ("one-1", "two-1", "worker")]
    assert counts == [1, 0, 0]


@slow
async def test_a_large_pod_starts_once_each_small_pod_of_its_node_has_ended(env):
    await env.restart_extender("--reserve-after-seconds=1")
    await env.add_nodes(**dict.fromkeys("abcd", gpus(8)))
    for number in range(32):
        await env.run(f"small-{number}", gpus=1)
    await env.create("large", gpus=8)
    for number in range(32, 36):
        await env.create(f"small-{number}", gpus=1)
    await eventually(lambda: env.events("large", "GPUReserved"))
    for number in range(32):
        await env.delete(f"small-{number}")
        await env.create(f"small-{number + 36}", gpus=1)
    await env.bound("large")
    assert len(await env.events("large", "GPUReserved")) == 1


@pytest.fixture
async def borrowers(env):
    await guarantee(env, 2 * WHOLE)
    await guarantee(team := await new_team(env), 0)
    return team


@slow
async def test_the_replacement_of_a_borrower_does_not_reserve_the_reclaimed_gpu(env, borrowers):
    await env.restart_extender("--reserve-after-seconds=1")
    await env.add_nodes(a=gpus(), later=gpus(model="Later"))
    asks = await urgent(env)
    await borrowers.run("borrower", finalizer=True, **asks)
    await borrowers.run("on-later", model="Later", spec=asks["spec"])
    await env.create("owner", model="A10")
    victims = await evicted(borrowers, 1)
    await pending(borrowers, "replacement", **asks)
    await borrowers.create("later", model="Later")
    await eventually(lambda: borrowers.events("later", "GPUReserved"))
    await let_go(borrowers, victims)
    await env.bound("owner")
    assert await borrowers.events("replacement", "GPUReserved") == []


@slow
async def test_an_owner_reclaims_from_a_node_that_a_borrower_has_reserved(env, borrowers):
    await env.restart_extender("--reserve-after-seconds=1")
    await env.add_nodes(a=gpus(2))
    await take(borrowers, ["a"], each=2)
    await borrowers.create("large", gpus=2)
    await eventually(lambda: borrowers.events("large", "GPUReserved"))
    await env.create("owner", gpus=1)
    await let_go(borrowers, await evicted(borrowers, 1))
    await env.bound("owner")
    assert await borrowers.events("large", "GPUReservationLapsed") == []


@slow
async def test_an_owner_reclaims_a_pod_that_its_siblings_growth_has_made_a_borrower(env):
    await env.add_nodes(a=gpus(), b=gpus())
    await guarantee(env, WHOLE)
    await guarantee(team := await new_team(env), 16000)
    await team.running("growing", gpumem=8000, spec=only_on("a"))
    await team.running("sibling", gpumem=8000, spec=only_on("b"), finalizer=True)
    await pending(env, "owner", gpus=1, spec=only_on("b"))
    await a_later_pod_preempts(await new_team(env))
    assert await leaving(team) == set()
    await edit(team, "growing", gpumem=12000)
    assert await evicted(team, 1) == {"sibling"}


@slow
async def test_an_owner_does_not_wait_a_day_for_a_borrower_if_another_can_go(env, borrowers):
    await env.add_nodes(a=gpus(2))
    day = {"terminationGracePeriodSeconds": 86400}
    await borrowers.running("slow", gpus=1, spec=day, finalizer=True)
    await borrowers.running("quick", gpus=1)
    await borrowers.delete("slow", options=None)
    await env.run("owner", gpus=1)
    assert await bound_names(borrowers) == {"slow"}
