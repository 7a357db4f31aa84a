"""The metrics of the pools that an autoscaler grows."""

from collections import Counter
from collections.abc import Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from extender.autoscaling.planning.scale_up import ScalePlan
from gpuslice.autoscaling.pools import Pools

_GAUGES = (
    ("pool_nodes", "The nodes that a pool has", "pool"),
    ("pool_max_nodes", "A pool's cap", "pool"),
    ("pool_nodes_requested", "Nodes that have been asked for", "pool"),
    ("pods_without_node_request", "Pending pods for which no node is asked for", "reason"),
)


class AutoscalingMetrics(Collector):
    def __init__(self) -> None:
        self.placeholders_refused = 0
        self._values: list[Mapping[str, int]] = []
        self.clear()

    def show(self, pools: Pools, nodes: Counter[str], plan: ScalePlan) -> None:
        requested = Counter(node.pool for node in plan.wanted)
        self._values = [
            {name: nodes[name] for name in pools.by_name},
            {name: pool.max_nodes for name, pool in pools.by_name.items()},
            {name: requested[name] for name in pools.by_name},
            Counter(each.reason for each in plan.refusals.values()),
        ]

    def clear(self) -> None:
        self._values = [{}] * len(_GAUGES)

    def collect(self) -> Iterator[Metric]:
        for (name, meaning, label), values in zip(_GAUGES, self._values, strict=True):
            family = GaugeMetricFamily(f"gpuslice_{name}", meaning, labels=[label])
            for key, value in values.items():
                family.add_metric([key], value)
            yield family
        meaning = "Placeholder pods that the API server refused"
        yield CounterMetricFamily(
            "gpuslice_placeholders_refused", meaning, self.placeholders_refused
        )
