"""A seeded mix of everything that users and faults can do to a cluster."""

import hashlib
import itertools
import json
import random
from typing import NamedTuple

from tests.simulation.api_server import OWN_NAMESPACE
from tests.simulation.cluster import simulated_cluster
from tests.simulation.evictions import FOR_A_POD, SECONDS_TO_BIND
from tests.simulation.history import ALLOCATION, Cause
from tests.simulation.lending import Lending
from tests.simulation.manifests import GPU_MIB, RACK, ZONE
from tests.simulation.nodes import A10, H100_WITH_MIG
from tests.simulation.random_jobs import NETWORK_DEVICE, TEAMS, ZONES, RandomJobs
from tests.simulation.split_gangs import split_gangs
from tests.simulation.step_checks import LONGEST_LAG_SECONDS
from tests.simulation.store import annotations_of, gang_of, is_leaving, name_of, node_of, uid_of
from tests.simulation.stray_calls import StrayCalls

# Each seed has more than half of them, since a fault that needs two is rare among all.
FEATURES = (
    *("gangs", "priorities", "guarantees", "quotas", "budgets", "reservations", "moves"),
    *("resizes", "idle", "mig", "pools", "rules", "cpu", "cordons", "containers"),
    *("crashes", "failed-calls", "broken-watches", "stray-calls"),
    *("weights", "departments", "domains", "spare", "when-needed", "bursts"),
)
_PLACEMENTS_BETWEEN_RUSHES = 200
_LONGEST_SECONDS = 3600
# The webhook would refuse some or all of their resizes.
_NOT_RESIZED = "gpuslice.io/spare", "gpuslice.io/gpumem-limit"
_NODE_COUNTS = (4, 10), (10, 20), (20, 30)


class Outcome(NamedTuple):
    placements: int
    evictions: int
    seconds: float
    # Of who was bound where and when, which tells whether two runs were the same.
    digest: str
    failure: Exception | None


class _Job(NamedTuple):
    workloads: list
    # When its owner deletes it if it does not run, and when in any case.
    gives_up_at: float
    ends_at: float

    @property
    def pending(self):
        return [pod for workload in self.workloads for pod in workload.pending]


def features_of(seed):
    chance = random.Random(f"features {seed}")
    return [feature for feature in FEATURES if chance.random() < 0.6]


def run_mix(seed, placements, features):
    chance = random.Random(f"mix {seed}")
    seconds_per_read = chance.choice([0.00001, 0.00001, 0.0001, 0.001])
    skips_backoff = chance.random() < 0.2
    with simulated_cluster(
        seed, seconds_per_read=seconds_per_read, skips_backoff=skips_backoff
    ) as cluster:
        began, history, failure = cluster.loop.now, cluster.history, None
        try:
            Mix(cluster, chance, features).run(placements)
            cluster.settle()
        except Exception as error:
            failure = error
        bound = [(at, name_of(pod), node_of(pod)) for at, pod, _ in history.bindings.values()]
        digest = hashlib.sha256(repr(bound).encode()).hexdigest()[:12]
        seconds = cluster.loop.now - began
        return Outcome(history.placements, len(history.evictions), seconds, digest, failure)


