"""The real placer, binder and pod handler, under any order of calls, faults and restarts."""

import asyncio
import contextlib
import math
import random

import msgspec
import pytest

from benchmarks.recount import count
from extender.execution.binder import Binder
from extender.execution.gangs import GangScheduler
from extender.execution.requeue import Requeuer
from extender.execution.resizer import Resizer
from extender.metrics.registry import Metrics
from extender.watches.event_handlers import PodHandler
from gpuslice.allocations.resizing import acknowledgement
from gpuslice.kube.client import ApiError
from gpuslice.kube.events import Events
from gpuslice.objects import names
from gpuslice.scheduling.actions import attempts
from gpuslice.scheduling.placer import CannotPlace, Placer
from gpuslice.scheduling.state.cluster_state import Rules
from tests.builders import container, inventory, manifest, sidecar
from tests.mig import h100s
from tests.seeds import seeds
from tests.unit.extender.scripted_api import ScriptedApi, decode

NODES = {"a": inventory(8000, 16000), "b": inventory(8000)}
MIG_NODES = {"a": h100s(), "b": inventory(8000)}
ASKS = [
    {"gpumem": 5000},
    {"gpumem": 3000, "gpucores": 60},
    {"gpumem": "50%", "gpus": 2, "policy": "spread"},
    {"gpumem": 1000, "gpucores": 100},
    {"gpus": 1},
    *[{"gpumem": 4000, "gang": "pair", "gang_size": 2}] * 3,
    {"gang": "pair", "gang_size": 2},
    {
        "gpumem": 3000,
        "annotations": {"gpuslice.io/gpumem.side": 2000, "gpuslice.io/gpumem.init": 6000},
        "spec": {"initContainers": [sidecar("side"), container("init")]},
    },
]
MIG_ASKS = [
    *({"gpumem": mib} for mib in (5000, 15000, 30000, 60000)),
    {"gpumem": 3000, "gpucores": 50},
    {"gpumem": 15000, "gpus": 2, "isolation": "required"},
    *[{"gpumem": 30000, "gang": "pair", "gang_size": 2}] * 2,
    {"gpumem": 4000, "gang": "pair", "gang_size": 2},
    {
        "gpumem": 9000,
        "annotations": {"gpuslice.io/gpumem.side": 15000, "gpuslice.io/gpumem.init": 30000},
        "spec": {"initContainers": [sidecar("side"), container("init")]},
    },
]


def fresh_placer(nodes):
    placer = Placer(Rules())
    for name, gpus in nodes.items():
        placer.ledger.set_inventory(name, gpus)
    return placer


