"""Twelve teams in three departments, whose demand rises and falls each day. It runs offline.

The engine places, reclaims and evens out on simulated time. The fair shares against which that is
held are worked out here, with no code of the product.
"""

import itertools
import math
import random
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

import msgspec
import typer

from benchmarks import fleet
from benchmarks.spread import TURNS, ratios, spread
from gpuslice.gpus.inventory import Inventory
from gpuslice.objects import names
from gpuslice.objects.pod import Pod
from gpuslice.runtime.program import command
from gpuslice.scheduling.actions.place import dispatch
from gpuslice.scheduling.commit import Commitment
from gpuslice.scheduling.cycle import Ask, Cycle
from gpuslice.scheduling.loading import add_quotas
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.state.cluster_state import Rules
from gpuslice.scheduling.steps import Clock
from gpuslice.simulation.fleet import GpuGroup, simulated_gpus
from gpuslice.teams.history import History
from gpuslice.teams.quota import ResourceQuota

_HOUR, _STEP_SECONDS = 3600, 120
_NODES = [f"node-{number}" for number in range(18)]
GPUS = len(_NODES) * fleet.GPUS
# In GPUs, and how often each occurs.
_SIZES = {0.5: 2, 1: 7, 2: 1}
_MEAN_LIFE_SECONDS = 2 * _HOUR


class Stated(NamedTuple):
    parent: str
    weight: int
    guaranteed_gpus: int


_DEPARTMENTS = {
    "research": Stated("", 3, 24),
    "product": Stated("", 2, 24),
    "data": Stated("", 1, 16),
}
TEAMS = {
    f"{department}-{number}": Stated(department, weight, guaranteed)
    for department in _DEPARTMENTS
    for number, (weight, guaranteed) in enumerate([(1, 0), (1, 4), (2, 0), (2, 4)])
}
_TREE = _DEPARTMENTS | TEAMS


class Outcome(NamedTuple):
    # The mean part of the fleet that is allocated.
    allocated: float
    # By team, its GPU-hours divided by its fair ones, over the time in which it wanted more.
    of_fair: dict[str, float]
    # The same, if the fair ones went by the stated weights alone.
    of_stated: dict[str, float]
    evictions_a_pod: float


def worst(ratios_by_team: Mapping[str, float]) -> float:
    """Returns how many percent the team is off that is furthest."""
    return 100 * max(abs(ratio - 1) for ratio in ratios_by_team.values())


def fair_gpus(
    wanted: Mapping[str, float], past: Mapping[str, float] = {}, gpus: float = GPUS, under: str = ""
) -> dict[str, float]:
    """Gives each its guarantee, and raises one level for all until the GPUs are used up."""
    children = {name: own for name, own in _TREE.items() if own.parent == under}
    wants, had = ({name: _beneath(name, own) for name in children} for own in (wanted, past))
    floors = {name: min(wants[name], own.guaranteed_gpus) for name, own in children.items()}
    rest, weights = max(gpus - sum(floors.values()), 1e-9), {}
    for name, own in children.items():
        part = rest * own.weight / sum(sibling.weight for sibling in children.values())
        weights[name] = own.weight / (1 + max(had[name] - own.guaranteed_gpus, 0) / part)

    def shares_at(level: float) -> dict[str, float]:
        return {name: min(wants[name], floors[name] + level * weights[name]) for name in children}

    low, high = 0.0, GPUS / min(weights.values())
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if sum(shares_at(middle).values()) <= gpus else (low, middle)
    if under:
        return shares_at(low)
    by_department = (fair_gpus(wanted, past, share, name) for name, share in shares_at(low).items())
    return {team: share for teams in by_department for team, share in teams.items()}


def _beneath(name: str, by_team: Mapping[str, float]) -> float:
    return sum(gpus for team, gpus in by_team.items() if name in (team, TEAMS[team].parent))


