"""The jobs of the mix."""

import itertools

from tests.simulation import manifests
from tests.simulation.manifests import HOST, RACK, ZONE

TEAMS = "red", "green", "blue"
ZONES = "east", "west"
NETWORK_DEVICE = "example.com/nic"


class RandomJobs:
    def __init__(self, cluster, chance, has, lifetime):
        """`has` tells whether a feature is on, and with a second argument, only that often."""
        self._cluster, self._chance, self._has, self._lifetime = cluster, chance, has, lifetime
        self._numbers = itertools.count()

    def deploy(self, is_demanding=False):
        """Returns the job's workloads. A demanding job is urgent, and more often has rules."""
        cluster, chance, name = self._cluster, self._chance, f"w{next(self._numbers)}"
        common = {"namespace": chance.choice(TEAMS), "grace": chance.choice([0, 1, 1, 2, 5])}
        if not is_demanding and self._has("spare", 0.25):
            return [self._deploy_spare(name, common)]
        if self._has("priorities"):
            common["priority"] = chance.choice([10, 100, 1000] if is_demanding else [0, 0, 0, 10])
        pod = common | self._ask() | self._needs(name, is_demanding)
        replicas = chance.choice([1, 1, 2, 3, 4])
        if self._has("budgets", 0.3):
            pod["budget"] = chance.randint(replicas - 1, replicas)
        if self._has("gangs", 0.5 if is_demanding else 0.2):
            has_launcher = chance.random() < 0.25
            gang = {"gang": name, "gang_size": replicas + 1}
            if self._has("domains", 0.5):
                gang["gang_within"] = chance.choice([RACK, RACK, ZONE])
            if self._has("domains", 0.2):
                gang["gang_timeout"] = f"{self._lifetime // 2}s"
            workers = cluster.deploy(name, replicas + (not has_launcher), **pod, **gang)
            if has_launcher:
                return [workers, cluster.deploy(f"{name}-launcher", **common, **gang, cpu=1)]
            return [workers]
        if self._has("moves", 0.6):
            pod["movable"] = "true"
        if self._has("idle", 0.15):
            pod["idle_timeout"] = f"{self._lifetime // 2}s"
        if self._has("when-needed", 0.2):
            pod |= {"idle_timeout": f"{self._lifetime // 2}s", "idle_action": "when-needed"}
        pod["kind"] = chance.choice(["ReplicaSet", "ReplicaSet", "StatefulSet"])
        lifetime = chance.choice([None, self._lifetime / 3, self._lifetime / 3])
        return [cluster.deploy(name, replicas, lifetime=lifetime, **pod)]

    def deploy_many(self):
        chance, name = self._chance, f"w{next(self._numbers)}"
        pod = {"namespace": chance.choice(TEAMS), "grace": 0} | self._ask()
        if self._has("priorities"):
            pod["priority"] = chance.choice([0, 0, 10])
        pod |= self._needs(name, is_demanding=False)
        return [self._cluster.deploy(name, chance.randint(9, 14), **pod)]

    def _deploy_spare(self, name, pod):
        chance, replicas = self._chance, self._chance.choice([1, 2, 4])
        if self._has("cpu", 0.7):
            pod["cpu"] = chance.choice([1, 4, 10])
        if self._has("budgets", 0.3):
            pod["budget"] = replicas
        mib = chance.choice([1000, 3000, 8000])
        return self._cluster.deploy(name, replicas, spare="true", gpumem=mib, **pod)

    def _ask(self):
        chance = self._chance
        if self._has("mig", 0.2):
            return {"gpumem": chance.choice([5000, 15000, 30000, 60000]), "isolation": "required"}
        # What such a pod is charged is not what it holds on all GPUs together.
        if self._has("containers", 0.15) and not self._has("quotas"):
            return {"gpumem": 3000, "side": 2000, "init": chance.choice([0, 6000])}
        if self._has("spare", 0.1):
            return {"gpumem": 2000, "gpumem_limit": 8000}
        return chance.choice(
            [
                *({"gpumem": mib} for mib in (2000, 4000, 4000, 5000, 8000, 12000)),
                {"gpumem": 3000, "gpucores": chance.choice([30, 60, 100])},
                {"gpumem": "50%", "gpus": chance.choice([1, 2])},
                {"gpus": 1},
                {"gpus": chance.choice([1, 2, 4])},
            ]
        )

    def _needs(self, name, is_demanding):
        chance, needs = self._chance, {}
        if self._has("cpu", 0.7):
            needs["cpu"] = chance.choice([1, 2, 4, 10])
        if self._has("rules", 0.1):
            needs["requests"] = {NETWORK_DEVICE: "1"}
        if self._has("rules", 0.9 if is_demanding else 0.3):
            rules = [
                manifests.near(name, chance.choice([HOST, RACK, ZONE])),
                manifests.apart_from(name, chance.choice([HOST, HOST, RACK])),
                manifests.spread(name, chance.choice([RACK, ZONE])),
                manifests.host_port(chance.choice([80, 443])),
                manifests.on_nodes({ZONE: chance.choice(ZONES)}),
                manifests.mounting(chance.choice(ZONES)),
                manifests.tolerating("dedicated"),
                manifests.never_preempting,
            ]
            needs["rules"] = chance.sample(rules, chance.choice([1, 1, 2]))
        return needs
