"""Which metrics a service exports, and which of a pod's labels they carry."""

import fnmatch
import re
from collections.abc import Iterable
from pathlib import Path

import msgspec
from prometheus_client import CollectorRegistry, Metric, disable_created_metrics
from prometheus_client.registry import Collector

from gpuslice.runtime.yamlfile import FollowedFile, read_yaml

_OWN_LABELS = ("node", "gpu", "namespace", "pod", "container", "job", "instance")


class MetricChoice(msgspec.Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    # By name or pattern. The longest that matches decides.
    metrics: dict[str, bool] = {}
    # The metric's label, and the pod's label that fills it.
    pod_labels: dict[str, str] = {}

    def __post_init__(self) -> None:
        for label in self.pod_labels:
            if label in _OWN_LABELS or not re.fullmatch(r"[a-zA-Z][a-zA-Z0-9_]*", label):
                raise ValueError(
                    f"podLabels has {label[:80]!r}; write letters, digits and _, and none of "
                    f"{', '.join(_OWN_LABELS)}, as in team: example.com/team"
                )

    def exports(self, name: str) -> bool:
        matching = [each for each in self.metrics if fnmatch.fnmatchcase(name, each.strip())]
        return not matching or self.metrics[max(sorted(matching), key=len)]


class ChosenMetrics(Collector):
    def __init__(self, registry: CollectorRegistry, path: Path | None) -> None:
        # They would double the counters, and no query needs them.
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry
        self._file = FollowedFile(path, lambda file: read_yaml(file, MetricChoice), MetricChoice())

    @property
    def choice(self) -> MetricChoice:
        return self._file.content

    def collect(self) -> Iterable[Metric]:
        self._file.refresh()
        choice = self.choice
        for family in self._registry.collect():
            if choice.exports(family.name + ("_total" if family.type == "counter" else "")):
                yield family
