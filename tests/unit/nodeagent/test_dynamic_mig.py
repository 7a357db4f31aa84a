"""Creating and destroying MIG instances through the real pynvml."""

import json
import random

import pytest

from benchmarks.recount import overlap
from nodeagent.core.startcheck import Refusal, check_room
from nodeagent.devices.protocol import WantedInstance, WantedInstances
from tests.builders import pod
from tests.mig import h100s
from tests.seeds import seeds
from tests.standins.host import capabilities_of
from tests.standins.mig import CAPS_MAJOR, MigGpu
from tests.waiting import eventually

SMALL, HALF, OTHER_HALF = "1g.10gb@6-6", "3g.40gb@4-7", "4g.40gb@0-3"


class Agent:
    def __init__(self, mig, discover):
        self._mig, self._discover = mig, discover

    async def start(self, **settings):
        self.discovery = await self._discover(**{"dynamicMig": "H100"} | settings)

    def want(self, **placements_by_pod):
        pairs = placements_by_pod.items()
        wanted = (WantedInstance(self._mig.placement(name), uid) for uid, name in pairs)
        self.discovery.set_instances(WantedInstances(tuple(wanted)))

    def state(self, name):
        return self.discovery.devices[self._mig.placement(name)].placement

    async def has(self, **placements_by_pod):
        self.want(**placements_by_pod)

        def pods():
            devices = self.discovery.devices.values()
            placed = (each for each in devices if each.placement and each.exists)
            return {each.placement.pod: each.id.partition("/")[2] for each in placed}

        await eventually(lambda: pods() == placements_by_pod)

    def blocked(self):
        return {n.partition("/")[2] for n, d in self.discovery.devices.items() if d.is_blocked}

    def findings(self):
        return " ".join(each.text for each in self.discovery.inventory.findings)


@pytest.fixture
def mig(host):
    return MigGpu(host)


@pytest.fixture
async def agent(mig, discover):
    await (started := Agent(mig, discover)).start()
    return started


async def test_the_placements_are_the_drivers_plain_ones(agent):
    def shapes(gpus):
        return [
            (gpu.id.partition("/")[2], gpu.memory_mib, gpu.compute_percent, gpu.max_containers)
            for gpu in gpus
        ]

    gpus = agent.discovery.inventory.gpus
    assert shapes(gpus) == shapes(h100s().gpus)
    assert all(gpu.healthy and gpu.parent and gpu.isolation == "mig" for gpu in gpus)
    assert {gpu.memory_mib for gpu in gpus} == {9984, 20096, 40448, 80896}


@pytest.mark.parametrize("name", ["{id}", " {id} ", "0000:1A:00.0", "1a:00.0", "nvidia h100"])
async def test_a_gpu_is_named_as_for_hide(mig, discover, name):
    discovery = await discover(dynamicMig=[name.format(id=mig.gpu.id.upper())])
    assert len(discovery.inventory.gpus) == 18


@pytest.mark.parametrize(
    ("settings", "is_in_mig_mode", "finding"),
    [({"dynamicMig": "A100"}, 1, ""), ({"mode": "dra"}, 1, "mode dra"), ({}, 0, "mode is off")],
)
async def test_other_gpus_are_left_alone(mig, discover, settings, is_in_mig_mode, finding):
    agent, mig.gpu.mig = Agent(mig, discover), is_in_mig_mode
    await agent.start(**settings)
    assert [gpu.id for gpu in agent.discovery.inventory.gpus] == [mig.gpu.id]
    assert finding in agent.findings()
    assert bool(finding) == bool(agent.findings())


async def test_a_slow_change_leaves_the_gpu_healthy(mig, agent):
    await agent.has(first=HALF)
    seen, discovery = set(), agent.discovery
    discovery.on_update.append(lambda: seen.update(g.problem for g in discovery.inventory.gpus))
    mig.gpu.destruction_ms = 5000
    await agent.has(second=OTHER_HALF)
    assert seen == {""}


async def test_a_reading_lists_the_instances_at_most_twice_however_much_it_changes(mig, agent):
    await agent.has(**{f"pod{n}": f"1g.10gb@{n}-{n}" for n in range(7)})
    counts = []
    agent.discovery.on_update.append(lambda: counts.append(mig.gpu.listings))
    await eventually(lambda: counts)
    await agent.has(first=HALF, second=OTHER_HALF)
    # The next reading may have begun before this one is heard of.
    assert counts[-1] - counts[0] <= len(counts) + 6


@pytest.mark.parametrize("seed", seeds(3, quick=3))
async def test_the_instances_follow_the_pods(mig, agent, seed):
    chance, wanted = random.Random(seed), {}
    gpus = {gpu.id.partition("/")[2]: gpu for gpu in agent.discovery.inventory.gpus}
    for step in range(15):
        new = chance.choice(sorted(gpus))
        wanted = {uid: n for uid, n in wanted.items() if not overlap(gpus[n].id, gpus[new].id)}
        kept = {name: mig.instances()[name].serial for name in wanted.values()}
        wanted[f"pod{step}"] = new
        if chance.random() < 0.1:
            await agent.start()
        await agent.has(**wanted)
        serials = {name: each.serial for name, each in mig.instances().items()}
        assert serials == kept | {new: step + 1}
        assert mig.instances()[new].slices == int(new[0])
    await agent.has()
    assert mig.is_empty()


