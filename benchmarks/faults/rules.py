"""Judges affinity, host ports and evictions from the API, with no code of the product's."""

import itertools
import json
from collections.abc import Iterator, Mapping

from benchmarks.recount import GpuKey, Json

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"

# By node, its labels.
Nodes = Mapping[str, Mapping[str, str]]


def evictions_in_vain(before: list[Json], after: list[Json]) -> set[str]:
    """Names each victim whose GPU no new pod has. Every pod takes one whole GPU."""
    staying = [pod for pod in after if "deletionTimestamp" not in pod["metadata"]]
    taken = set(map(gpu_of, staying))
    return {f"{_name(pod)} was evicted in vain" for pod in before if gpu_of(pod) not in taken}


def broken_rules(pods: list[Json], nodes: Nodes) -> set[str]:
    """For the pods of one namespace, with terms that use matchLabels."""
    bound = [pod for pod in pods if "nodeName" in pod["spec"]]
    findings = set()
    for pod, other in itertools.permutations(bound, 2):
        if pod["spec"]["nodeName"] == other["spec"]["nodeName"] and _ports(pod) & _ports(other):
            findings.add(f"{_name(pod)} shares a host port")
        for term in _terms_for(pod, "podAntiAffinity", other):
            if _are_near(pod, other, term, nodes):
                findings.add(f"{_name(pod)} is beside a pod that it must avoid")
        # The run's pods that select one another all begin in one domain.
        for term in _terms_for(pod, "podAffinity", other):
            if not _are_near(pod, other, term, nodes):
                findings.add(f"{_name(pod)} is away from a pod that it must be near")
    return findings


def gpu_of(pod: Json) -> GpuKey | None:
    if not (record := pod["metadata"]["annotations"].get("gpuslice.io/allocation")):
        return None
    return pod["spec"]["nodeName"], json.loads(record)["containers"]["app"][0]["gpu"]


def _terms_for(pod: Json, kind: str, other: Json) -> Iterator[Json]:
    for term in pod["spec"].get("affinity", {}).get(kind, {}).get(REQUIRED, ()):
        if term["labelSelector"]["matchLabels"].items() <= other["metadata"]["labels"].items():
            yield term


def _are_near(pod: Json, other: Json, term: Json, nodes: Nodes) -> bool:
    key = term["topologyKey"]
    return nodes[pod["spec"]["nodeName"]][key] == nodes[other["spec"]["nodeName"]][key]


def _ports(pod: Json) -> set[int]:
    return {port["hostPort"] for port in pod["spec"]["containers"][0].get("ports", ())}


def _name(pod: Json) -> str:
    return str(pod["metadata"]["name"])
