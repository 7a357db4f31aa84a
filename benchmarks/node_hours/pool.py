"""One pool with the product's placement, scale-up and defrag, and an autoscaler that obeys."""

import itertools

import msgspec

from benchmarks.manifests import manifest_of
from extender.autoscaling.planning.scale_up import ScaleUp
from gpuslice.allocations.assignment import Assignment
from gpuslice.allocations.moves import REST_SECONDS
from gpuslice.autoscaling.pools import Pools
from gpuslice.gpus.inventory import Inventory
from gpuslice.gpus.request import Request
from gpuslice.objects import names
from gpuslice.objects.node import Node
from gpuslice.objects.node_rules import PodWithRules
from gpuslice.objects.resources import footprint_of
from gpuslice.scheduling.actions.defrag import plan_defrag
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.state.cluster_state import Rules
from gpuslice.scheduling.steps import SteppedSearch
from gpuslice.scheduling.transaction import Snapshot
from gpuslice.simulation.trace import TraceNode, TracePod

_UNSCHEDULABLE = {"conditions": [{"type": "PodScheduled", "reason": "Unschedulable"}]}


class SimulatedPool:
    def __init__(self, machine: TraceNode) -> None:
        gpus = {"vendor": "nvidia", "model": machine.model, "memoryMiB": machine.gpu_mib}
        self._has = {"cpu": f"{machine.cpu_milli}m", "memory": f"{machine.memory_mib}Mi"}
        pool = {
            "nodeSelector": {"pool": "p"},
            "gpus": [gpus | {"count": machine.gpu}],
            "maxNodes": 20_000,
        }
        self._pools = Pools({"pools": {"p": pool | self._has}})
        self._inventory = Inventory(
            gpus=self._pools.by_name["p"].node_gpus,
            cpu_milli=machine.cpu_milli,
            ram_mib=machine.memory_mib,
        )
        self._placer = Placer(Rules())
        self._scale_up = ScaleUp(self._placer)
        self._numbers = itertools.count()
        self._pods: dict[str, tuple[PodWithRules, Request]] = {}
        self._resting: dict[str, float] = {}
        self.pending: dict[str, PodWithRules] = {}
        # They are paid for from the moment that they are asked for.
        self._starting = 0
        self.moves = 0

    @property
    def nodes(self) -> int:
        return len(self._placer.ledger.inventories) + self._starting

    def submit(self, pod: TracePod) -> None:
        content = manifest_of(pod)
        content["status"] = _UNSCHEDULABLE
        content["metadata"] |= {"uid": pod.name, "ownerReferences": [{"controller": True}]}
        resources = content["spec"]["containers"][0]["resources"]
        resources["limits"] = {names.SLOT: "1"}
        decoded = self.pending[pod.name] = msgspec.convert(content, PodWithRules)
        request = self._placer.request_of(decoded)
        assert request
        self._pods[pod.name] = decoded, request

    def remove(self, name: str) -> None:
        del self._pods[name]
        self.pending.pop(name, None)
        self._placer.forget(name)

    def step(self, now: float) -> None:
        """The nodes that were asked for at the last step come, and those that are empty go."""
        placer = self._placer
        for _ in range(self._starting):
            self._add_node(now)
        self._place()
        for node in [n for n in placer.ledger.inventories if not placer.ledger.assignments_on(n)]:
            placer.ledger.set_inventory(node, None)
            placer.facts.remove_node(node)
        # The second plan comes when the nodes have settled, and the pods have waited enough.
        for at in (now, now + 60):
            planning = SteppedSearch(
                self._scale_up.plan(self._pools, self.pending.values(), (), at, at)
            )
            for _ in planning:
                pass
        self._starting = len(planning.result.wanted) if planning.result else 0

    def defrag(self, now: float, most: int) -> None:
        ledger = self._placer.ledger
        bound = (pod for uid, (pod, _) in self._pods.items() if uid not in self.pending)
        movable = (pod for pod in bound if self._resting.get(pod.metadata.uid, 0) <= now)
        for _, move, _ in plan_defrag(Snapshot(self._placer), movable, most).moves:
            moved = Assignment(move.node, move.loads, "", move.footprint)
            ledger.allocate(move.uid, moved)
            assert ledger.is_valid(moved), "a move has overbooked a GPU"
            # All GPUs are alike, so the pod's record of its share still has the right amounts.
            self._pods[move.uid][0].spec.node_name = move.node
            self._resting[move.uid], self.moves = now + REST_SECONDS, self.moves + 1

    def _place(self) -> None:
        placer = self._placer
        for uid, pod in list(self.pending.items()):
            for _ in placer.refresh_policy():
                pass
            cpu, ram = footprint = footprint_of(pod)
            nodes = [
                name
                for name, state in placer.ledger.states().items()
                if state.requested.cpu_milli + cpu <= state.allocatable.cpu_milli
                and state.requested.ram_mib + ram <= state.allocatable.ram_mib
            ]
            if not nodes:
                continue
            best, ranking = placer.place(uid, self._pods[uid][1], footprint, nodes, 1)
            if best:
                pod.spec.node_name = best[0]
                pod.metadata.annotations[names.ALLOCATION] = ranking.allocation(best[0]).encode()
                del self.pending[uid]

    def _add_node(self, now: float) -> None:
        name = f"node-{next(self._numbers)}"
        status = {"allocatable": self._has | {"pods": "256", names.SLOT: "256"}}
        content = {"metadata": {"name": name, "labels": {"pool": "p"}}, "status": status}
        self._placer.facts.put_node(msgspec.convert(content, Node), now)
        self._placer.ledger.set_inventory(name, self._inventory)