async def test_a_container_gets_the_files_of_a_new_instance_by_number(mig, agent):
    await agent.has(a=HALF)
    access = await eventually(lambda: agent.discovery.usable().get(mig.placement(HALF)))
    gpu, *keys = access.gpu.device_nodes
    assert gpu.path == f"/dev/nvidia{mig.gpu.minor}"
    assert [(key.major, f"nvidia-caps/nvidia-cap{key.minor}") for key in keys] == [
        (CAPS_MAJOR, name) for name in capabilities_of(mig.instances()[HALF])
    ]
    assert access.driver.mounts


async def test_an_instance_in_use_stays_and_goes_to_no_other_pod(mig, agent):
    await agent.has(a=SMALL)
    mig.instances()[SMALL].used = 1
    agent.want(b=SMALL)
    await eventually(lambda: "still uses it" in agent.findings())
    assert agent.state(SMALL).pod == "a"
    assert agent.blocked() == {SMALL, "1g.20gb@6-7", HALF, "7g.80gb@0-7"}
    mig.instances()[SMALL].used = 0
    await agent.has(b=SMALL)
    assert (mig.instances()[SMALL].serial, agent.blocked(), agent.findings()) == (2, set(), "")


@pytest.mark.parametrize(("profile", "with_compute"), [("1g.10gb+me", True), ("1g.10gb", False)])
async def test_a_foreign_instance_blocks_what_it_overlaps(mig, agent, profile, with_compute):
    foreign = mig.create(profile, 6, with_compute=with_compute)
    await eventually(lambda: agent.blocked() == {SMALL, "1g.20gb@6-7", HALF, "7g.80gb@0-7"})
    agent.want(a=HALF, b=OTHER_HALF)
    await eventually(lambda: agent.state(OTHER_HALF).pod == "b")
    assert "not gpuslice's" in agent.state(HALF).failure
    await agent.has()
    assert foreign.parent
    assert (foreign.id in agent.discovery.devices) == with_compute


async def test_after_a_reboot_the_same_instance_is_someone_elses(mig, agent, discover):
    await agent.has(a=SMALL)
    uuid = mig.instances()[SMALL].id
    await discover(hide="H100", simulatedGpus=[{"vendor": "amd", "model": "x", "memoryMiB": 8192}])
    mig.reboot()
    assert mig.create("1g.10gb", 6).id == uuid
    await agent.start()
    await agent.has(b=OTHER_HALF)
    assert mig.instances().keys() == {SMALL, OTHER_HALF}


async def test_with_a_spoilt_record_nothing_is_destroyed_or_offered_twice(host, mig, agent):
    await agent.has(a=SMALL)
    host.write(f"var/lib/gpuslice/mig/{mig.gpu.id}.json", "{")
    await agent.start()
    agent.want(a=SMALL)
    await eventually(lambda: "not gpuslice's" in agent.state(SMALL).failure)
    assert mig.instances()[SMALL].id not in agent.discovery.devices


async def test_a_crash_between_the_two_calls_is_mended(mig, agent):
    mig.gpu.compute_error = -1
    agent.want(a=HALF)
    await eventually(lambda: not mig.gpu.compute_error)
    assert not mig.is_empty()
    await agent.start()
    await agent.has(a=HALF)
    await agent.has()
    assert mig.is_empty()


async def test_a_failure_to_create_is_told_and_tried_again(mig, agent):
    mig.gpu.compute_error = 23
    agent.want(a=HALF)
    await eventually(lambda: "cannot be created: an error of the stand-in" in agent.findings())
    mig.gpu.compute_error = 0
    await agent.has(a=HALF)


async def test_a_gpu_that_is_no_longer_listed_keeps_its_instances_until_their_pods_end(mig, agent):
    await agent.has(a=HALF)
    await agent.start(dynamicMig=[])
    await agent.has(a=HALF)
    assert len(agent.blocked()) == len(agent.discovery.devices) == 18
    await agent.has()
    await eventually(lambda: list(agent.discovery.devices) == [mig.gpu.id])
    assert mig.is_empty()


def test_a_pod_does_not_start_on_the_slices_of_another():
    def on(*names):
        grants = [{"gpu": f"gpu-0/{name}", "memoryMiB": 1, "cores": 100} for name in names]
        return pod(allocation=json.dumps({"version": 1, "containers": {"app": grants}}))

    check_room(on(HALF), [on(OTHER_HALF)], h100s().gpus)
    for own, started in ((on(SMALL), [on(HALF)]), (on(SMALL, HALF), [])):
        with pytest.raises(Refusal, match="it overlaps"):
            check_room(own, started, h100s().gpus)


async def test_simulated_gpus_have_the_placements_of_a_fleet_file(discover):
    gpu = {"vendor": "nvidia", "model": "NVIDIA H100", "memoryMiB": 81920}
    discovery = await discover(simulatedGpus=[gpu | {"isolation": "dynamic-mig"}])
    assert discovery.inventory.gpus == h100s().gpus
