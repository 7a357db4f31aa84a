"""Packs pending pods onto new nodes, within the quotas and each pool's cap."""

import copy
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from extender.autoscaling.planning.demand import Demand
from extender.autoscaling.planning.new_nodes import narrowed
from gpuslice.allocations.arrangement import largest_first, tightest
from gpuslice.autoscaling.pools import Pool, Pools
from gpuslice.gpus.allocation import peak_loads
from gpuslice.gpus.fit import Amounts, capacity, left_after
from gpuslice.gpus.inventory import Gpu
from gpuslice.objects.node import NodeLimits
from gpuslice.objects.node_rules import NodeConstraints
from gpuslice.objects.pod import HostPort
from gpuslice.objects.pod_terms import Term
from gpuslice.objects.resources import Quantities, total_of
from gpuslice.objects.selectors import NodeSelector, NodeTerm, Requirement
from gpuslice.teams.accounts import Account, Charges, charges_of
from gpuslice.teams.quota import OUTSIDERS, UNLIMITED, Allowance, Limit


@dataclass(eq=False)
class PlannedNode:
    """A node on which pending pods are packed in advance. It is new, or yet to be asked for."""

    pool: str
    gpus: Sequence[Gpu]
    free: Sequence[Amounts]
    # What is left of the other resources. One that is not named is taken to be plentiful.
    room: Quantities
    # Of a node that exists.
    name: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    limits: NodeLimits | None = None
    # Until it is, some of its device plugins may still be starting.
    is_in_use: bool = False
    # Of one that does not: what its placeholder requires, and the one owner that may use it.
    constraints: NodeConstraints | None = None
    only_for: str = ""
    pods: tuple[Demand, ...] = ()
    # Of the pods that are planned on it, and the ports also of those that it runs.
    anti_affinity: frozenset[Term] = frozenset()
    ports: tuple[HostPort, ...] = ()

    @classmethod
    def empty(cls, name: str, pool: Pool) -> "PlannedNode":
        gpus = pool.node_gpus
        return cls(name, gpus, [*map(capacity, gpus)], pool.allocatable)

    @property
    def gpus_used(self) -> int:
        return sum(room != capacity(gpu) for gpu, room in zip(self.gpus, self.free, strict=True))

    @property
    def requests(self) -> Quantities:
        """Returns what to ask for. If no node came, their sum may be more than any has."""
        asked = [demand.requests_on(self.gpus) for demand in self.pods]
        total = total_of(asked)
        if not self.only_for:
            return total
        return {name: max(requests.get(name, 0) for requests in asked) for name in total}

    def take(self, demand: Demand, allowance: Allowance, only_for: str = "") -> Charges | None:
        """Returns what the pod's quota is charged, or None if it does not fit here."""
        asked = demand.requests_on(self.gpus)
        room = {name: left - asked.get(name, 0) for name, left in self.room.items()}
        if min(room.values(), default=0) < 0 or not self._admits(demand, only_for):
            return None
        found = tightest(demand.request, self.gpus, self.free, allowance)
        if isinstance(found, str):
            return None
        loads = peak_loads(found, demand.request.phases)
        self.free = left_after(self.free, self.gpus, loads)
        self.room, self.pods = room, (*self.pods, demand)
        self.anti_affinity = self.anti_affinity.union(demand.anti_affinity)
        self.ports += demand.ports
        return charges_of(loads, self.gpus)

    def _clashes_with(self, demand: Demand) -> bool:
        return (
            any(own.clashes_with(port) for own in demand.ports for port in self.ports)
            or any(map(demand.is_selected_by, self.anti_affinity))
            or any(pod.is_selected_by(term) for term in demand.anti_affinity for pod in self.pods)
        )

    def _admits(self, demand: Demand, only_for: str) -> bool:
        if self._clashes_with(demand):
            return False
        if self.limits:
            lacks_device = self.is_in_use and demand.devices - self.room.keys()
            return not lacks_device and demand.constraints.admit(
                self.name, self.labels, self.limits
            )
        ours, its = self.constraints, demand.by_pool.get(self.pool)
        if not ours or not its or only_for != self.only_for:
            return False
        # Any node that suits the placeholder must suit it, and no other pod's wish hold it back.
        pool = demand.pools.by_name[self.pool]
        first = self.pods[0] if self.pods else demand
        unstated = (demand.devices ^ first.devices) - pool.resources.keys()
        if unstated or demand.mutual_terms != first.mutual_terms:
            return False
        has_known_taints = pool.taints is not None
        return (its.selector, its.affinity) == (ours.selector, ours.affinity) and (
            has_known_taints or all(each in its.tolerations for each in ours.tolerations)
        )


