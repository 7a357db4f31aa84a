"""Pods with one to three seeded causes, on seeded fleets."""

import os
import random

import pytest

from gpuslice.kube import paths
from gpuslice.runtime.program import for_each
from tests.builders import container, manifest
from tests.cluster import fleets
from tests.cluster.advice import advice_for, follow, kinds_in
from tests.cluster.environment import gpus
from tests.cluster.teams import new_team
from tests.waiting import eventually

NODES_BY_SEED = 40, 6, 120, 300
SEEDS = range(int(os.environ.get("GPUSLICE_FLEET_SEEDS", len(NODES_BY_SEED))))
PORT = [{"containerPort": 80, "hostPort": 8080}]
KINDS = [{"size": 24000}, {"size": 15000, "model": "Tesla T4"}, {"size": 40000, "model": "A100"}]
# Each alone keeps a pod off every node. By cause, the kind that must be named for it.
CAUSES = {
    "size": "cards",
    "count": "cards",
    "model": "cards",
    "memory": "room",
    "cores": "room",
    "cpu": "cpu",
    "ram": "memory",
    "quota": "quota",
    "selector": "selector",
    "affinity": "affinity",
    "taint": "taint",
    "cordon": "taint",
    "port": "ports",
    "anti-affinity": "podAffinity",
}
# These would take each other's place in the manifest.
RIVALS = [{"size", "memory"}, {"taint", "cordon", "selector"}]


async def build_fleet(env, others, chance, count):
    """A neighbour on every GPU leaves at most 14000 MiB and 70 cores of it, and holds the port."""
    layouts = {
        f"n-{n}": gpus(chance.choice([1, 2, 4]), **chance.choice(KINDS)) for n in range(count)
    }
    await env.add_nodes(**layouts)

    async def occupy(name):
        size = layouts[name]["memoryMiB"] - chance.randrange(3000, 14000, 100)
        spec = fleets.on_node(name) | {"containers": [container(ports=PORT)]}
        asks = {"gpus": layouts[name]["count"], "gpumem": size, "gpucores": 30}
        await others.run(name, labels={"app": "neighbour"}, spec=spec, **asks)

    await for_each(list(layouts), occupy, 16)
    for number, name in enumerate(chance.sample(list(layouts), count // 3 * 2)):
        change = {"unschedulable": True} if number % 2 else {"taints": [fleets.taint("team")]}
        pool = "cordon" if number % 2 else "taint"
        await fleets.change_node(env, name, labels={"pool": pool}, **change)
    await fleets.all_know(env)


def seeded_causes(chance):
    while True:
        causes = set(chance.sample(list(CAUSES), chance.randint(1, 3)))
        if all(len(causes & rivals) < 2 for rivals in RIVALS):
            return causes


def pod_with(causes, name, neighbours):
    def chosen(**options):
        return {
            key: value for cause in causes & set(options) for key, value in options[cause].items()
        }

    required = "requiredDuringSchedulingIgnoredDuringExecution"
    nowhere = {"matchExpressions": [{"key": "zone", "operator": "In", "values": ["none"]}]}
    apart = {
        "labelSelector": {"matchLabels": {"app": "neighbour"}},
        "namespaces": [neighbours],
        "topologyKey": "kubernetes.io/hostname",
    }
    requests = chosen(cpu={"cpu": "500"}, ram={"memory": "9Ti"})
    spec = {
        "containers": [container(resources={"requests": requests}, **chosen(port={"ports": PORT}))],
        "nodeSelector": chosen(
            **{pool: {"pool": pool} for pool in ("selector", "taint", "cordon")}
        ),
        "affinity": chosen(
            affinity={"nodeAffinity": {required: {"nodeSelectorTerms": [nowhere]}}},
            **{"anti-affinity": {"podAntiAffinity": {required: [apart]}}},
        ),
    }
    asks = {"gpumem": 2500} | chosen(
        size={"gpumem": 50000},
        memory={"gpumem": 14500},
        count={"gpus": 6},
        model={"model": "B200"},
        cores={"gpucores": 90},
    )
    return manifest(name, spec=spec, **asks)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in SEEDS[1:])]
)
async def test_each_cause_is_named_and_each_remedy_places_the_pod(env, seed):
    chance, others = random.Random(seed), await new_team(env)
    await build_fleet(env, others, chance, NODES_BY_SEED[seed % len(NODES_BY_SEED)])
    for number in range(20 if seed else 6):
        causes = seeded_causes(chance)
        print(sorted(causes))
        if "quota" in causes:
            await env.quota("team", {"limits.gpuslice.io/gpumem": "2000"})
        await env.submit(pod := pod_with(causes, name := f"pod-{number}", others.namespace))
        answer = await advice_for(env, name)
        # A GPU that is too small is not also blamed for what others have of it.
        named = {CAUSES[cause] for cause in causes} - ({"room"} if "size" in causes else set())
        assert kinds_in(answer) >= named
        assert answer["changes"]
        await env.delete(name)
        for remedy in answer["changes"]:
            await follow(env, [pod], remedy)
        if "quota" in causes:
            await env.api.call("DELETE", paths.namespaced(env.namespace, "resourcequotas"))
            await eventually(lambda: has_no_quota(env))


async def has_no_quota(env):
    return not await env.metric("quota_memory_limit_bytes", namespace=env.namespace)
