"""Schedulers that are down, or set up in a way that loses or misplaces GPU pods."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import yaml

from gpuslice.objects import names
from gpuslice.objects.pod import Fields, Object
from gpuslice_cli.doctor.findings import Finding, finding
from gpuslice_cli.doctor.objects import APP, Pod

# The bind of a gang's member waits up to 25 s for the others.
_LEAST_TIMEOUT_SECONDS = 30
_SECONDS = {"h": 3600, "m": 60, "s": 1, "ms": 1e-3}


class ConfigMap(Object):
    data: dict[str, str] = {}


class _Profile(Fields):
    scheduler_name: str = "default-scheduler"
    percentage_of_nodes_to_score: int = 0


class _Extender(Fields):
    filter_verb: str = ""
    bind_verb: str = ""
    preempt_verb: str = ""
    ignorable: bool = False
    node_cache_capable: bool = False
    http_timeout: str | float | None = None
    managed_resources: list[dict[str, Any]] = []


class _Configuration(Fields):
    kind: str
    percentage_of_nodes_to_score: int = 0
    profiles: list[_Profile] = []
    extenders: list[_Extender] = []


def setting_findings(config_maps: Sequence[ConfigMap]) -> Iterator[Finding]:
    for each in config_maps:
        subject = f"configmap/{each.metadata.namespace}/{each.metadata.name}"
        for text in each.data.values():
            if "KubeSchedulerConfiguration" in text:
                with contextlib.suppress(msgspec.DecodeError, yaml.YAMLError):
                    for problem in _unsafe(msgspec.yaml.decode(text, type=_Configuration)):
                        yield finding("scheduler-settings", problem, subject)


def _unsafe(config: _Configuration) -> Iterator[str]:
    for extender in config.extenders:
        if all(each.get("name") != names.SLOT for each in extender.managed_resources):
            continue
        if extender.ignorable:
            yield "with ignorable: true, pods are bound with no GPU whenever the extender is down"
        if not (extender.filter_verb and extender.bind_verb):
            yield "without filterVerb and bindVerb, pods are bound with no GPU"
        if not extender.preempt_verb:
            yield "without preemptVerb, pods are evicted on nodes whose GPUs do not fit"
        if not extender.node_cache_capable:
            yield "without nodeCacheCapable: true, the extender refuses every call"
        if _seconds_in(str(extender.http_timeout)) < _LEAST_TIMEOUT_SECONDS:
            yield (
                "without httpTimeout: 30s or more, the scheduler gives up on binds that wait for "
                "the rest of their gang"
            )
        ours = [each for each in config.profiles if each.scheduler_name == names.SCHEDULER]
        own = [each.percentage_of_nodes_to_score for each in ours or config.profiles] or [0]
        if all((each or config.percentage_of_nodes_to_score) < 100 for each in own):
            yield "without percentageOfNodesToScore: 100, pods wait though a GPU is free"


def _seconds_in(duration: str) -> float:
    """Reads a duration as Go writes it, such as 1m30s."""
    parts = re.findall(r"([0-9]{0,20}\.?[0-9]{1,20})(ms|[hms])", duration)
    return sum(float(number) * _SECONDS[unit] for number, unit in parts)


def replica_findings(pods: Sequence[Pod], server_version: str) -> Iterator[Finding]:
    for pod in pods:
        if pod.metadata.labels.get(APP) != "gpuslice-extender" or pod.metadata.deletion_timestamp:
            continue
        if pod.why_not_ready:
            yield finding("scheduler-down", f"a replica is down: {pod.why_not_ready}", pod.subject)
        for container in pod.spec.containers:
            own, server = _minor(container.image.rpartition("/")[2]), _minor(server_version)
            if container.name == "kube-scheduler" and own and server - own not in (0, 1):
                problem = f"kube-scheduler 1.{own} does not suit an API server of 1.{server}"
                yield finding("scheduler-version", problem, pod.subject)


def _minor(version: str) -> int:
    found = re.search(r"v1\.([0-9]+)\.", version)
    return int(found[1]) if found else 0
