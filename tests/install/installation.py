"""A one-node cluster made to look like GKE, on which the chart is installed."""

import contextlib
import json
import shutil
import subprocess

import trustme

from gpuslice.kube import paths
from gpuslice.runtime.serving import Address
from gpuslice_cli.localcluster import manifests
from gpuslice_cli.localcluster.programs import fetch_kubernetes
from tests import cli, prometheus
from tests.chart.bare import BareCluster
from tests.chart.helm import CHART, DEPLOY, Helm
from tests.debian import cni_plugins
from tests.install import images, old_authority
from tests.node import gpu_programs, image
from tests.node.cgroups import child_cgroups
from tests.node.environment import REPORT, NodeEnv
from tests.node.isolation import private_network
from tests.node.programs import CONTAINERD_VERSION, search_path
from tests.node.realnode import KUBELET, NODE, RealNode
from tests.running import run
from tests.waiting import eventually

NAMESPACE = "gpu-sharing"
OWN_PODS = paths.namespaced(NAMESPACE, "pods")
THE_NODE = paths.named(paths.NODES, NODE)
POOL = "gke-no-default-nvidia-gpu-device-plugin"
(ACCEPTANCE,) = manifests.load(DEPLOY / "examples/gke-acceptance.yaml")
RUNTIME_CLASS = {
    "apiVersion": "node.k8s.io/v1",
    "kind": "RuntimeClass",
    "metadata": {"name": "nvidia-cdi"},
    "handler": "nvidia-cdi",
}
TOLERATION = {"key": "nvidia.com/gpu", "operator": "Exists"}
# The API server takes the client certificates that it signs.
USERS_AUTHORITY = trustme.CA()
_API_SERVICE = Address("10.96.0.1", 443)
_VALUES = {
    "image": {"registry": images.REGISTRY, "pullPolicy": "Never"},
    # Nobody listens there.
    "proxy": {"http": "http://127.0.0.1:9", "https": "http://127.0.0.1:9"},
    "scheduler": {"tolerations": {"the-only-node": TOLERATION}},
    "agent": {
        "settings": {
            # The preset's folder would be the machine's own.
            "stateDir": "/var/lib/moved",
            "simulatedGpus": [{"vendor": "nvidia", "model": "Tesla T4", "memoryMiB": 14912}],
        }
    },
}
# Reading the API's schemas is half of an upgrade's work. The first install checks against them.
_UNVALIDATED = "--disable-openapi-validation"
_NETWORK = {
    "type": "bridge",
    "isDefaultGateway": True,
    "ipam": {"type": "host-local", "subnet": "10.244.0.0/24"},
}


class Installation:
    def __init__(self, node, helm):
        self.node, self.helm, self.cluster, self.api = node, helm, node.cluster, node.cluster.api
        self.values_file = node.folder / "values.json"
        self.values_file.write_text(json.dumps(_VALUES))
        self._has_other_values = False

    async def install(self, values=None, *more):
        self._has_other_values = True
        place = f"--namespace={NAMESPACE}", "--create-namespace"
        files = "-f", DEPLOY / "presets/gke.yaml", "-f", self.values_file
        await self.helm(
            "upgrade", "--install", "gpuslice", CHART, *place, *files, *more, values=values
        )
        self._has_other_values = bool(values)

    async def restore(self):
        """Goes back to the usual values, unless it has them already."""
        if self._has_other_values:
            await self.install(None, _UNVALIDATED)

    async def publishes(self, model, seconds=60):
        """Waits until that is the node's only GPU. A count of slots may be an earlier agent's."""

        async def is_published():
            found = await self.api.find(paths.named(paths.GPU_NODES, NODE), dict)
            return found and [gpu["model"] for gpu in found["spec"]["cards"]] == [model]

        await eventually(is_published, seconds)

    async def doctor(self, *arguments, status=None):
        environment = {"KUBECONFIG": str(self.cluster.kubeconfig)}
        return await cli.gpuslice("doctor", *arguments, status=status, environment=environment)

    async def findings_become(self, *checks):
        """By check. Exactly these, so that one fault brings no false finding with it."""
        seen = []

        async def found():
            seen[:] = json.loads(await self.doctor("-o", "json"))["findings"]
            return {each["check"] for each in seen} == set(checks)

        try:
            await eventually(found, 120, least_pause=1)
        except AssertionError:
            raise AssertionError(f"wanted {checks}, found {seen}") from None
        return {each["check"]: each for each in seen}

    async def pods_of(self, service):
        query = {"labelSelector": f"app.kubernetes.io/name=gpuslice-{service}"}
        return (await self.api.get(OWN_PODS, dict, query))["items"]

    async def label(self, **labels):
        await self.api.patch(THE_NODE, {"metadata": {"labels": labels}})