class _Cluster:
    """Stands in for the scheduler, the kubelets and the teams' controllers."""

    def __init__(self, rules: Rules, has_teams: bool, seed: int) -> None:
        self.now, self.placer, self.chance = float(24 * _HOUR), Placer(rules), random.Random(seed)
        self._cycle = Cycle(self.placer, Clock(lambda: self.now, lambda: self.now))
        self._history, self._numbers = History(), itertools.count()
        # By uid.
        self.pods: dict[str, tuple[Pod, float]] = {}
        self._ends: dict[str, float] = {}
        self.started = self.evicted = 0
        gpus = simulated_gpus(
            [GpuGroup(vendor="nvidia", model="A10", memory_mib=fleet.GPU_MIB, count=fleet.GPUS)]
        )
        for node in _NODES:
            self.placer.ledger.set_inventory(node, Inventory(gpus=gpus))
        add_quotas(self.placer, (_quota(*team) for team in _TREE.items() if has_teams))

    def gpus_by_team(self, *, only_bound: bool) -> dict[str, float]:
        found = dict.fromkeys(TEAMS, 0.0)
        for uid, (pod, size) in self.pods.items():
            if uid in self._ends or not only_bound:
                found[pod.metadata.namespace] += size
        return found

    def step(self, wanted: Mapping[str, float]) -> None:
        self.now += _STEP_SECONDS
        ending = [uid for uid, at in self._ends.items() if at <= self.now]
        self._follow(wanted, ending)
        for uid in ending:
            self._delete(uid)
        for step in self._cycle.run():
            if step is Ask.PLACE:
                self._bind_the_granted()
            elif isinstance(step, Commitment):
                self.evicted += len(step.victims)
                for victim in step.victims:
                    del self.placer.evictions.victims[victim.uid]
                    self._delete(victim.uid)
        self._bind_the_granted()
        teams, half_life = self.placer.ledger.teams, self.placer.rules.half_life_seconds
        self._history = self._history.advanced(self.now, half_life, teams.own_uses())
        teams.past = self._history.past

    def _follow(self, wanted: Mapping[str, float], ending: list[str]) -> None:
        """A team whose demand falls withdraws its youngest pending pods, and lets the rest run."""
        has, new = self.gpus_by_team(only_bound=False), []
        for pod, size in map(self.pods.__getitem__, ending):
            has[pod.metadata.namespace] -= size
        for uid in [uid for uid in reversed(self.pods) if uid not in self._ends]:
            team, size = self.pods[uid][0].metadata.namespace, self.pods[uid][1]
            if has[team] - size >= wanted[team]:
                has[team] -= size
                self._delete(uid)
        for team in TEAMS:
            while has[team] < wanted[team]:
                (size,) = self.chance.choices([*_SIZES], [*_SIZES.values()])
                has[team] += size
                new.append((team, size))
        self._bind_the_granted()
        for team, size in self.chance.sample(new, len(new)):
            pod = _pod(f"pod-{next(self._numbers)}", team, size, self.now)
            self.pods[pod.metadata.uid] = pod, size
            self._offer(pod)

    def _bind_the_granted(self) -> None:
        list(dispatch(self.placer, self.now))
        for uid in list(self.placer.grants):
            self._offer(self.pods[uid][0])

    def _offer(self, pod: Pod) -> None:
        if nodes := self.placer.filter(pod, _NODES, self.now).nodes:
            allocation = self.placer.commit(pod, nodes[0], self.now)
            assert allocation
            pod.metadata.annotations[names.ALLOCATION] = allocation.encode()
            pod.spec.node_name, pod.status.start_time = nodes[0], _timestamp(self.now)
            self.placer.observe(pod)
            life = self.chance.expovariate(1 / _MEAN_LIFE_SECONDS)
            self._ends[pod.metadata.uid], self.started = self.now + life, self.started + 1

    def _delete(self, uid: str) -> None:
        del self.pods[uid]
        self._ends.pop(uid, None)
        self.placer.forget(uid)


