"""A whole cluster on virtual time, and what a test can do with it."""

import contextlib
import itertools
import random

from tests.simulation import rest_checks
from tests.simulation.api_server import OWN_NAMESPACE, ApiServer
from tests.simulation.autoscaler import Autoscaler
from tests.simulation.connection import Connection, Network
from tests.simulation.history import Cause, History
from tests.simulation.manifests import ZONE, pod_template
from tests.simulation.nodes import RESIZE, Nodes
from tests.simulation.replica import SCHEDULER_LEASE, Replica
from tests.simulation.scheduler import Scheduler
from tests.simulation.step_checks import StepChecks
from tests.simulation.store import Store, key_of, name_of
from tests.simulation.teams import QUOTA
from tests.simulation.virtual_time import VirtualLoop, virtual_log, virtual_world
from tests.simulation.workloads import OWNER, Controllers


class Cluster:
    """Time passes only in the methods that wait. Those raise if a check fails meanwhile."""

    def __init__(self, loop, seed, skips_backoff):
        self.loop, self.chance = loop, random.Random(f"cluster {seed}")
        self.store = Store(loop)
        self.server = ApiServer(loop, self.store)
        parts = loop, self.store, self.server
        self.network, self.history = Network(), History(*parts)
        self.replicas = []
        StepChecks(loop, self.store, self.history, self.replicas)
        self.scheduler = Scheduler(*parts, self.chance, skips_backoff)
        self.controllers = Controllers(*parts, self.chance)
        self.nodes = Nodes(*parts, self.chance, self.controllers)
        self.options, self._pools = {}, None
        self._numbers = itertools.count()
        for name in ("gpuslice-moves", "gpuslice-autoscaling", "gpuslice-history"):
            self.server.create("configmaps", OWN_NAMESPACE, {"metadata": {"name": name}})
        self.server.create("leases", OWN_NAMESPACE, {"metadata": {"name": SCHEDULER_LEASE}})

    # Setting up.

    def configure(self, *, pools=None, has_autoscaler=True, **options):
        """Sets the extender's Rules, from its next start on."""
        self.options |= options
        if pools:
            self._pools = pools
        if pools and has_autoscaler:
            Autoscaler(self.loop, self.store, self.nodes, pools)

    def add_nodes(self, count=1, **shape):
        """Returns their names. The keywords are those of Nodes.add."""
        first = len(self.store.objects["nodes"])
        names = [f"node-{number}" for number in range(first, first + count)]
        for name in names:
            self.nodes.add(name, **shape)
        return names

    def add_namespace(self, name):
        if ("", name) not in self.store.objects["namespaces"]:
            self.store.create("namespaces", {"metadata": {"name": name}})

    def add_team(self, namespace, *, guarantee=None, quota=None, model="", **others):
        """Both amounts are MiB of GPU memory, on that model. The others are weight and parent."""
        self.add_namespace(namespace)
        suffix = f".{model}" if model else ""
        others[f"guaranteed-gpumem{suffix}"] = guarantee
        stated = {f"gpuslice.io/{key}": str(own) for key, own in others.items() if own is not None}
        content = {
            "metadata": {"name": "gpus", "annotations": stated},
            "spec": {"hard": {} if quota is None else {QUOTA + suffix: str(quota)}},
        }
        self.server.create("resourcequotas", namespace, content)

    def add_volume(self, claim, zone, namespace="default"):
        name, rule = f"{namespace}-{claim}", {"key": ZONE, "operator": "In", "values": [zone]}
        affinity = {"required": {"nodeSelectorTerms": [{"matchExpressions": [rule]}]}}
        volume = {"metadata": {"name": name}, "spec": {"nodeAffinity": affinity}}
        self.store.create("persistentvolumes", volume)
        bound = {"spec": {"volumeName": name}, "status": {"phase": "Bound"}}
        self.server.create(
            "persistentvolumeclaims", namespace, {"metadata": {"name": claim}} | bound
        )

    # What users do.

    def deploy(self, name, replicas=1, *, namespace="default", budget=None, **pod):
        """Creates a workload, whose pods have the label app=NAME.

        The other keywords are those of pod_template, and gang=True makes the replicas one gang.
        The budget is the number of pods that must stay available. The kind may be StatefulSet,
        and with a lifetime each pod succeeds after about that many seconds.
        """
        if pod.get("gang") is True:
            pod |= {"gang": name, "gang_size": replicas}
        kind, lifetime = pod.pop("kind", "ReplicaSet"), pod.pop("lifetime", None)
        self.add_namespace(namespace)
        template = pod_template(name, **pod)
        workload = self.controllers.add_workload(kind, name, namespace, template, lifetime)
        if budget is not None:
            self.controllers.add_budget(workload, budget)
        workload.scale(replicas)
        return workload

    def run(self, name, replicas=1, **options):
        """Deploys a workload, and waits until all of it has started."""
        workload = self.deploy(name, replicas, **options)
        self.wait_until_running(workload)
        return workload

    def delete(self, pod):
        self.server.delete(self.store.current(pod), OWNER)

    def resize(self, pod, **amounts):
        token = f"{self.loop.unix_time():.0f}-{next(self._numbers)}"
        edit = {f"gpuslice.io/{name}": str(amount) for name, amount in amounts.items()}
        self.store.patch("pods", key_of(pod), {"metadata": {"annotations": edit | {RESIZE: token}}})
        self.history.note_upset(Cause.RESIZE, name_of(pod), amounts)

    def cordon(self, node, is_cordoned=True):
        self.store.patch("nodes", ("", node), {"spec": {"unschedulable": is_cordoned}})
        self.history.note_upset(Cause.NODE, node, "is cordoned" if is_cordoned else "is open")

    # The extender.

    @property
    def leader(self):
        """Returns the replica that the scheduler calls."""
        return self.scheduler.extender

    def crash(self, down_for=1):
        """Kills the extender, and starts it again beside the same scheduler."""
        dead = self.leader
        self._kill(dead)
        self.loop.call_later(down_for, lambda: self.leader is dead and self._start(dead.host))

    def fail_over(self, overlap=5):
        """Another pod's scheduler takes the lead. The old extender lives on for a while."""
        self.loop.call_later(overlap, self._kill, self.leader)
        self._elect()
        self.scheduler.queue.restart()

    def disturb_watches(self, *, stall=0, status=None):
        """Holds the leader's watches up for some seconds, and then breaks them with that status."""
        connection = self.leader.connection
        connection.stall_watches(stall)
        if status is not None:
            self.loop.call_later(stall, connection.break_watches, status)
        self.history.note_upset(
            Cause.CALL, "watches", f"stall for {stall} s, and end with {status}"
        )

    def _elect(self):
        host = f"host-{next(self._numbers)}"
        holder = {"spec": {"holderIdentity": f"{host}_scheduler"}}
        self.store.patch("leases", (OWN_NAMESPACE, SCHEDULER_LEASE), holder)
        self._start(host)

    def _start(self, host):
        if self.leader:
            self.history.note_upset(Cause.NEW_LEADER, host, "starts")
        parts = self.loop, self.store, self.server, self.network, self.chance, self.history
        replica = Replica(self.loop, Connection(*parts), host, self.options, self._pools)
        self.replicas.append(replica)
        self.scheduler.extender = replica

    def _kill(self, replica):
        if replica.is_alive:
            self.history.note_upset(Cause.NEW_LEADER, replica.host, "is killed")
            self.replicas.remove(replica)
            replica.kill()

    # Waiting and looking.

    def wait(self, seconds, until=None):
        """Tells whether the condition came true in that time. It is tested after every step."""
        if not self.leader:
            self._elect()
        return self.loop.run_for(seconds, until)

    def wait_until(self, holds, within=60):
        assert self.wait(within, holds), f"still not so after {within} s"

    def wait_until_running(self, workload, within=60):
        def has_started():
            phases = [pod["status"]["phase"] for pod in workload.pods.values()]
            return phases == ["Running"] * workload.replicas

        assert self.wait(within, has_started), f"{workload.name} does not run after {within} s"

    def settle(self):
        """Waits until nothing happens any more, and makes the checks that hold at rest."""
        rest_checks.settle(self)

    @property
    def evicted(self):
        """Returns the names of the pods that the extender has evicted."""
        return [name_of(eviction.pod) for eviction in self.history.evictions]

    def events(self, *reasons):
        return self.history.events(*reasons)


@contextlib.contextmanager
def simulated_cluster(seed=0, *, seconds_per_read=0.00002, skips_backoff=True):
    loop = VirtualLoop(seconds_per_read)
    with virtual_world(loop, seed), virtual_log(loop):
        try:
            yield Cluster(loop, seed, skips_backoff)
        finally:
            loop.cancel_all()
