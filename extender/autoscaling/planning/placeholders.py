"""The two kinds of placeholder pod, and what to create and delete so that they match a plan.

A pending one asks for a node. One that is bound keeps its node from being removed, and keeps the
pending ones off that node, so that the autoscaler does not take it for free.
"""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from extender.autoscaling.planning.packing import PlannedNode
from extender.autoscaling.planning.scale_up import ScalePlan
from gpuslice.autoscaling.pools import Pools
from gpuslice.hami import options as hami_options
from gpuslice.objects import names
from gpuslice.objects.node_rules import HOSTNAME, NodeConstraints, PodWithRules, node_requests_of
from gpuslice.objects.pod import Pod
from gpuslice.objects.pod_terms import Term
from gpuslice.objects.resources import CPU, HUGE_PAGES, MEMORY, PODS, STORAGE
from gpuslice.objects.units import MIB
from gpuslice.scheduling.state.node_facts import NodeFacts

Manifest = dict[str, Any]

PRIORITY_CLASS = "gpuslice-placeholder"
_ASKS, _KEEPS = "gpuslice-new-", "gpuslice-keep-"
# The autoscalers share no annotation.
_PROTECTION = {
    "karpenter.sh/do-not-disrupt": "true",
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
}
# No mesh may add a proxy, and our own webhook must leave the GPU resource as it is.
_LABELS = dict([hami_options.OPT_OUT]) | {"sidecar.istio.io/inject": "false"}
_ANNOTATIONS = {"linkerd.io/inject": "disabled"}
_ALONE = {
    "labelSelector": {"matchExpressions": [{"key": names.PLACEHOLDER, "operator": "Exists"}]},
    "topologyKey": HOSTNAME,
}
# The scheduler's back-off is at most 10 s.
_LANDING_SECONDS = 12


class Changes(NamedTuple):
    """In this order. Otherwise an autoscaler would see too many requests, or an unkept node."""

    withdrawn: list[Pod]
    created: list[Manifest]
    released: list[Pod]


class _Ask(NamedTuple):
    """One node that is to be asked for."""

    pool: str
    labels: dict[str, str]
    spec: Manifest
    # How its placeholder's name begins: by all but its amounts, and then by those too.
    kind: str
    stem: str
    is_fresh: bool


def has_landed(placeholder: Pod) -> bool:
    return placeholder.metadata.name.startswith(_ASKS) and bool(placeholder.spec.node_name)


def changes_for(
    plan: ScalePlan, pools: Pools, present: Iterable[Pod], full: Container[str]
) -> Changes:
    """`full` has the pools that have all the nodes that they may have."""
    lacking: dict[str, list[_Ask]] = defaultdict(list)
    for planned in plan.wanted:
        ask = _ask_for(planned, pools, plan.fresh)
        lacking[ask.kind].append(ask)
    unkept, taken = set(plan.kept), set[str]()
    changes = Changes([], [], [])
    for pod in sorted(
        present, key=lambda p: (p.metadata.creation_timestamp or "", p.metadata.name)
    ):
        name, node = pod.metadata.name, pod.spec.node_name
        taken.add(name)
        if pod.finished or pod.metadata.deletion_timestamp:
            changes.withdrawn.append(pod)
        elif node in unkept and name == _keeping_name(node):
            unkept.remove(node)
        elif node:
            changes.released.append(pod)
        elif served := _served_by(name, asks := lacking[name.rsplit("-", 2)[0]]):
            asks.remove(served)
        else:
            changes.withdrawn.append(pod)
    for node in sorted(unkept):
        on_it = {"nodeName": node, "tolerations": [{"operator": "Exists"}]}
        spec = placeholder_spec(pools.image) | on_it
        changes.created.append(_pod(_keeping_name(node), spec, {}))
    free_names: dict[str, Iterator[str]] = {}
    for ask in itertools.chain.from_iterable(lacking.values()):
        if ask.pool not in full:
            free = free_names.setdefault(ask.stem, _names_from(ask.stem, taken))
            changes.created.append(_pod(next(free), ask.spec, ask.labels))
    return changes


def _ask_for(node: PlannedNode, pools: Pools, fresh: Container[str]) -> _Ask:
    spec = _asking_spec(node, pools)
    amounts = spec["containers"][0]["resources"]
    # After a request that went unanswered, the amounts may be what kept the node away.
    needs = sorted(amounts["requests"].keys() - {CPU, MEMORY})
    rules = (
        spec if node.only_for else spec | {"containers": [pools.image, needs, sorted(node.ports)]}
    )
    kind = f"{_ASKS}{node.pool}-{_digest(rules)}"
    is_fresh = all(demand.uid in fresh for demand in node.pods)
    labels = {names.POOL: node.pool} | {_mark_of(term): "" for _, term in node.pods[0].mutual_terms}
    return _Ask(node.pool, labels, spec, kind, f"{kind}-{_digest(amounts)}", is_fresh)


def _served_by(name: str, asks: list[_Ask]) -> _Ask | None:
    """A placeholder outlasts changes of its amounts, because a new one would make the cluster
    autoscaler wait another 30 seconds before it adds or removes any node."""
    stem = name.rpartition("-")[0]
    exact = (ask for ask in asks if ask.stem == stem)
    return next(itertools.chain(exact, (ask for ask in asks if not ask.is_fresh)), None)


def _names_from(stem: str, taken: Container[str]) -> Iterator[str]:
    return (name for n in itertools.count() if (name := f"{stem}-{n}") not in taken)