class InstalledNodeEnv(NodeEnv):
    async def open(self):
        await super().open()
        account = paths.named(paths.namespaced(self.namespace, "serviceaccounts"), "default")
        await eventually(lambda: self.api.find(account, dict))

    async def clear(self):
        await self.end_pods()

    async def use_stand_ins(self, installation, monitoring=None, scheduler=None, **settings):
        own = self.settings | {"simulatedGpus": []} | settings
        self.stack.push_async_callback(installation.restore)
        await installation.install(
            {
                "agent": {"settings": own},
                "monitoring": monitoring or {},
                "scheduler": scheduler or {},
            },
            _UNVALIDATED,
        )

    async def use_one_stand_in(self, installation):
        self.host.install_nvidia()
        self.host.add_nvidia()
        await self.use_stand_ins(installation)
        await installation.publishes("NVIDIA A10")

    async def run_acceptance_pod(self):
        await manifests.create(self.api, [ACCEPTANCE], self.namespace)
        return await self.report("gke-acceptance", "cuda")


@contextlib.asynccontextmanager
async def gke_like(folder, version, helm_major, containerd=CONTAINERD_VERSION, has_old_ca=False):
    # The private network reaches no package.
    ours, programs = await images.build(), gpu_programs.files()
    path = await search_path(version, containerd)
    scheduler = await fetch_kubernetes(version, print) / "kube-scheduler"
    cni_plugins()
    await Helm.of_version(helm_major)
    prometheus.program("prometheus")
    with private_network(), child_cgroups() as cgroups:
        subprocess.run(
            [
                shutil.which("busybox", path=path),
                "ip",
                "address",
                "add",
                f"{_API_SERVICE.host}/32",
                "dev",
                "lo",
            ],
            check=True,
        )
        async with _control_plane(folder, version, has_old_ca) as cluster:
            node = RealNode(cluster, folder / "node", cgroups, path, programs)
            _give_pods_addresses(node)
            try:
                await node.boot()
                for archive in (ours, *await _stock_images(node, scheduler, programs)):
                    await node.load_image(archive)
                await _make_like_gke(cluster.api)
                yield Installation(node, await Helm.of_version(helm_major, cluster.kubeconfig))
            finally:
                node.power_off()


@contextlib.asynccontextmanager
async def _control_plane(folder, version, has_old_ca):
    async with contextlib.AsyncExitStack() as stack:
        cluster = BareCluster(folder, await fetch_kubernetes(version, print), stack, _API_SERVICE)
        # Every address of the private network.
        options = ["--bind-address=0.0.0.0"]
        USERS_AUTHORITY.cert_pem.write_to_path(folder / "users.crt")
        options.append(f"--client-ca-file={folder}/users.crt")
        trusted = cluster.plane.certificate
        if has_old_ca:
            # Only at the address that pods use.
            trusted, certificate, key = old_authority.write(folder, _API_SERVICE.host)
            options.append(f"--tls-sni-cert-key={certificate},{key}:{_API_SERVICE.host}")
        await cluster.start_api_server(*options)
        cluster.plane.certificate = trusted
        await cluster.start_controllers()
        yield cluster


def _give_pods_addresses(node):
    network = {"cniVersion": "0.3.1", "name": "pods", "plugins": [_NETWORK]}
    (node.folder / "lib/cni-config/none.conflist").write_text(json.dumps(network))
    node.kubelet_options["node-ip"] = _API_SERVICE.host
    # Kubernetes 1.29 knows no shorter back-off.
    settings = {key: KUBELET[key] for key in KUBELET.keys() - {"crashLoopBackOff", "featureGates"}}
    (node.folder / "kubelet.json").write_text(json.dumps(settings | {"syncFrequency": "2s"}))


async def _stock_images(node, scheduler, userland_files):
    version = (await run(scheduler, "--version")).split()[-1]
    contents = {
        f"registry.k8s.io/kube-scheduler:{version}": {"bin/kube-scheduler": scheduler.read_bytes()},
        # A simulated GPU has no driver to bring the real one.
        ACCEPTANCE["spec"]["containers"][0]["image"]: {
            "bin/nvidia-smi": f"#!/bin/sh\n{REPORT}".encode()
        },
    }
    archives = [node.folder / f"image-{index}.tar" for index in range(len(contents))]
    for archive, (name, files) in zip(archives, contents.items(), strict=True):
        archive.write_bytes(image.build(node.busybox, userland_files | files, [name]))
    return archives


async def _make_like_gke(api):
    labels = {"gpu": "on", "nvidia.com/gpu.present": "true", POOL: "true"}
    taint = {"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}
    await api.patch(THE_NODE, {"metadata": {"labels": labels}, "spec": {"taints": [taint]}})
    await manifests.create(api, [RUNTIME_CLASS])
