"""With room to spare, the packed policy uses at most one GPU more than binpack."""

import random

import pytest

from tests.builders import make_gpu
from tests.seeds import seeds
from tests.unit.extender.cluster import Cluster
from tests.unit.extender.test_packed import asking, node, put, teach


def any_pod(chance, size):
    asks = {"gpumem": int(size * chance.choice([0.03, 0.1, 0.17, 0.2, 0.25, 0.3, 0.4, 0.5, 0.7]))}
    asks |= chance.choice([{}, {"gpucores": chance.choice([1, 10, 25, 30, 50])}])
    return asks | {"cpu": chance.choice([0, 1, 4, 14]), "ram": chance.choice(["0", "8Gi", "100Gi"])}


class Scheduler:
    """Offers only the nodes that have the CPU and RAM, as kube-scheduler does."""

    def __init__(self, policy, fleet):
        self.policy, self.cluster = policy, Cluster(**fleet)
        self.running = {}

    def place(self, asks, refreshes=True):
        placer, each = self.cluster.placer, asking(**asks, policy=self.policy)
        if refreshes and self.policy == "packed":
            list(placer.refresh_policy())
        cpu, ram = asks["cpu"] * 1000, int(asks["ram"].removesuffix("Gi")) << 10
        gpus = placer.ledger.gpu_arrays()
        has_room = (gpus.free_cpu >= cpu) & (gpus.free_ram >= ram)
        offered = [name for name, fits in zip(gpus.names, has_room, strict=True) if fits]
        if best := placer.filter(each, offered, now=0).nodes:
            grants = placer.commit(each, best[0], now=0).containers["app"]
            self.running[each.metadata.uid] = {(best[0], grant.gpu) for grant in grants}
        return bool(best)

    def empty(self):
        while self.running:
            self.cluster.placer.forget(self.running.popitem()[0])

    @property
    def gpus_in_use(self):
        return len(set().union(*self.running.values()))


def compare(fleet, history, pods, chance):
    packed, binpack = Scheduler("packed", fleet), Scheduler("binpack", fleet)
    for asks in history:
        packed.place(asks, refreshes=chance.random() < 0.1)
    packed.empty()
    half = sum(len(each.gpus) for each in fleet.values()) // 2
    for asks in pods:
        if not binpack.place(asks) or binpack.gpus_in_use > half:
            break
        assert packed.place(asks, refreshes=chance.random() < 0.3)
        assert packed.gpus_in_use <= binpack.gpus_in_use + 1


@pytest.mark.parametrize("seed", seeds(40, quick=6))
@pytest.mark.parametrize("kinds_of_pod", [1, 3])
def test_whatever_came_before(seed, kinds_of_pod):
    chance = random.Random(seed)
    size, gpus = chance.choice([16000, 24000, 80000]), chance.choice([1, 2, 4, 8])
    each = node(
        *[size] * gpus, cpu=chance.choice([32, 64, 192]), ram_gib=chance.choice([512, 2048])
    )
    fleet = {f"n{n}": each for n in range(chance.choice([16, 24, 64]) // gpus)}
    earlier = [any_pod(chance, size) for _ in range(3)]
    history = chance.choices(earlier, k=chance.choice([0, 10, 40]))
    pods = chance.choices([any_pod(chance, size) for _ in range(kinds_of_pod)], k=30)
    compare(fleet, history, pods, chance)


def test_the_first_pods_of_a_large_cluster():
    fleet = {f"n{n}": node(*[80000] * 8) for n in range(300)}
    history = [{"gpumem": 56000, "cpu": 1, "ram": "0"}] * 60
    compare(fleet, history, [{"gpumem": 20000, "cpu": 1, "ram": "0"}] * 20, random.Random(0))


def test_a_scarce_gpu_that_is_in_use_is_still_left_to_those_who_need_it():
    rare = make_gpu(40000, model="A100")
    cluster = Cluster(rare=node(rare, rare), common=node(*[24000] * 6))
    teach(cluster, 50, model="A100", gpumem=8000)
    put(cluster, "rare", model="A100", gpumem=8000)
    assert cluster.gpu_of(gpumem=8000)[0] == "common"
    assert cluster.gpu_of(gpumem=8000, model="A100") == ("rare", "gpu-0")


def test_once_room_is_short_a_gap_is_kept_for_the_usual_request():
    def choice(idle):
        cluster = Cluster(a=node(10000), b=node(*[10000] * idle), full=node(*[10000] * 6))
        teach(cluster, 200, gpumem=7000)
        put(cluster, "full", gpus=6)
        put(cluster, "a", gpumem=3000)
        return cluster.gpu_of(gpumem=3000)[0]

    assert (choice(idle=8), choice(idle=1)) == ("a", "b")