def _asking_spec(node: PlannedNode, pools: Pools) -> Manifest:
    assert node.constraints
    # A cloud knows a GPU that is cut into instances as one.
    gpus = 1 if any(gpu.isolation for gpu in node.gpus) else node.gpus_used
    requests = {name: _written(name, amount) for name, amount in node.requests.items() if amount}
    del requests[PODS]
    requests[pools.by_name[node.pool].resource] = str(gpus)
    # Kubernetes wants a limit on these, and CPU or RAM beside huge pages.
    limits = {name: requests[name] for name in requests if name not in (CPU, MEMORY, STORAGE)}
    if any(name.startswith(HUGE_PAGES) for name in requests):
        requests.setdefault(MEMORY, "0")
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    affinity: Manifest = {"podAntiAffinity": {required: [_ALONE]}}
    for kind, mark, key in sorted((k, _mark_of(t), t.key) for k, t in node.pods[0].mutual_terms):
        term = {"labelSelector": {"matchLabels": {mark: ""}}, "topologyKey": key}
        affinity.setdefault(kind, {required: []})[required].append(term)
    if node.constraints.affinity:
        affinity["nodeAffinity"] = {required: msgspec.to_builtins(node.constraints.affinity)}
    spec = placeholder_spec(pools.image, {"limits": limits, "requests": requests})
    # So that the autoscaler chooses a node on which no DaemonSet has them.
    spec["containers"][0]["ports"] = [
        {"containerPort": number, "hostPort": number, "protocol": protocol, "hostIP": address}
        for number, protocol, address in sorted(set(node.ports))
    ]
    return spec | {
        "nodeSelector": node.constraints.selector,
        "affinity": affinity,
        "tolerations": node.constraints.tolerations,
    }


def _mark_of(term: Term) -> str:
    """Returns the label by which the placeholders of pods with that term select one another."""
    content = term.key, term.selector, sorted(term.namespaces), term.namespace_selector
    return f"placeholder.gpuslice.io/{_digest(content)}"


def _written(resource: str, amount: int) -> str:
    if resource == CPU:
        return f"{amount}m"
    return f"{-(-amount // MIB)}Mi" if resource in (MEMORY, STORAGE) else str(amount)


def placeholder_spec(image: str, resources: Manifest | None = None) -> Manifest:
    locked = {
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "readOnlyRootFilesystem": True,
    }
    container = {"name": "pause", "image": image, "securityContext": locked}
    return {
        "containers": [container | {"resources": resources or {}}],
        "priorityClassName": PRIORITY_CLASS,
        "terminationGracePeriodSeconds": 0,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
    }


def placeholder(about: Manifest, spec: Manifest) -> Manifest:
    marks = {
        "labels": _LABELS | about["labels"],
        "annotations": _ANNOTATIONS | about["annotations"],
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": about | marks, "spec": spec}


def _pod(name: str, spec: Manifest, labels: dict[str, str]) -> Manifest:
    labels = {names.PLACEHOLDER: "true", **labels}
    return placeholder({"name": name, "labels": labels, "annotations": _PROTECTION}, spec)


def _keeping_name(node: str) -> str:
    return f"{_KEEPS}{node[:30].replace('.', '-')}-{_digest(node)}"


def _digest(content: object) -> str:
    return hashlib.sha256(msgspec.json.encode(content, order="deterministic")).hexdigest()[:8]


class Landings:
    """Leaves it to the scheduler which of the pending placeholders a new node ends.

    If we withdrew one while the scheduler bound another, a new one would have to be made.
    The wait asks for no further node, since an autoscaler too sees that the placeholder fits.
    """

    def __init__(self, facts: NodeFacts) -> None:
        self._facts = facts
        # By node, since when a placeholder has been expected on it.
        self._since: dict[str, float] = {}

    def defer(self, changes: Changes, present: Sequence[PodWithRules], now: float) -> Changes:
        """Spares a placeholder for each node that can take one, and leaves that node free."""
        pending = {pod.metadata.uid: pod for pod in present if not pod.spec.node_name}
        occupied = {pod.spec.node_name for pod in present}
        surplus = [pending[p.metadata.uid] for p in changes.withdrawn if p.metadata.uid in pending]
        created, spared, expected = [], set(), {}
        for manifest in changes.created:
            node = manifest["spec"].get("nodeName")
            if node in self._facts.limits and node not in occupied:
                # The watch of all pods may be ahead of that of the placeholders.
                has_one = not pending.keys().isdisjoint(self._facts.pods.on(node))
                if pod := next((p for p in surplus if has_one or self._fits(p, node)), None):
                    expected[node] = self._since.get(node, now)
                    if now < expected[node] + _LANDING_SECONDS:
                        surplus.remove(pod)
                        spared.add(pod.metadata.uid)
                        continue
            created.append(manifest)
        self._since = expected
        withdrawn = [pod for pod in changes.withdrawn if pod.metadata.uid not in spared]
        return Changes(withdrawn, created, changes.released)

    def _fits(self, pod: PodWithRules, node: str) -> bool:
        facts, free = self._facts, self._facts.free_on(node)
        ports = (port for other in facts.pods.on(node).values() for port in other.ports)
        return (
            all(amount <= free.get(name, 0) for name, amount in node_requests_of(pod).items())
            and NodeConstraints.of(pod).admit(node, facts.labels[node], facts.limits[node])
            and not any(own.clashes_with(port) for port in ports for own in pod.host_ports)
        )
