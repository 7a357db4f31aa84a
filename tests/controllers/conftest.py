"""Runs an unmodified JobSet and LeaderWorkerSet, with their own manifests, locally."""

import contextlib
import os
from pathlib import Path

import msgspec
import pytest

from gpuslice.kube.client import ApiError
from gpuslice.simulation.fleet import Fleet
from gpuslice_cli.localcluster import manifests
from gpuslice_cli.localcluster.cluster import local_cluster
from gpuslice_cli.localcluster.controlplane import LOOPBACK
from tests.cluster.conftest import env as env

(TRAINING,) = manifests.load(manifests.DEPLOY / "examples/multi-node/training.yaml")
(SERVING,) = manifests.load(manifests.DEPLOY / "examples/multi-node/vllm.yaml")
# By the variable that names its binary: its manifests, the label of its pods, and an example.
_CONTROLLERS = {
    "JOBSET": ("config/components", "jobset.sigs.k8s.io/jobset-name", TRAINING),
    "LWS": ("config", "leaderworkerset.sigs.k8s.io/name", SERVING),
}


async def install(cluster, variable, folder, label, example):
    program = Path(os.environ.get(variable, "")).absolute()
    config = Path(os.environ.get(f"{variable}_SOURCE") or program.parent.parent) / folder
    if not (program.is_file() and config.is_dir()):
        pytest.exit(f"set {variable} to the binary, and {variable}_SOURCE to its checkout", 1)
    name, api, port = variable.lower(), cluster.api, cluster.ports.take()
    await manifests.create(api, manifests.load(*(config / "crd/bases").glob("*.yaml")))
    collection = manifests.collection_of(example, "default")
    await cluster.processes["kube-apiserver"].until(lambda: api.find(collection, dict))

    settings = {
        "apiVersion": f"config.{name}.x-k8s.io/v1alpha1",
        "kind": "Configuration",
        "webhook": {"host": LOOPBACK, "port": port, "certDir": str(cluster.folder)},
        "leaderElection": {"leaderElect": False},
        "internalCertManagement": {"enable": False},
    }
    (file := cluster.folder / f"{name}.yaml").write_bytes(msgspec.yaml.encode(settings))
    options = f"--config={file}", "--metrics-bind-address=0", "--health-probe-bind-address=0"
    process = await cluster.spawn(
        name, ("env", f"KUBECONFIG={cluster.kubeconfig}", program, *options)
    )

    for configuration in manifests.load(config / "webhook/manifests.yaml"):
        # The prefix and the selector are those that the installers add.
        configuration["metadata"]["name"] = f"{name}-{configuration['metadata']['name']}"
        for webhook in configuration["webhooks"]:
            webhook["clientConfig"] = {
                "url": f"https://{LOOPBACK}:{port}{webhook['clientConfig']['service']['path']}",
                "caBundle": cluster.plane.certificate.read_bytes(),
            }
            if webhook["rules"][0]["resources"] == ["pods"]:
                webhook["objectSelector"] = {
                    "matchExpressions": [{"key": label, "operator": "Exists"}]
                }
        await manifests.create(api, [configuration])

    async def sets_defaults():
        with contextlib.suppress(ApiError):
            stored = await api.call("POST", collection, example, query={"dryRun": "All"})
            return b'"enableDNSHostnames"' in stored or b'"subdomainPolicy"' in stored

    await process.until(sets_defaults)


@pytest.fixture(scope="package")
async def cluster(tmp_path_factory):
    async with local_cluster(Fleet([]), tmp_path_factory.mktemp("cluster")) as started:
        for variable, about in _CONTROLLERS.items():
            await install(started, variable, *about)
        yield started
