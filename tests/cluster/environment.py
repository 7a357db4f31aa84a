"""One test's part of the shared cluster: its own namespace and nodes."""

import asyncio
import contextlib
import itertools
import json
import subprocess

import aiohttp
import msgspec
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.recount import recount
from gpuslice.kube import paths
from gpuslice.kube.client import ApiError, connect
from gpuslice.objects.pod_details import PodDetails
from gpuslice.simulation.fleet import Fleet
from gpuslice_cli.localcluster import manifests
from nodeagent.simulation.nodes import simulate
from tests import cli
from tests.builders import asking, manifest
from tests.waiting import eventually

_numbers = itertools.count()
NOW = {"gracePeriodSeconds": 0}


def gpus(count=1, size=24000, model="NVIDIA A10", vendor="nvidia", **more):
    return {"vendor": vendor, "model": model, "memoryMiB": size, "count": count, **more}


def grants(pod, container="app"):
    return json.loads(pod["metadata"]["annotations"]["gpuslice.io/allocation"])["containers"][
        container
    ]


def shares(pod):
    """By container, the MiB on each of its GPUs. Exactly these containers have a slot."""
    containers = json.loads(pod["metadata"]["annotations"]["gpuslice.io/allocation"])["containers"]
    assert slots(pod) == set(containers)
    return {name: [grant["memoryMiB"] for grant in own] for name, own in containers.items()}


def slots(pod):
    containers = pod["spec"]["containers"] + pod["spec"].get("initContainers", [])
    return {
        c["name"]
        for c in containers
        if "gpuslice.io/share" in c["resources"].get("limits", {})
        or {"name": "gpuslice-ticket", "request": c["name"]} in c["resources"].get("claims", ())
    }


async def scrape(url, name, **labels):
    """The sum of a metric's samples that have these labels."""
    async with aiohttp.ClientSession() as session, session.get(url) as response:
        lines = (await response.text()).splitlines()
    text = "\n".join(line for line in lines if line.startswith(name))
    return sum(
        sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    )