class Simulation:
    def __init__(self, seed, nodes, asks):
        self.nodes, self.asks = nodes, asks
        self.gpu_nodes = [
            {"metadata": {"name": name}, "spec": msgspec.to_builtins(gpus.spec())}
            for name, gpus in nodes.items()
        ]
        self.random = random.Random(seed)
        self.api = ScriptedApi()
        self.tasks = []
        # The scheduler's copies, which go out of date.
        self.queue = []
        self.chosen = {}
        self.created = 0
        self.ever_bound = set()
        self.checked_version = 0
        self.resizing = None

    def spawn(self, job):
        async def quietly():
            with contextlib.suppress(CannotPlace, ApiError):
                await job()

        self.tasks.append(asyncio.ensure_future(quietly()))
        return self.tasks[-1]

    def pick(self, items):
        return self.random.sample(list(items), min(len(items), 1))

    async def step(self, action):
        if asyncio.iscoroutine(result := action()):
            await result
        for _ in range(4):
            await asyncio.sleep(0)
        if self.checked_version == self.api.version:
            return
        self.checked_version = self.api.version
        assert count(self.gpu_nodes, self.api.pods.values()).overbooked() == []
        self.ever_bound |= {pod.metadata.uid for pod in self.api.unfinished() if pod.spec.node_name}

    def create(self):
        for name in self.pick(sorted({f"p{n}" for n in range(8)} - self.api.pods.keys())):
            pod = manifest(name, **self.random.choice(self.asks))
            self.created += 1
            pod["metadata"] |= {"namespace": "test", "uid": f"u{self.created}"}
            self.api.store(pod)

    def filter(self):
        for pod in self.pick([pod for pod in self.api.unfinished() if not pod.spec.node_name]):
            nodes = self.random.sample(list(self.nodes), self.random.randint(1, len(self.nodes)))
            if self.random.random() < 0.5:
                self.placer.prioritize(pod, nodes, now=0)
            else:
                self.spawn(lambda pod=pod, nodes=nodes: self.ask(pod, nodes))
            self.queue = [*self.queue[-3:], pod]

    async def ask(self, pod, nodes):
        await self.requeuer.dispatch()
        for node in (await self.gangs.filter(pod, nodes))[0][:1]:
            self.chosen[pod.metadata.uid] = node

    async def wait_and_bind(self, pod, node):
        await self.gangs.wait_for_the_others(pod, node)
        await self.binder.bind(pod, node)

    def filter_again(self):
        for pod in self.pick(self.queue):
            self.spawn(lambda pod=pod: self.ask(pod, list(self.nodes)))

    def bind(self):
        for pod in self.pick(self.queue):
            node = self.random.choice([*self.nodes, *[self.chosen.get(pod.metadata.uid, "a")] * 2])
            self.spawn(lambda pod=pod, node=node: self.wait_and_bind(pod.metadata, node))

    def advance_a_call(self):
        for call in self.pick([call for call in self.api.calls if not call.reply.done()]):
            if call.has_run:
                call.answer(call.outcome)
                self.api.calls.remove(call)
            else:
                call.run()

    def time_a_call_out(self):
        for call in self.pick(self.api.calls):
            call.answer(ApiError(0, "timed out"))

    def land_an_abandoned_call(self):
        for call in self.pick([call for call in self.api.calls if call.reply.done()]):
            self.api.calls.remove(call)
            if not call.has_run:
                call.run()

    def refuse_a_call(self):
        for call in self.pick([call for call in self.api.calls if not call.has_run]):
            self.api.calls.remove(call)
            call.answer(ApiError(429, "too many requests"))

    def expire(self):
        self.gangs.expire(math.inf)
        self.placer.expire_holds(math.inf)

    def settle(self):
        self.spawn(lambda: self.binder.settle(math.inf))

    def edit(self):
        for pod in self.pick(self.api.pods.values()):
            self.api.store(pod)

    def resize(self):
        for pod in self.pick(
            [p for p in self.api.pods.values() if names.ALLOCATION in p["metadata"]["annotations"]]
        ):
            amounts = {
                names.GPUMEM: self.random.choice(["1000", "4000", "8000"]),
                names.GPUCORES: self.random.choice(["0", "50", "100"]),
            }
            pod["metadata"]["annotations"] |= amounts | {names.RESIZE: f"0-{self.api.version}"}
            self.api.store(pod)

    def acknowledge(self):
        """As the agents do, and perhaps for an edit that has been overtaken since."""
        shrunk = tuple(acknowledgement(pod.metadata) for pod in self.api.unfinished())
        for name, gpus in self.nodes.items():
            self.placer.ledger.set_inventory(name, msgspec.structs.replace(gpus, shrunk=shrunk))

    def write_resizes(self):
        if not self.resizing or self.resizing.done():
            self.resizing = self.spawn(lambda: self.resizer.step(1e18))

    def finish(self):
        for pod in self.pick([pod for pod in self.api.pods.values() if decode(pod).spec.node_name]):
            self.api.store(pod | {"status": {"phase": "Succeeded"}})

    def delete(self):
        for name in self.pick(self.api.pods):
            self.api.delete(name)

    def deliver(self):
        if self.api.events:
            deleted, pod = self.api.events.pop(0)
            (self.handler.deleted if deleted else self.handler.changed)(pod)

    async def relist(self, meanwhile=8):
        pods = self.api.unfinished()
        self.api.events.clear()
        for _ in range(meanwhile):
            actions = [self.create, self.filter, self.bind, *[self.advance_a_call] * 3]
            await self.step(self.random.choice(actions))
        for pod in pods:
            self.handler.changed(pod)
        self.handler.listed({pod.metadata.uid for pod in pods})

    async def stop(self):
        for task in self.tasks:
            task.cancel()
        for outcome in await asyncio.gather(*self.tasks, return_exceptions=True):
            assert not isinstance(outcome, Exception)
        self.tasks.clear()

    async def restart(self):
        """The old process's calls stay in the API server, and may still land."""
        await self.stop()
        self.placer = fresh_placer(self.nodes)
        self.binder, self.handler = (
            Binder(self.api, self.placer, lambda: asyncio.sleep(0)),
            PodHandler(self.placer),
        )
        self.requeuer = Requeuer(self.api, self.placer, Metrics(self.placer), self.handler.unbound)
        self.gangs = GangScheduler(self.api, self.placer, self.requeuer)
        tools = self.requeuer, Events(self.api, "test"), Metrics(self.placer)
        self.resizer = Resizer(self.api, self.placer, *tools, lambda: asyncio.sleep(0))
        await self.relist(meanwhile=0)
        self.placer.resizes.take_over()
        starting = self.spawn(lambda: self.binder.take_over(self.handler.contested()))
        while not starting.done():
            await self.step(self.advance_a_call)
            if self.random.random() < 0.05:
                await self.step(self.land_an_abandoned_call)

    async def calm_down(self):
        for pod in self.api.pods.values():
            pod["metadata"]["annotations"].pop(names.RESIZE, None)
            self.api.store(pod)
        for last in (self.expire, self.settle, self.expire):
            await self.step(last)
            while self.api.calls or self.api.events or not all(t.done() for t in self.tasks):
                calls = self.advance_a_call, self.land_an_abandoned_call
                for action in (*calls, self.deliver, self.expire):
                    await self.step(action)
        # As if the scheduler had not come for them.
        for uid in list(self.placer.grants):
            self.placer.forget(uid)


