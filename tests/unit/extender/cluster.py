"""A Placer, called as the scheduler would."""

from gpuslice.objects.resources import footprint_of
from gpuslice.scheduling.actions.place import dispatch
from gpuslice.scheduling.actions.reserve import Notice
from gpuslice.scheduling.commit import Commitment
from gpuslice.scheduling.cycle import Ask, Cycle
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.plan import Workload
from gpuslice.scheduling.solver import Solver
from gpuslice.scheduling.state.cluster_state import Rules
from gpuslice.scheduling.state.gangs import Member
from gpuslice.scheduling.steps import Clock, result_of
from gpuslice.scheduling.transaction import Snapshot
from gpuslice.scheduling.victim_rules import PriorityRule
from tests.builders import pod


class Cluster:
    def __init__(self, rules=None, **nodes):
        self.placer = Placer(rules or Rules(manage_whole_gpus=True))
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
        super().__init__(rules, **nodes)
        self.now = 0
        self.clock = Clock(lambda: self.now, lambda: self.now)
        self.cycle = Cycle(self.placer, self.clock)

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
        return [step for step in self.run_cycle() if isinstance(step, Notice)]

    def next_plan(self):
        """Runs a cycle for all pending pods, up to its first plan."""
        self.placer.queue.for_preemption.is_everywhere = True
        return next((step for step in self.run_cycle() if isinstance(step, Commitment)), None)

    def run_cycle(self):
        for step in self.cycle.run():
            if step is Ask.PLACE:
                self.serve()
            yield step

    def reserved(self):
        return {(n, gpu) for n, gpus in self.placer.ledger.reserved_gpus.items() for gpu in gpus}


def uids(*pods):
    return {each.metadata.uid for each in pods}


def victims_for(cluster, asking):
    """Returns the solver's plan for a preemptor, which has no victims if the pod fits."""
    placer = cluster.placer
    member = Member(asking, placer.request_of(asking), footprint_of(asking))
    member.nodes = frozenset(cluster.nodes)
    workload = Workload([member], 1, placer.queue.position_of(asking))
    return result_of(Solver(Snapshot(placer), workload).with_victims(PriorityRule))