class ClusterEnv:
    def __init__(self, cluster, stack):
        self.cluster, self.api, self.stack = cluster, cluster.api, stack
        self.namespace = f"test-{next(_numbers)}"
        self.pods = paths.namespaced(self.namespace, "pods")
        self.claims = paths.namespaced(self.namespace, "resourceclaims", paths.DRA)
        self.publisher = None
        self.owners = []

    async def open(self):
        await self.api.call("POST", "/api/v1/namespaces", {"metadata": {"name": self.namespace}})

    async def give_pods_a_controller(self):
        """The pods that are created from now on then take the device plugin, and no ticket."""
        about = (await self.api.get(paths.named(paths.NAMESPACES, self.namespace), dict))[
            "metadata"
        ]
        owner = {"apiVersion": "v1", "kind": "Namespace", "controller": True}
        self.owners = [owner | {"name": about["name"], "uid": about["uid"]}]

    async def clear(self):
        await self.api.call("DELETE", self.pods, NOW)
        for pod in await self.all():
            await self.release(pod["metadata"]["name"])
        await self.clear_claims()
        # A guarantee would keep the later tests' pods out of its room.
        await self.api.call("DELETE", paths.namespaced(self.namespace, "resourcequotas"))

    async def clear_claims(self):
        await self.api.call("DELETE", self.claims)

        async def none_is_left():
            return not (await self.api.get(self.claims, dict))["items"]

        await eventually(none_is_left)

    async def claim(self, name, *selectors, **amounts):
        await self.add(
            "resource.k8s.io/v1", "ResourceClaim", name, spec=asking(*selectors, **amounts)
        )

    async def device_of(self, claim):
        """Its node and its device."""
        status = (await self.api.get(paths.named(self.claims, claim), dict))["status"]
        (result,) = status["allocation"]["devices"]["results"]
        return result["pool"], result["device"]

    async def offers_devices(self, count):
        async def published():
            slices = (await self.api.get(paths.SLICES, dict))["items"]
            devices = [device for each in slices for device in each["spec"]["devices"]]
            pools = [each["spec"]["pool"] for each in slices]
            is_whole = all(pools.count(pool) == pool["resourceSliceCount"] for pool in pools)
            return is_whole and len(devices) == count and [devices]

        return (await eventually(published))[0]

    async def user(self, *cluster_roles):
        """The kubeconfig of someone who may read this namespace, and is bound to those roles."""
        name = f"{self.namespace}-user-{next(_numbers)}"
        account = await self.add("v1", "ServiceAccount", name)
        subjects = [{"kind": "ServiceAccount", "name": name, "namespace": self.namespace}]
        for kind, role in (
            ("RoleBinding", "view"),
            *(("ClusterRoleBinding", r) for r in cluster_roles),
        ):
            binding = {"roleRef": {"kind": "ClusterRole", "name": role}, "subjects": subjects}
            await self.add("rbac.authorization.k8s.io/v1", kind, name, **binding)
        token = json.loads(await self.api.call("POST", f"{account}/token", {}))["status"]["token"]
        file = self.cluster.plane.write_kubeconfig(name, token)
        config = msgspec.yaml.decode(file.read_bytes())
        config["contexts"][0]["context"]["namespace"] = self.namespace
        file.write_bytes(msgspec.yaml.encode(config))
        return file

    async def answer(self, *arguments, **options):
        """A command's JSON, for this namespace."""
        return json.loads(
            await self.gpuslice(*arguments, "-n", self.namespace, "-ojson", **options)
        )

    async def running(self, name, *args, **kwargs):
        await self.create(name, *args, **kwargs)

        async def has_started():
            return (await self.get(name))["status"]["phase"] == "Running"

        await eventually(has_started)

    async def stop_extender(self):
        self.cluster.processes["extender"].kill()
        self.stack.push_async_callback(self.restart_extender)

    async def gpuslice(self, *arguments, status=0, kubeconfig=None, stdin="", **environment):
        environment["KUBECONFIG"] = str(kubeconfig or self.cluster.kubeconfig)
        return await cli.gpuslice(*arguments, stdin=stdin, status=status, environment=environment)

    async def kubectl(self, *arguments, stdin=None, fails=False):
        """Its standard output and error."""
        process = await asyncio.create_subprocess_exec(
            self.cluster.programs["kubectl"],
            f"--kubeconfig={self.cluster.kubeconfig}",
            f"--cache-dir={self.cluster.folder}/kubectl",
            f"--namespace={self.namespace}",
            *arguments,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        out, errors = await process.communicate(json.dumps(stdin).encode())
        assert bool(process.returncode) == fails, errors
        return out.decode(), errors.decode()

    async def add_nodes(self, mode="shares", tickets=False, spare_window=600, **gpus_by_node):
        groups = [
            {"name": name, "mode": mode, "tickets": tickets, "gpus": [gpus]}
            for name, gpus in gpus_by_node.items()
        ]
        for name in gpus_by_node:
            self.stack.push_async_callback(self.remove_node, name)
        agent = connect(self.cluster.plane.simulation_kubeconfig)
        nodes = simulate(
            msgspec.convert({"nodes": groups}, Fleet),
            self.api,
            await self.stack.enter_async_context(agent),
            spare_window_seconds=spare_window,
        )
        running = await self.stack.enter_async_context(contextlib.AsyncExitStack())
        self.publisher = await running.enter_async_context(in_a_task_of_its_own(nodes))
        self.stop_nodes = running.aclose
        for name in (name for name, gpus in gpus_by_node.items() if gpus["count"]):
            await eventually(lambda name=name: self.metric("gpu_memory_capacity_bytes", node=name))

    async def remove_node(self, name):
        await self.api.call(
            "DELETE", paths.SLICES, query={"fieldSelector": f"spec.nodeName={name}"}
        )
        for collection in (paths.NODES, paths.GPU_NODES):
            with contextlib.suppress(ApiError):
                await self.api.call("DELETE", paths.named(collection, name))

        async def forgotten():
            return not await self.metric("gpu_memory_capacity_bytes", node=name)

        await eventually(forgotten)

    async def create(self, name, *args, finalizer=False, labels=None, **kwargs):
        content = manifest(name, *args, **kwargs)
        content["metadata"] |= {"labels": labels, "ownerReferences": self.owners}
        if finalizer:
            content["metadata"]["finalizers"] = ["test.gpuslice.io/keep"]
            # Once deleted, it then stays terminating until it is released.
            content["spec"].setdefault("terminationGracePeriodSeconds", 3600)
        return json.loads(await self.api.call("POST", self.pods, content))

    async def submit(self, pod, **query):
        return json.loads(await self.api.call("POST", self.pods, pod, query=query))

    async def shares_of(self, pod):
        """What that manifest gets. The pod is gone afterwards."""
        name = (await self.submit(pod))["metadata"]["name"]
        placed = await self.bound(name)
        await self.delete(name)
        return shares(placed)

    async def add(self, version, kind, name, **fields):
        """Any other object. Gives its path."""
        content = {"apiVersion": version, "kind": kind, "metadata": {"name": name}, **fields}
        collection = manifests.collection_of(
            content, self.namespace * (kind not in ("PriorityClass", "ClusterRoleBinding"))
        )
        await self.api.call("POST", collection, content)
        return paths.named(collection, name)

    async def priority(self, value, **fields):
        """The part of a pod's spec that gives it that priority."""
        name = f"{self.namespace}-{value}"
        await self.add("scheduling.k8s.io/v1", "PriorityClass", name, value=value, **fields)
        spec = {"priorityClassName": name}
        await eventually(lambda: self.admits(manifest(spec=spec)))
        return spec

    async def admits(self, pod):
        with contextlib.suppress(ApiError):
            return await self.api.call("POST", self.pods, pod, query={"dryRun": "All"})

    async def quota(self, name, hard, **spec):
        path = await self.add("v1", "ResourceQuota", name, spec={"hard": hard, **spec})

        async def is_known():
            about = {"namespace": self.namespace, "quota": name}
            kinds = ("memory_limit_bytes", "cores_limit_ratio", "limit_gpus")
            is_counted = (await self.api.get(path, dict))["status"].get("hard")
            return is_counted and any([await self.metric(f"quota_{k}", **about) for k in kinds])

        await eventually(is_known)
        return path

    async def run(self, name, *args, **kwargs):
        await self.create(name, *args, **kwargs)
        return await self.bound(name)

    async def get(self, name):
        return await self.api.get(paths.named(self.pods, name), dict)

    async def all(self):
        return (await self.api.get(self.pods, dict))["items"]

    async def delete(self, name, options=NOW):
        await self.api.call("DELETE", paths.named(self.pods, name), options)

    async def release(self, name):
        await self.api.patch(paths.named(self.pods, name), {"metadata": {"finalizers": None}})

    async def bound(self, name, seconds=60):
        async def has_a_node():
            pod = await self.get(name)
            return pod["spec"].get("nodeName") and pod

        return await eventually(has_a_node, seconds)

    async def refusal(self, name, containing=""):
        async def is_refused():
            outcome = msgspec.convert(await self.get(name), PodDetails)
            assert not outcome.spec.node_name
            return containing in outcome.refusal and outcome.refusal

        return await eventually(is_refused)

    async def settled(self, bound, waiting):
        """Waits for exactly that many pods to be bound and to be refused."""

        async def reached():
            outcomes = msgspec.convert(await self.all(), list[PodDetails])
            placed = sum(bool(pod.spec.node_name) for pod in outcomes)
            assert placed <= bound
            return (placed, sum(bool(pod.refusal) for pod in outcomes)) == (bound, waiting)

        await eventually(reached)

    async def events(self, name, reason):
        fields = {"fieldSelector": f"involvedObject.name={name},reason={reason}"}
        return (await self.api.get(paths.namespaced(self.namespace, "events"), dict, fields))[
            "items"
        ]

    async def allocated(self):
        return dict(+(await recount(self.api)).memory)

    async def metric(self, name, **labels):
        return await scrape(self.cluster.metrics_url, f"gpuslice_{name}", **labels)

    async def metric_reaches(self, value, name, **labels):
        async def reached():
            return await self.metric(name, **labels) == value

        await eventually(reached)

    async def verb(self, verb, extender_url=None, **body):
        url = f"{extender_url or self.cluster.extender_url}/{verb}"
        async with aiohttp.ClientSession() as session, session.post(url, json=body) as response:
            return await response.json()

    async def bind(self, pod, node, extender_url=None):
        name, uid = pod["metadata"]["name"], pod["metadata"]["uid"]
        return await self.verb(
            "bind", extender_url, PodName=name, PodNamespace=self.namespace, PodUID=uid, Node=node
        )

    async def restart_extender(self, *arguments):
        extender = self.cluster.processes["extender"]
        extender.kill()
        extender.start(*arguments)
        await self.cluster.extender_ready()
        if arguments:
            self.stack.push_async_callback(self.restart_extender)


@contextlib.asynccontextmanager
async def in_a_task_of_its_own(manager):
    """A task group must be left by the task that entered it, and pytest changes tasks."""
    entered, leave = asyncio.Future(), asyncio.Event()

    async def hold():
        async with manager as value:
            entered.set_result(value)
            await leave.wait()

    task = asyncio.ensure_future(hold())
    await asyncio.wait([task, entered], return_when=asyncio.FIRST_COMPLETED)
    try:
        yield entered.result() if entered.done() else None
    finally:
        leave.set()
        await task