WEIGHTS = {
    Simulation.create: 8,
    Simulation.filter: 12,
    Simulation.filter_again: 2,
    Simulation.bind: 14,
    Simulation.advance_a_call: 30,
    Simulation.time_a_call_out: 5,
    Simulation.land_an_abandoned_call: 2,
    Simulation.refuse_a_call: 1,
    Simulation.expire: 2,
    Simulation.settle: 2,
    Simulation.edit: 1,
    Simulation.resize: 5,
    Simulation.acknowledge: 2,
    Simulation.write_resizes: 8,
    Simulation.finish: 1,
    Simulation.delete: 4,
    Simulation.deliver: 10,
    Simulation.relist: 1,
    Simulation.restart: 1,
}


@pytest.mark.parametrize(
    ("nodes", "asks", "seed"),
    [
        *seeds(40, quick=10, after=(NODES, ASKS)),
        *seeds(15, quick=4, after=(MIG_NODES, MIG_ASKS)),
    ],
)
async def test_no_gpu_is_ever_overbooked_and_no_share_leaks(nodes, asks, seed):
    simulation = Simulation(seed, nodes, asks)
    await simulation.restart()
    for action in simulation.random.choices(list(WEIGHTS), list(WEIGHTS.values()), k=1200):
        await simulation.step(action.__get__(simulation))
    await simulation.calm_down()
    await simulation.stop()

    rebuilt = fresh_placer(nodes)
    for pod in simulation.api.unfinished():
        rebuilt.observe(pod)
    ledger = simulation.placer.ledger
    assert simulation.ever_bound
    attempts.drop_the_unseen(simulation.placer, math.inf)
    assert simulation.placer.gangs.of_pod.keys() == rebuilt.gangs.of_pod.keys()
    assert (simulation.placer.choices, simulation.placer.writes) == ({}, {})
    assert set(ledger.uids) == set(rebuilt.ledger.uids)
    assert ledger.states() == rebuilt.ledger.states()
    counted = count(simulation.gpu_nodes, simulation.api.pods.values())
    free = counted.free_placements() | {
        gpu: size - counted.memory[gpu] for gpu, size in counted.capacity.items()
    }
    assert ledger.gpu_arrays(list(nodes)).free_memory.tolist() == [
        free.get((node, gpu.id), 0) for node, own in nodes.items() for gpu in own.cards
    ]
