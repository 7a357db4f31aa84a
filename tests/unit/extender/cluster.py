"""A Placer, called as the scheduler would."""

from extender.core.placer import Placer, Rules
from tests.builders import pod


class Cluster:
    def __init__(self, **nodes):
        self.placer = Placer(Rules(manage_whole_gpus=True))
        self.nodes = list(nodes)
        for name, cards in nodes.items():
            self.placer.ledger.set_inventory(name, cards)

    def filter(self, asking):
        for _ in self.placer.study():
            pass
        return self.placer.filter(asking, self.nodes, now=0)

    def place(self, asking):
        node = self.filter(asking).nodes[0]
        allocation = self.placer.commit(asking, node, now=0)
        return node, {
            name: [(grant.gpu, grant.memory_mib, grant.cores) for grant in grants]
            for name, grants in allocation.containers.items()
        }

    def card_of(self, **asks):
        node, grants = self.place(pod(**asks))
        return node, grants["app"][0][0]

    def refusal(self, asking):
        verdict = self.filter(asking)
        assert verdict.nodes == []
        (reason,) = set(verdict.refusals.values())
        return reason
