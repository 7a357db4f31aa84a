"""On seeded fleets, why, fit and nodes say what the real scheduler then does."""

import os
import random
from pathlib import Path

import msgspec
import pytest

from gpuslice.kube import paths
from gpuslice.objects import names
from gpuslice.objects.pod_details import PodDetails
from gpuslice.objects.resources import number_in
from gpuslice_cli.explain.inquire import inquire
from gpuslice_cli.explain.together import judge_together
from gpuslice_cli.explain.workloads import as_admitted, contents_of
from gpuslice_cli.fleet.source import Source
from nodeagent.core.slices import slices_of
from tests.builders import container, manifest, on_claim
from tests.cluster import fleets
from tests.cluster.environment import gpus
from tests.cluster.fleets import choice, claim_of, on_node, taint
from tests.waiting import eventually

SEEDS = range(int(os.environ.get("GPUSLICE_FLEET_SEEDS", "4")))
PODS_A_ROUND = 20
NIC, CLASS = "example.com/nic", "team.example.com"
UNREACHABLE = "node.kubernetes.io/unreachable"

TAINTS = [
    [taint("team", value="vision")],
    [taint("team", value="vision"), taint("team", "NoExecute", "vision")],
    [taint(UNREACHABLE), taint(UNREACHABLE, "NoExecute")],
    [taint(UNREACHABLE, "NoExecute")],
    [taint("spot", "PreferNoSchedule")],
]
TOLERATIONS = [
    {"operator": "Exists"},
    {"key": "team", "operator": "Exists"},
    {"key": "team", "value": "vision", "effect": "NoSchedule"},
    {"key": "team", "value": "vision", "effect": "NoExecute"},
    {"key": "team", "value": "speech"},
    {"operator": "Exists", "effect": "NoSchedule"},
    {"key": "node.kubernetes.io/unschedulable", "operator": "Exists"},
]
EXPRESSIONS = [
    {"key": "zone", "operator": "In", "values": ["a"]},
    {"key": "zone", "operator": "NotIn", "values": ["b"]},
    {"key": "rack", "operator": "Gt", "values": ["1"]},
    {"key": "rack", "operator": "DoesNotExist"},
]
QUOTAS = [
    {"limits.gpuslice.io/gpumem": "50000"},
    {"limits.gpuslice.io/gpumem": "30000", "limits.gpuslice.io/gpucores": "250"},
    {"limits.nvidia.com/gpumem": "20000"},
    {"limits.gpuslice.io/gpus": "7"},
]


class Chance(random.Random):
    def some(self, likelihood, **options):
        """Each key with that likelihood, and one of its values."""
        return {k: self.choice(v) for k, v in options.items() if self.random() < likelihood}


async def build_fleet(env, chance):
    kinds = [
        *[{"size": 24000}, {"size": 15000, "model": "Tesla T4"}] * 2,
        {"size": 32000, "model": "MI100", "vendor": "amd"},
        {"size": 9984, "model": "H100 MIG 1g.10gb", "isolation": "mig"},
    ]
    devices = []
    for mode, count in (("shares", 4), ("dra", 2)):
        layouts = {
            f"{mode}-{n}": gpus(chance.randint(1, 3), **chance.choice(kinds)) for n in range(count)
        }
        await env.add_nodes(mode, **layouts)
        for name, layout in layouts.items():
            changes = [
                chance.some(0.3, max_containers=[1, 2, 3])
                | chance.some(0.12, outside_mib=[3000], healthy=[False])
                for _ in range(layout["count"])
            ]
            await fleets.change_gpus(env, name, *changes)
            slices = slices_of(env.publisher.wanted[name]).values()
            devices += [device for each in slices for device in each]
            allocatable = {"cpu": "8", "memory": "10G", NIC: chance.choice([None, 1, 3])}
            allocatable |= chance.some(0.25, pods=[1, 2, 4], **{names.SLOT: [None, 0, 1, 3]})
            await fleets.change_node(
                env,
                name,
                allocatable=allocatable,
                labels=chance.some(0.7, zone=["a", "b"], rack=["1", "2"]),
                **chance.some(0.45, taints=TAINTS) | chance.some(0.12, unschedulable=[True]),
            )

    def summary(listed):
        sizes = ((each, number_in(each["capacity"]["memory"]["value"])) for each in listed)
        return sorted((d["name"], "allowMultipleAllocations" in d, size) for d, size in sizes)

    async def slices_are_written():
        slices = (await env.api.get(paths.SLICES, dict))["items"]
        return summary(d for each in slices for d in each["spec"]["devices"]) == summary(devices)

    await eventually(slices_are_written)
    await fleets.device_class(env, CLASS, f"device.driver == '{names.DRIVER}'")
    if chance.random() < 0.6:
        await env.quota("team", chance.choice(QUOTAS))
    await fleets.all_know(env)


def random_placement(chance):
    spec = chance.some(0.12, nodeSelector=[{"zone": "a"}, {"zone": "b", "rack": "1"}])
    spec["tolerations"] = chance.sample(TOLERATIONS, chance.choice([0, 0, 1, 2]))
    if chance.random() < 0.2:
        terms = [{"matchExpressions": chance.sample(EXPRESSIONS, n)} for n in (1, 2)]
        required = {"nodeSelectorTerms": terms[chance.randint(0, 1) :]}
        spec["affinity"] = {
            "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}
        }
    return spec