def outcome(rules: Rules, *, has_teams: bool, days: float, seed: int) -> Outcome:
    """Each team's demand swings from a fifth of its share to nearly three times that."""
    cluster, usual = _Cluster(rules, has_teams, seed), fair_gpus(dict.fromkeys(TEAMS, GPUS))
    phases = {team: cluster.chance.uniform(0, math.tau) for team in TEAMS}
    past, allocated = dict.fromkeys(TEAMS, 0.0), []
    kept = 0.5 ** (_STEP_SECONDS / rules.half_life_seconds) if has_teams else 1
    # With the past and without, each team's GPUs and its fair ones at each step.
    samples = [defaultdict[str, list[tuple[float, float]]](list) for _ in range(2)]
    for _ in range(int(days * 24 * _HOUR / _STEP_SECONDS)):
        day = math.tau * cluster.now / (24 * _HOUR)
        cluster.step({t: usual[t] * (1.5 + 1.3 * math.sin(day + phases[t])) for t in TEAMS})
        has, wants = (cluster.gpus_by_team(only_bound=bound) for bound in (True, False))
        allocated.append(sum(has.values()) / GPUS)
        for by_team, shares in zip(
            samples, (fair_gpus(wants, past), fair_gpus(wants)), strict=True
        ):
            for team in (team for team in TEAMS if wants[team] > shares[team]):
                by_team[team].append((has[team], shares[team]))
        past = {team: past[team] * kept + has[team] * (1 - kept) for team in TEAMS}
    of_fair, of_stated = (
        {team: sum(n for n, _ in own) / sum(n for _, n in own) for team, own in by_team.items()}
        for by_team in samples
    )
    evictions = cluster.evicted / cluster.started
    return Outcome(sum(allocated) / len(allocated), of_fair, of_stated, evictions)


def _quota(namespace: str, stated: Stated) -> ResourceQuota:
    annotations = {
        names.PARENT: stated.parent,
        names.WEIGHT: str(stated.weight),
        names.GUARANTEED_GPUMEM: str(stated.guaranteed_gpus * fleet.GPU_MIB),
    }
    about = {"namespace": namespace, "annotations": annotations}
    return msgspec.convert({"metadata": about}, ResourceQuota)


def _pod(name: str, team: str, gpus: float, now: float) -> Pod:
    asks = {names.GPUS: f"{gpus:g}"} if gpus >= 1 else {names.GPUMEM: "50%", names.GPUCORES: "50"}
    about: dict[str, Any] = {"name": name, "namespace": team, "uid": name, "annotations": asks}
    about["creationTimestamp"] = _timestamp(now)
    return msgspec.convert({"metadata": about, "spec": {"containers": [{"name": "app"}]}}, Pod)


def _timestamp(unix_time: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(unix_time))


def main(
    days: Annotated[float, typer.Option(min=0.1)] = 2,
    seeds: Annotated[int, typer.Option(min=1)] = TURNS,
) -> None:
    cases = {
        "no rules": (Rules(default_policy="binpack", is_fair=False), False),
        "defaults": (Rules(default_policy="binpack"), True),
    }
    baseline: list[float] = []
    for label, (rules, has_teams) in cases.items():
        runs = [outcome(rules, has_teams=has_teams, days=days, seed=seed) for seed in range(seeds)]
        allocated = [run.allocated for run in runs]
        baseline = baseline or allocated
        print(
            f"{label}: the worst team is {spread((worst(run.of_fair) for run in runs), 1)}% off,"
            f" or {spread((worst(run.of_stated) for run in runs), 1)}% by stated weights alone,"
            f" allocation is {spread(ratios(allocated, baseline), 3)} of that with no rules,"
            f" {spread((run.evictions_a_pod for run in runs), 3)} evictions a pod",
            flush=True,
        )


if __name__ == "__main__":
    command(main)()
