"""Reads the cluster and runs every check."""

import contextlib
from collections.abc import Iterator
from typing import Any

from gpuslice.gpus.inventory import GPUNode, UnreadableInventory
from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError
from gpuslice.kube.watch import FROM_CACHE, list_all
from gpuslice.objects.node import Node
from gpuslice.objects.pod import Object
from gpuslice.scheduling.loading import add_quotas, state_of
from gpuslice.teams.quota import ResourceQuota
from gpuslice_cli.doctor.admission import gpu_pod_findings, own_pod_findings
from gpuslice_cli.doctor.autoscaling import autoscaling_findings
from gpuslice_cli.doctor.findings import Finding, finding, grouped
from gpuslice_cli.doctor.firewall import firewall_findings
from gpuslice_cli.doctor.guarantees import fleet_findings, namespace_findings
from gpuslice_cli.doctor.nodes import node_findings, selftest_findings
from gpuslice_cli.doctor.objects import Pod
from gpuslice_cli.doctor.pods import pod_findings
from gpuslice_cli.doctor.requests import Workloads, pod_request_findings
from gpuslice_cli.doctor.scheduler import ConfigMap, replica_findings, setting_findings
from gpuslice_cli.fleet.extender import home_in
from gpuslice_cli.fleet.source import conventions_of, list_if_allowed


class _RuntimeClass(Object):
    handler: str


async def examine(api: Api, tenants_namespace: str, only_there: bool) -> list[Finding]:
    findings: list[Finding] = []

    @contextlib.contextmanager
    def if_allowed() -> Iterator[None]:
        try:
            yield
        except ApiError as error:
            if error.status != 403:
                raise
            findings.append(finding("not-checked", str(error)))

    version = (await api.get("/version", dict[str, Any]))["gitVersion"]
    home = "gpuslice-system"
    with if_allowed():
        webhooks = await api.find(paths.WEBHOOKS, dict[str, Any])
        if not webhooks or not await api.find(paths.GPU_NODES.rpartition("/")[0], dict[str, Any]):
            return [finding("not-installed", "the cluster lacks the webhook or the GPUNode type")]
        home = home_in(webhooks)
    with if_allowed():
        findings += [each async for each in gpu_pod_findings(api, tenants_namespace)]
    with if_allowed():
        findings += [each async for each in own_pod_findings(api, home)]
        findings += await firewall_findings(api, home)
    for namespace in dict.fromkeys((home, "kube-system")):
        with if_allowed():
            config_maps = await list_all(api, paths.namespaced(namespace, "configmaps"), ConfigMap)
            findings += setting_findings(config_maps)
    users_pods: list[Pod] = []
    with if_allowed():
        inventories, gpu_nodes = {}, await list_all(api, paths.GPU_NODES, GPUNode, FROM_CACHE)
        for each in gpu_nodes:
            findings += selftest_findings(each)
            with contextlib.suppress(UnreadableInventory):
                inventories[each.metadata.name] = each.inventory()
        pods = await list_all(api, paths.PODS, Pod, {"fieldSelector": paths.UNFINISHED})
        with if_allowed():
            quotas = await list_all(api, paths.QUOTAS, ResourceQuota)
            add_quotas(state := state_of(pods, (), gpu_nodes), quotas)
            findings += fleet_findings(state.ledger.teams, tenants_namespace * only_there)
        users_pods = [
            p for p in pods if not only_there or p.metadata.namespace == tenants_namespace
        ]
        findings += replica_findings(pods, version)
        agents = paths.named(
            paths.namespaced(home, "daemonsets", "/apis/apps/v1"), "gpuslice-agent"
        )
        has_daemon_set = bool(await api.find(agents, Object))
        nodes = await list_all(api, paths.NODES, Node, FROM_CACHE)
        findings += node_findings(nodes, inventories, pods, has_daemon_set)
        with if_allowed():
            findings += await autoscaling_findings(api, home, nodes, inventories, pods)
        runtimes = await list_all(api, "/apis/node.k8s.io/v1/runtimeclasses", _RuntimeClass)
        findings += pod_findings(
            users_pods,
            {name for name, inventory in inventories.items() if inventory.gpus},
            {each.metadata.name for each in runtimes if each.handler.startswith("nvidia")},
        )
    conventions = await conventions_of(api)
    findings += pod_request_findings(users_pods, conventions)
    with if_allowed():
        path = paths.within(tenants_namespace if only_there else "", paths.QUOTAS)
        namespaces = await list_if_allowed(api, paths.NAMESPACES, Object, FROM_CACHE) or ()
        existing = {namespace.metadata.name for namespace in namespaces}
        quotas = await list_all(api, path, ResourceQuota)
        findings += namespace_findings(quotas, conventions.aliases, existing)
    workloads = Workloads(api, tenants_namespace * only_there, conventions)
    for kind in workloads.kinds(users_pods):
        with if_allowed():
            findings += [each async for each in workloads.findings(kind)]
    return grouped(findings)
