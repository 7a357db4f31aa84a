"""Runs an unmodified Karpenter, with its simulated-node provider, beside the local cluster."""

import json
import os
from pathlib import Path

import pytest

from gpuslice.kube.client import ApiError
from gpuslice_cli.localcluster import manifests
from gpuslice_cli.localcluster.controlplane import LOOPBACK
from gpuslice_cli.localcluster.processes import flags
from tests.waiting import eventually

NODE_CLAIMS = "/apis/karpenter.sh/v1/nodeclaims"


def _is(key, value):
    return {"key": key, "operator": "In", "values": [value]}


_OFFERING = [
    _is("karpenter.sh/capacity-type", "on-demand"),
    _is("topology.kubernetes.io/zone", "a"),
]
_INSTANCE_TYPE = {
    "name": "t4-8x",
    "architecture": "amd64",
    "operatingSystems": ["linux"],
    "resources": {"cpu": "8", "memory": "32Gi", "nvidia.com/gpu": "1"},
    "offerings": [{"Price": 1, "Available": True, "Requirements": _OFFERING}],
}
_NODE_CLASS = {
    "apiVersion": "karpenter.kwok.sh/v1alpha1",
    "kind": "KWOKNodeClass",
    "metadata": {"name": "default"},
    # As in a cloud, a node is asked for some time before it exists.
    "spec": {"nodeRegistrationDelay": "12s"},
}
_NODE_POOL = {
    "apiVersion": "karpenter.sh/v1",
    "kind": "NodePool",
    "metadata": {"name": "t4"},
    "spec": {
        "template": {
            "metadata": {"labels": {"pool": "t4"}},
            "spec": {
                "requirements": [_is("kubernetes.io/os", "linux")],
                "nodeClassRef": {
                    "group": "karpenter.kwok.sh",
                    "kind": "KWOKNodeClass",
                    "name": "default",
                },
            },
        },
        # As eager to remove nodes as it can be.
        "disruption": {
            "consolidationPolicy": "WhenEmptyOrUnderutilized",
            "consolidateAfter": "0s",
            "budgets": [{"nodes": "100%"}],
        },
    },
}


def find_karpenter():
    """Its binary and its source."""
    program = Path(os.environ.get("KARPENTER", "")).absolute()
    source = Path(os.environ.get("KARPENTER_SOURCE") or program.parent.parent)
    if not (program.is_file() and (source / "kwok/apis/crds").is_dir()):
        pytest.exit(
            "set KARPENTER to its binary, and KARPENTER_SOURCE to its checkout", returncode=1
        )
    # Its ports cannot be kept to one address. A new namespace may list tunnels, but has no route.
    if len(Path("/proc/net/route").read_text().splitlines()) > 1:
        pytest.exit("run make test-karpenter, which makes a network namespace", returncode=1)
    return program, source


async def install_karpenter(cluster, program, source):
    api, folders = cluster.api, (source / "pkg/apis/crds", source / "kwok/apis/crds")
    await manifests.create(
        api, manifests.load(*(f for each in folders for f in each.glob("*.yaml")))
    )
    for content in (_NODE_CLASS, _NODE_POOL):

        async def is_created(content=content):
            try:
                await manifests.create(api, [content])
            except ApiError as error:
                if error.status != 404:
                    raise
                return False
            return True

        await eventually(is_created)
    (types := cluster.folder / "instance-types.json").write_text(json.dumps([_INSTANCE_TYPE]))
    settings = {
        "instance-types-file-path": types,
        "disable-leader-election": "true",
        "metrics-port": cluster.ports.take(),
        "health-probe-port": (port := cluster.ports.take()),
    }
    variables = f"KUBECONFIG={cluster.kubeconfig}", "SYSTEM_NAMESPACE=kube-system"
    karpenter = await cluster.spawn("karpenter", ["env", *variables, program, *flags(settings)])
    await karpenter.until(lambda: cluster.answers(f"http://{LOOPBACK}:{port}/readyz"))