class Mix:
    def __init__(self, cluster, chance, features):
        self._cluster, self._chance, self._features = cluster, chance, features
        self._numbers = itertools.count()
        self._jobs = []
        # By the uid of a pod, when others were first evicted for it.
        self._promised = {}
        cluster.store.observers["events"].append(self._see_event)
        self._lifetime = chance.choice([2, 4, 8])
        self._random_jobs = RandomJobs(cluster, chance, self._has, self._lifetime)
        self._build_fleet()
        self._build_teams()
        # How often each happens in a second.
        self._rates = {
            self._crash: 0.02 * self._has("crashes"),
            self._disturb_watches: 0.05 * self._has("broken-watches"),
            self._resize: 0.3 * self._has("resizes"),
            self._cordon: 0.02 * self._has("cordons"),
            self._request_move: 0.1 * self._has("moves"),
            self._delete_pod: 0.1,
            self._burst: 0.1 * self._has("bursts"),
            StrayCalls(cluster, chance).make_one: 2 * self._has("stray-calls"),
        }
        if "spare" in features:
            self._lending = Lending(cluster, chance)
            self._rates[self._change_use] = 1

    def run(self, placements):
        """Alternates between a quick turnover and a rush, and ends in a rush."""
        cluster = self._cluster
        if self._has("failed-calls"):
            cluster.network.fault_rate = self._chance.choice([0.003, 0.02, 0.1])
        while (done := cluster.history.placements) < placements:
            deadline = cluster.loop.now + _LONGEST_SECONDS
            while cluster.history.placements < min(done + _PLACEMENTS_BETWEEN_RUSHES, placements):
                assert cluster.loop.now < deadline, "placements have come to a halt"
                self._delete_finished_jobs()
                self._add_jobs()
                self._live(0.2)
            self._rush()

    def _rush(self):
        """Fills the fleet with pods that stay, and sends demanding jobs after them."""
        cluster, chance = self._cluster, self._chance
        cluster.nodes.do_pods_end = False
        for _ in range(self._gpus):
            if self._count_waiting() < 4:
                self._add_job(self._random_jobs.deploy(), patience=0, stay=0)
                self._live(0.1)
        for _ in range(chance.randint(2, 6)):
            self._add_job(self._random_jobs.deploy(is_demanding=True), patience=0, stay=0)
            self._live(chance.choice([0, 1, 3]))
        self._live(chance.uniform(0, 10))
        cluster.nodes.do_pods_end = True

    def _live(self, seconds):
        """Lets that time pass, with the faults and the edits that come in it."""
        end = self._cluster.loop.now + seconds
        while self._cluster.loop.now < end:
            self._wait(step := self._chance.uniform(0, min(seconds, 0.4)))
            for act, per_second in self._rates.items():
                if self._chance.random() < per_second * step:
                    act()

    def _has(self, feature, part=1):
        return feature in self._features and self._chance.random() < part

    def _wait(self, seconds):
        """Now and then the extender dies just after an eviction, which few moments are."""
        evictions = self._cluster.history.evictions
        before = len(evictions)
        if not self._has("crashes", 0.2):
            self._cluster.wait(seconds)
        elif self._cluster.wait(seconds, until=lambda: len(evictions) > before):
            self._crash()

    def _build_fleet(self):
        cluster, chance = self._cluster, self._chance
        self._gpus = 0
        for number in range(chance.randint(*chance.choice(_NODE_COUNTS))):
            has_mig = self._has("mig", 0.3)
            gpus = 1 if has_mig else chance.choice([1, 2, 4, 4, 8])
            self._gpus += gpus
            cluster.add_nodes(
                gpus=gpus,
                gpu=H100_WITH_MIG if has_mig else A10,
                cpu=8 * gpus + 8,
                labels={ZONE: ZONES[number % 2], RACK: f"rack-{number % 4}"},
                taint="dedicated" if self._has("rules", 0.1) else "",
                resources={NETWORK_DEVICE: str(chance.choice([0, 1, 2]))},
            )
        cluster.network.latency = chance.choice([0.002, 0.01, 0.05])
        cluster.configure(
            default_policy=chance.choice(["packed", "binpack", "binpack", "spread"]),
            reserve_after_seconds=chance.choice([3, 10]) if self._has("reservations") else 0,
        )
        cluster.configure(nominates_from_nodes=int(self._has("bursts")))
        cluster.configure(topology=(ZONE, RACK) if self._has("domains") else ())
        if self._has("pools"):
            pool = {"gpus": [A10 | {"count": 2}], "cpu": "24", "memory": "512Gi", "maxNodes": 3}
            cluster.configure(pools={"grown": pool | {"nodeSelector": {"pool": "grown"}}})

    def _build_teams(self):
        cluster, chance, third = self._cluster, self._chance, self._gpus * GPU_MIB // 3
        cluster.configure(
            min_run_seconds=chance.choice([0, 3, 1800]),
            half_life_seconds=chance.choice([0, 600, 604800]),
            reclaim_past_budgets_after_seconds=chance.choice([0, 5]),
        )
        parents = dict.fromkeys(TEAMS[:2] if self._has("departments") else (), "department")
        for team in (*TEAMS, *set(parents.values())):
            size = third if team in TEAMS else 2 * third
            guarantee = chance.choice([0, size // 2, size])
            cluster.add_team(
                team,
                guarantee=guarantee if self._has("guarantees", 0.9) else None,
                quota=size + GPU_MIB if self._has("quotas", 0.6) else None,
                weight=chance.choice([1, 2, 5]) if self._has("weights", 0.9) else None,
                parent=parents.get(team),
            )
            for zone in ZONES:
                cluster.add_volume(zone, zone, team)

    def _see_event(self, _, event):
        if event["reason"] in FOR_A_POD:
            self._promised.setdefault(event["involvedObject"]["uid"], self._cluster.loop.now)

    def _delete_finished_jobs(self):
        now = self._cluster.loop.now
        for job in list(self._jobs):
            is_over = now > (job.gives_up_at if job.pending else job.ends_at)
            if is_over and not self._is_on_trial(job):
                self._jobs.remove(job)
                for workload in job.workloads:
                    workload.scale(0)
                    self._cluster.history.note_upset(Cause.OWNER, workload.name, "")

    def _is_on_trial(self, job):
        """An owner who gave up now would hide an eviction in vain, or a split gang."""
        now, pending = self._cluster.loop.now, job.pending
        if any(now < self._promised.get(uid_of(pod), 0) + SECONDS_TO_BIND + 20 for pod in pending):
            return True
        if pending and gang_of(pending[0]) and now < job.ends_at + LONGEST_LAG_SECONDS + 20:
            running = [pod for workload in job.workloads for pod in workload.running]
            return any(split_gangs(self._cluster.history, running))
        return False

    def _count_waiting(self):
        return sum(bool(job.pending) and not self._is_on_trial(job) for job in self._jobs)

    def _add_jobs(self):
        """Each pod that waits costs many calls, so few do, and not for long."""
        chance = self._chance
        for _ in range(3 - self._count_waiting()):
            stay = self._lifetime * chance.choice([1, 1, 2, 4]) * chance.uniform(0.5, 1)
            self._add_job(self._random_jobs.deploy(), patience=chance.uniform(0.3, 1.5), stay=stay)

    def _add_job(self, workloads, patience, stay):
        now = self._cluster.loop.now
        self._jobs.append(_Job(workloads, now + patience, now + stay))

    def _burst(self):
        """Many pods come while the scheduler is busy, and other jobs come among them."""
        chance = self._chance
        self._cluster.scheduler.pause(0.3)
        self._add_job(
            self._random_jobs.deploy_many(), chance.uniform(1, 3), stay=self._lifetime / 2
        )

    def _some_running_pod(self):
        """Returns a list of one pod with a share, or of none."""
        pods = [pod for pod in self._cluster.store.all("pods") if node_of(pod)]
        pods = [pod for pod in pods if ALLOCATION in annotations_of(pod) and not is_leaving(pod)]
        return self._chance.sample(pods, min(len(pods), 1))

    def _crash(self):
        if self._chance.random() < 0.5:
            self._cluster.crash(down_for=self._chance.uniform(0, 3))
        else:
            self._cluster.fail_over(overlap=self._chance.choice([0, 2, 20]))

    def _disturb_watches(self):
        self._cluster.disturb_watches(
            stall=self._chance.choice([0, 0.5, 4, 4, 15]),
            status=self._chance.choice([None, 0, 410]),
        )

    def _resize(self):
        for pod in self._some_running_pod():
            is_plain = annotations_of(pod).keys().isdisjoint(_NOT_RESIZED)
            if is_plain and "gpuslice.io/gpumem" in annotations_of(pod):
                mib, cores = self._chance.choice([1000, 4000, 9000]), self._chance.choice([0, 50])
                self._cluster.resize(pod, gpumem=mib, gpucores=cores)

    def _change_use(self):
        for pod in self._some_running_pod():
            self._lending.hold(pod, self._chance.choice([0.1, 0.5, 1]))

    def _cordon(self):
        node = name_of(self._chance.choice(self._cluster.store.all("nodes")))
        self._cluster.cordon(node)
        self._cluster.loop.call_later(self._lifetime, self._cluster.cordon, node, False)

    def _delete_pod(self):
        for pod in self._some_running_pod():
            self._cluster.delete(pod)

    def _request_move(self):
        """Asks as gpuslice defrag does, but for any GPU, so that the extender must check it."""
        store, chance = self._cluster.store, self._chance
        target = chance.choice(store.all("gpunodes"))
        for pod in self._some_running_pod() if target["spec"]["cards"] else ():
            gpu = chance.choice(target["spec"]["cards"])["id"]
            move = {"uid": uid_of(pod), "node": name_of(target), "gpus": [gpu]}
            request = json.dumps({"id": str(next(self._numbers)), "moves": [move]})
            key = OWN_NAMESPACE, "gpuslice-moves"
            store.patch("configmaps", key, {"data": {"request": request}})