class Choice(NamedTuple):
    """Where a pod may ask for a node."""

    # The best first.
    pools: Sequence[str]
    # Set if its node is not to be shared with the pods of another owner.
    only_for: str = ""


class Refusal(NamedTuple):
    reason: str
    cause: str


class Packing:
    def __init__(
        self,
        pools: Pools,
        arriving: Sequence[PlannedNode],
        nodes_left: Mapping[str, int],
        allowance_of: Callable[[Account], Allowance],
    ) -> None:
        """`arriving` has the nodes that exist, and that pending pods have had no time to take.

        nodes_left: by pool, how many more its cap allows.
        """
        self._pools, self._allowance_of = pools, allowance_of
        self.arriving = list(arriving)
        self.wanted: list[PlannedNode] = []
        self.nodes_left = Counter(nodes_left)
        # Nodes that have settled, on which only members of gangs are planned.
        self.existing: list[PlannedNode] = []
        self._choices: dict[Demand, Choice] = {}
        self._anti_affinity: set[Term] = set()
        self._spent = Counter[tuple[str, str, str]]()
        # By a pod's shape and a list of nodes, how many of them are known to have no room for it.
        self._full = Counter[tuple[int, str, int]]()

    def add(
        self, demand: Demand, choice: Choice, *, may_use_existing: bool = False
    ) -> Refusal | None:
        allowance = self._allowance(demand.account)
        self._choices[demand] = choice
        self._anti_affinity.update(demand.anti_affinity)
        lists = ([self.existing] if may_use_existing else []) + [self.arriving, self.wanted]
        for nodes in lists:
            if (charges := self._first_fit(demand, nodes, allowance, choice.only_for)) is not None:
                self._charge(demand.account, allowance, charges)
                return None
        refusals = []
        for name in choice.pools:
            pool = self._pools.by_name[name]
            node = self._new_node(name, demand)
            if (charges := node.take(demand, allowance, choice.only_for)) is None:
                empty = [*map(capacity, node.gpus)]
                objection = tightest(demand.request, node.gpus, empty, allowance)
                refusals.append(Refusal("OverQuota", f"it {objection}"))
            elif self.nodes_left[name] <= 0:
                cause = f"the pool {name} would exceed its maxNodes of {pool.max_nodes}"
                refusals.insert(0, Refusal("PoolFull", cause))
            else:
                self.nodes_left[name] -= 1
                self.wanted.append(node)
                self._charge(demand.account, allowance, charges)
                return None
        return refusals[0]

    def add_all(
        self,
        members: Sequence[tuple[Demand, Choice]],
        *,
        may_use_existing: bool,
        is_trial: bool = False,
    ) -> Generator[None, None, Refusal | int]:
        """Adds all of them or none, and returns how many more nodes that takes.

        Room on settled nodes counts only if it is not enough. A trial leaves no trace.
        """
        existing, arriving, wanted = list(self.existing), list(self.arriving), list(self.wanted)
        counts = self.nodes_left.copy(), self._spent.copy()
        refusal = None
        for demand, choice in members:
            if refusal := self.add(demand, choice, may_use_existing=may_use_existing):
                break
            yield
        # They are pending, so if all seem to fit, something that we do not judge is in the way.
        is_doubtful = not refusal and (self.arriving, self.wanted) == (arriving, wanted)
        added = len(self.wanted) - len(wanted)
        if refusal or is_doubtful or is_trial:
            self.existing, self.arriving, self.wanted = existing, arriving, wanted
            self.nodes_left, self._spent = counts
            self._full.clear()
        if is_doubtful:
            return (yield from self.add_all(members, may_use_existing=False, is_trial=is_trial))
        return refusal or added

    def tighten(self) -> Iterator[None]:
        """The queue's order has decided who gets a node. The largest first may need fewer."""
        for name in {node.pool for node in self.wanted}:
            before = [node for node in self.wanted if node.pool == name]
            size, after = before[0].gpus[0].memory_mib, list[PlannedNode]()
            pods = [demand for node in before for demand in node.pods]
            self._full.clear()
            for demand in sorted(pods, key=lambda each: -_size_of(each, size)):
                only_for = self._choices[demand].only_for
                if self._first_fit(demand, after, UNLIMITED, only_for) is None:
                    after.append(self._new_node(name, demand))
                    after[-1].take(demand, UNLIMITED, only_for)
                yield
            if len(after) < len(before):
                self.wanted = [node for node in self.wanted if node.pool != name] + after

    def follow_the_arrived(self) -> None:
        """Keeps the rules between replicas also towards those whose placeholder has gone."""
        domains: dict[tuple[str, Term], set[str]] = {}
        for node in self.arriving:
            for kind, term in {rule for demand in node.pods for rule in demand.mutual_terms}:
                if term.key in node.labels:
                    domains.setdefault((kind, term), set()).add(node.labels[term.key])
        for node in self.wanted:
            required = sorted(
                ("In" if kind == "podAffinity" else "NotIn", term.key, sorted(domains[kind, term]))
                for kind, term in node.pods[0].mutual_terms & domains.keys()
            )
            if required and node.constraints:
                rules = [Requirement(how, key, values=values) for how, key, values in required]
                constraints = narrowed(node.constraints, [NodeSelector([NodeTerm(rules)])])
                # A placeholder must have a term.
                if constraints.affinity and constraints.affinity.node_selector_terms:
                    node.constraints = constraints

    def _new_node(self, name: str, demand: Demand) -> PlannedNode:
        node = PlannedNode.empty(name, self._pools.by_name[name])
        node.constraints, node.only_for = demand.by_pool[name], self._choices[demand].only_for
        return node

    def _first_fit(
        self, demand: Demand, nodes: list[PlannedNode], allowance: Allowance, only_for: str
    ) -> Charges | None:
        pools = self._choices[demand].pools
        repelled_by = frozenset(filter(demand.is_selected_by, self._anti_affinity))
        key = hash((demand.shape, repelled_by, *pools)), only_for, id(nodes)
        for index in range(self._full[key], len(nodes)):
            # The lists that add_all has kept must not change.
            node = copy.copy(nodes[index])
            is_open = node.pool in pools or nodes is self.existing
            if is_open and (charges := node.take(demand, allowance, only_for)) is not None:
                nodes[index] = node
                return charges
            self._full[key] = index + 1
        return None

    def _allowance(self, account: Account) -> Allowance:
        """A new node adds to the room that nobody is guaranteed, so that limit is left out."""
        limits = (
            pair for pair in self._allowance_of(account).limits if pair[0].holder != OUTSIDERS
        )
        return Allowance([(cap, left - self._spent[_key(account, cap)]) for cap, left in limits])

    def _charge(self, account: Account, allowance: Allowance, charges: Charges) -> None:
        for limit, _ in allowance.limits:
            self._spent[_key(account, limit)] += limit.part_of(charges)


def _key(account: Account, limit: Limit) -> tuple[str, str, str]:
    return limit.holder or account.namespace, limit.quota, limit.key


def _size_of(demand: Demand, gpu_mib: int) -> float:
    """Returns the size of its largest container, in GPUs."""
    largest = largest_first(demand.request)[0]
    return largest.gpus * max(largest.memory.on(gpu_mib) / gpu_mib, (largest.cores or 0) / 100)
