"""The extender's Prometheus metrics."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily

from extender.metrics.autoscaling import AutoscalingMetrics
from extender.metrics.hami import hami_families
from extender.metrics.spare import SpareMetrics
from extender.metrics.teams import TeamMetrics
from gpuslice.gpus.mig import is_placement
from gpuslice.objects.units import ALL_CORES, MIB
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.state.ledger import NodeState
from gpuslice.teams.quota import Limit

_BUCKETS = (0.0005, 0.001, 0.002, 0.003, 0.006, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)
# In the order of a charge.
_QUOTA_UNITS = (("memory_{}_bytes", MIB), ("cores_{}_ratio", 1 / ALL_CORES), ("{}_gpus", 1))


class Metrics:
    def __init__(self, placer: Placer, *, as_hami: bool = False) -> None:
        self._as_hami = as_hami
        self._quotas: list[tuple[str, Limit, int]] = []
        self.leads: Callable[[], bool] = lambda: True
        self._placer = placer
        self._states: dict[str, NodeState] = {}
        self._reserved: list[tuple[str, str]] = []
        self._teams, self._spare = TeamMetrics(placer), SpareMetrics(placer.ledger)
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(self)
        registry.register(self._teams)
        registry.register(self._spare)
        self.autoscaling = AutoscalingMetrics()
        registry.register(self.autoscaling)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"gpuslice_{name}", meaning, labels, registry=registry)

        meaning = "Calls to the extender. The result is ok, no_fit, refused, bad_request or error"
        self.calls = counter("extender_requests", meaning, "verb", "result")
        self.seconds = Histogram(
            "gpuslice_extender_request_duration_seconds",
            "Time to answer a call",
            ["verb"],
            buckets=_BUCKETS,
            registry=registry,
        )
        self.wakeups = counter("wakeups", "Pending pods that were sent back to the scheduler")
        self.holds_expired = counter("holds_expired", "Holds that no bind followed in time")
        self.preemptions = counter("preemptions", "Pods evicted for more important ones")
        self.reclaimed = counter(
            "reclaimed_pods", "Borrowers evicted for a guarantee or a fair share"
        )
        meaning = "Spare pods, idle pods and timed-out gangs evicted, by the reason of their Event"
        self.agreed_evictions = counter("agreed_evictions", meaning, "reason")
        self.moves = counter(
            "moves",
            "Moves for a pending pod or for defrag that have ended as moved or failed",
            "cause",
            "result",
        )
        self.resizes = counter("resizes", "Resizes that are done")
        self.direct_binds = counter(
            "direct_binds", "Pending pods bound without waiting for the scheduler to retry them"
        )
        self.nominations = counter(
            "nominations", "Pods whose node was chosen before the scheduler asked"
        )
        leader = Gauge("gpuslice_leader", "Whether this replica places pods", registry=registry)
        leader.set_function(lambda: self.leads())
        for name, meaning, pods in (
            ("pods_spare", "Spare pods that have memory", placer.ledger.spare_uids),
            ("reservations", "Pods that wait for their victims to end", placer.clearings),
            ("pods_waiting", "Pods for which no GPU had room", placer.waiting),
            ("moves_active", "Moves for whose replacement room is reserved", placer.moves.by_uid),
            ("resizes_pending", "Running pods whose share is yet to change", placer.resizes.by_uid),
            ("holds", "Pods between filter and bind", placer.choices),
            ("binds_unconfirmed", "Bindings that the watch has not shown yet", placer.writes),
        ):
            Gauge(f"gpuslice_{name}", meaning, registry=registry).set_function(pods.__len__)
        meaning = "Pods that are bound to a share or have one reserved"
        booked = Gauge("gpuslice_pods_booked", meaning, registry=registry)
        booked.set_function(lambda: placer.allocated_pods.with_a_share)

    def snapshot(self) -> None:
        """Call on the event loop. collect() runs in a thread, and must not touch the ledger."""
        # A standby knows the same, but sums over all replicas would count it twice.
        ledger, leads = self._placer.ledger, self.leads()
        self._states = dict(ledger.states()) if leads else {}
        self._reserved = [
            (node, gpu) for node, gpus in ledger.reserved_gpus.items() for gpu in gpus
        ]
        self._quotas = list(ledger.teams.uses()) if leads else []
        self._teams.snapshot(leads=leads)
        self._spare.snapshot(leads=leads)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        def by_gpu(name: str, meaning: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"gpuslice_gpu_{name}", meaning, labels=["node", "gpu"])

        capacity = by_gpu("memory_capacity_bytes", "Memory that can be allocated")
        memory = by_gpu("memory_allocated_bytes", "Memory that is allocated or held")
        outside = by_gpu("memory_unbookable_bytes", "Memory that is left to unmanaged processes")
        cores = by_gpu("cores_allocated_ratio", "Compute that is allocated or held")
        containers = by_gpu("containers", "Containers that have a share")
        blocked = GaugeMetricFamily(
            "gpuslice_node_blocked",
            "Present while an unreadable allocation or GPUNode closes the node",
            labels=["node"],
        )
        shown = set[tuple[str, str]]()
        for node, state in self._states.items():
            if state.unreadable:
                blocked.add_metric([node], 1)
            for gpu, load in state.laid_out():
                labels = [node, gpu.id]
                if gpu.parent:
                    shown.add((node, gpu.id))
                capacity.add_metric(labels, gpu.memory_mib * MIB)
                memory.add_metric(labels, load.memory_mib * MIB)
                outside.add_metric(labels, gpu.outside_mib * MIB)
                cores.add_metric(labels, load.cores / ALL_CORES)
                containers.add_metric(labels, load.containers)
        reserved = by_gpu("reserved", "Present while it is reserved for a pod that has waited long")
        for node_and_gpu in self._reserved:
            if node_and_gpu in shown or not is_placement(node_and_gpu[1]):
                reserved.add_metric(node_and_gpu, 1)
        yield from (capacity, memory, outside, cores, containers, blocked, reserved)
        yield from self._quota_families()
        if self._as_hami:
            yield from hami_families(self._states)

    def _quota_families(self) -> Iterator[GaugeMetricFamily]:
        labels = ("namespace", "quota", "resource")
        for amount, (name, scale) in enumerate(_QUOTA_UNITS):
            used, most = (
                GaugeMetricFamily(f"gpuslice_quota_{name.format(word)}", meaning, labels=labels)
                for word, meaning in (("used", "Charged to a quota"), ("limit", "A quota's limit"))
            )
            for namespace, limit, charged in self._quotas:
                if limit.amount == amount:
                    used.add_metric((namespace, limit.quota, limit.key), charged * scale)
                    most.add_metric((namespace, limit.quota, limit.key), limit.most * scale)
            yield from (used, most)
