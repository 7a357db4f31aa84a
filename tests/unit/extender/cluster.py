"""A Placer, called as the scheduler would."""

from gpuslice.scheduling.actions.reserve import Reserver
from gpuslice.scheduling.dispatch import dispatch
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.state.cluster_state import Rules
from tests.builders import pod


class Cluster:
    def __init__(self, **nodes):
        self.placer = Placer(Rules(manage_whole_gpus=True))
        self.nodes = list(nodes)
        for name, gpus in nodes.items():
            self.placer.ledger.set_inventory(name, gpus)

    def filter(self, asking):
        for _ in self.placer.refresh_policy():
            pass
        return self.placer.filter(asking, self.nodes, now=0)

    def place(self, asking):
        node = self.filter(asking).nodes[0]
        allocation = self.placer.commit(asking, node, now=0)
        return node, {
            name: [(grant.gpu, grant.memory_mib, grant.cores) for grant in grants]
            for name, grants in allocation.containers.items()
        }

    def gpu_of(self, **asks):
        node, grants = self.place(pod(**asks))
        return node, grants["app"][0][0]

    def refusal(self, asking):
        verdict = self.filter(asking)
        assert verdict.nodes == []
        (reason,) = set(verdict.refusals.values())
        return reason


class ServedCluster(Cluster):
    """With the queue, which hands out free room before each call."""

    def __init__(self, rules=None, **nodes):
        super().__init__(**nodes)
        self.placer.rules = rules or self.placer.rules
        self.reserver = Reserver(self.placer)
        self.now = 0

    def serve(self):
        """Gives the number of pods that were looked at."""
        return sum(1 for _ in dispatch(self.placer, self.now))

    def filter(self, asking, nodes=None):
        self.serve()
        return self.placer.filter(asking, self.nodes if nodes is None else nodes, self.now)

    def run(self, asking, nodes=None):
        """Bound, and shown by the watch. False if it is left pending."""
        if not (found := self.filter(asking, nodes).nodes):
            return False
        allocation = self.placer.commit(asking, found[0], self.now)
        asking.metadata.annotations["gpuslice.io/allocation"] = allocation.encode()
        asking.spec.node_name = found[0]
        self.placer.observe(asking)
        return asking

    def pending(self, asking, nodes=None):
        assert not self.run(asking, nodes)
        return asking

    def end(self, *pods):
        for each in pods:
            self.placer.forget(each.metadata.uid)

    def granted(self):
        self.serve()
        return set(self.placer.grants)

    def wait(self, seconds):
        """Gives what became of reservations. A pod with no timestamp was created at 0."""
        self.now += seconds
        self.serve()
        return list(filter(None, self.reserver.review(self.now, self.now)))

    def reserved(self):
        return {(n, gpu) for n, gpus in self.placer.ledger.reserved_gpus.items() for gpu in gpus}


def uids(*pods):
    return {each.metadata.uid for each in pods}