def random_container(chance, name="app"):
    amounts = chance.some(0.2, cpu=["2500m", "4"], memory=["2500M", "5G"], **{NIC: [1, 2]})
    return container(name, amounts)


def random_claim(chance):
    """No count is above 1, on which kube-scheduler 1.34 panics if the GPU can be shared."""

    def random_choice():
        amounts = chance.some(0.85, memory=["2000Mi", "6000Mi", "12000Mi", "40Gi"])
        amounts |= chance.some(0.3, cores=[40, 100])
        return choice(chance.choice([names.DRIVER, CLASS]), **amounts)

    requests = []
    for number in range(chance.choice([1, 1, 1, 2])):
        spec = claim_of(*(random_choice() for _ in range(chance.choice([1, 1, 2]))))
        requests += [each | {"name": f"gpu-{number}"} for each in spec["devices"]["requests"]]
    return {"devices": {"requests": requests}}


async def random_pod(env, chance, name, claims):
    """claims: those that earlier pods have, to which this adds."""
    spec = random_placement(chance) | {"containers": [random_container(chance)]}
    if chance.random() < 0.3:
        if not claims or chance.random() < 0.8:
            await env.add("resource.k8s.io/v1", "ResourceClaim", name, spec=random_claim(chance))
            claims.append(name)
            claim = name
        else:
            claim = chance.choice(claims)
        spec["resourceClaims"] = on_claim(claim)["resourceClaims"]
        spec["containers"][0].setdefault("resources", {})["claims"] = [{"name": claim}]
        return manifest(name, spec=spec)
    asks = {"gpumem": chance.choice([1000, 1000, 3000, 3000, 8000, 14000, "50%", "100%"])}
    asks |= chance.some(0.15, gpucores=[30, 60, 100], gpus=[2], model=["T4", "A10"])
    annotations = {}
    if field := chance.choice([None, None, None, "containers", "initContainers"]):
        spec.setdefault(field, []).append(random_container(chance, "second"))
        annotations = chance.some(0.7, **{f"{names.GPUMEM}.second": [2000, 9000]})
    return manifest(name, annotations, spec=spec, **asks)


async def scheduler_binds(env, name, is_expected):
    """A first refusal may come from a cache that lags, so it does not end the wait for a bind."""

    async def decided():
        pod = msgspec.convert(await env.get(name), PodDetails)
        return (pod.spec.node_name or (pod.refusal and not is_expected)) and pod

    return bool((await eventually(decided)).spec.node_name)


async def try_pod(env, pod):
    """Gives whether it fits, on which fit, why and the scheduler must agree. It stays if so."""
    source, name = Source(env.api, env.namespace), pod["metadata"]["name"]
    ((workload,),) = contents_of(Path("pod"), [pod]).groups
    admitted, _ = await as_admitted(env.api, workload, env.namespace)
    (by_fit,) = await judge_together(source, [(admitted, 1)], [])
    # The gate keeps it pending for why.
    gated = pod | {"spec": pod["spec"] | {"schedulingGates": [{"name": "example.com/test"}]}}
    created = await env.api.call("POST", env.pods, gated)
    by_why = await inquire(source, msgspec.json.decode(created, type=PodDetails))
    fits = bool(by_why.fits_on)
    print(pod, by_why, sep="\n  ")
    assert bool(by_fit.replicas_that_fit) == fits, by_fit
    assert fits or by_why.obstacles or by_why.nearest
    await env.api.patch(f"{env.pods}/{name}", {"spec": {"schedulingGates": None}})
    assert await scheduler_binds(env, name, fits) == fits
    if not fits:
        await env.delete(name)
    await fleets.extender_knows_all(env)
    return fits


async def try_largest(env, round_name):
    """On each node, the largest request that nodes shows, and one MiB more."""
    for node in (await env.answer("nodes"))["items"]:
        by_claim = node["mode"] == "dra"
        shown = (gpu["fitsByClaim" if by_claim else "fits"] for gpu in node["cards"])
        memory, cores = max((each["memoryMiB"], each["cores"]) for each in shown)
        print(node)
        for size, percent, fits in [
            (memory + 1, 0, False),
            *[(memory, cores, True)] * bool(memory),
        ]:
            name, spec = f"{round_name}-{node['name']}-{size}", on_node(node["name"])
            if by_claim:
                await env.claim(name, memory=f"{size}Mi", cores=percent)
                await env.create(name, spec=spec | on_claim(name))
            else:
                await env.create(name, spec=spec, gpumem=size, gpucores=percent)
            assert await scheduler_binds(env, name, fits) == fits, name
            await env.delete(name)
            if by_claim:
                await remove_claim(env, name)
        await fleets.extender_knows_all(env)


async def remove_claim(env, name):
    path = paths.named(env.claims, name)
    await env.api.call("DELETE", path)

    async def is_gone():
        return not await env.api.find(path, dict)

    await eventually(is_gone)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in SEEDS[1:])]
)
async def test_the_commands_agree_with_the_scheduler(env, seed):
    chance, claims, outcomes = Chance(seed), [], []
    await build_fleet(env, chance)
    for round_name in ("early", "late"):
        for number in range(PODS_A_ROUND):
            pod = await random_pod(env, chance, f"{round_name}-{number}", claims)
            outcomes.append(await try_pod(env, pod))
        await try_largest(env, round_name)
    assert set(outcomes) == {True, False}
