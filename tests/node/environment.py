"""One test's GPUs, agent and pods on the real node."""

import contextlib
import json
import os
import re
import signal

import aiohttp

from gpuslice.kube import paths
from gpuslice.objects.names import ALLOCATION
from nodeagent.core.settings import NodeSettings
from nodeagent.kubelet.plugin import sockets_in
from tests.builders import container, manifest
from tests.cluster.environment import ClusterEnv, scrape
from tests.node import image, selinux
from tests.node.gpu_programs import ENV
from tests.node.realnode import NODE
from tests.standins.host import StandInHost
from tests.waiting import DEADLINE_FACTOR, eventually

# What a container can see, on one line.
REPORT = f"echo REPORT $({ENV}) $(ls /dev/nvidia[0-9]* /dev/dri/* /dev/kfd /usr/lib/libcuda* 2>&-)"
STAY = "trap exit TERM; sleep inf & wait"
ON_THE_NODE = {"hostNetwork": True, "terminationGracePeriodSeconds": 1}
_READ_SECONDS = 0.2 * DEADLINE_FACTOR
_READ_OFTEN = f"--read-seconds={_READ_SECONDS:g}"


def gpu_container(name="app", limits=None, then=STAY, **fields):
    command = ["sh", "-c", f"{REPORT}; {then}"]
    return container(name, limits, **{"image": image.NAME, "command": command, **fields})


class Report:
    def __init__(self, line):
        words = self.words = line.split()
        self.env = dict(word.split("=", 1) for word in words if "=" in word)
        self.devices = {word for word in words if word.startswith("/dev/")}
        self.libraries = {word for word in words if word.startswith("/usr/lib")}


class NodeEnv(ClusterEnv):
    def __init__(self, node, stack, folder):
        super().__init__(node.cluster, stack)
        self.node = node
        if selinux.is_enforcing():
            # Containers may use the stand-ins, but the agent's folder starts as one in /var/lib.
            selinux.make_folder(folder, "container_file_t")
            selinux.make_folder(folder / "state", "var_lib_t")
        self.host = StandInHost(folder, prefix=str(folder))
        if selinux.is_enforcing():
            self.host.write("sys/fs/selinux/enforce", 1)

    @property
    def settings(self):
        root = str(self.host.root)
        return {
            "nvidiaDriverRoot": root,
            "deviceRoot": root,
            "sysDir": f"{root}/sys",
            "rocmDir": f"{root}/opt/rocm",
            "stateDir": f"{root}/state",
            "vendorCdiDirs": [f"{root}/etc/cdi"],
        }

    def write_settings(self, **settings):
        temporary = self.node.settings_file.with_suffix(".new")
        temporary.write_text(json.dumps(self.settings | settings))
        temporary.replace(self.node.settings_file)

    async def start_agent(self, *arguments, gpus, **settings):
        self.write_settings(**settings)
        # The first one is forked, to save time. A restart starts a new Python.
        await self.node.start_agent(_READ_OFTEN, "--open-metrics", *arguments, is_forked=True)
        await self.offers(gpus)
        if settings.get("mode") == "dra":
            await eventually(self.agent_is_ready)
            await self.offers_devices(gpus)
        else:
            await self.has_slots(gpus * settings.get("containersPerCard", 32))
            if gpus:
                await self.is_open()

    async def is_open(self):
        """Waits until the extender would place a pod, and give a bare one a ticket."""

        async def gives_tickets():
            admitted = await self.admits(manifest("probe", gpumem=1))
            return admitted and b"gpuslice-tickets" in admitted

        if not (await self.inventory())["problem"]:
            await eventually(gives_tickets)

    async def restart_agent(self, *arguments):
        await self.node.start_agent(_READ_OFTEN, "--open-metrics", *arguments)

    def sockets(self):
        folder = self.node.file("/var/lib/kubelet/device-plugins")
        return {each.name for each in sockets_in(folder)}

    async def restart_kubelet(self):
        """It learns of its pods only once the agent has registered again.

        Otherwise the two race, and on a busy machine the kubelet fails the pods that do not run.
        """
        server, earlier = self.cluster.processes["kube-apiserver"], self.sockets()

        async def has_registered():
            return self.sockets() - earlier and await self.agent_is_ready()

        async def go_on_then():
            try:
                await eventually(has_registered)
            finally:
                os.kill(server.pid, signal.SIGCONT)

        os.kill(server.pid, signal.SIGSTOP)
        await self.node.start_kubelet(go_on_then)

    @contextlib.asynccontextmanager
    async def hung_kubelet(self):
        """Pods are still bound meanwhile. A kubelet that had ended would close the node."""
        kubelet = self.node.processes["kubelet"]
        os.kill(hung := kubelet.inner_pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(hung, signal.SIGKILL)
            # Its parent has stopped with it.
            os.kill(kubelet.pid, signal.SIGCONT)
            await kubelet.wait()
            await self.restart_kubelet()

    async def end_pods(self):
        await self.api.call("DELETE", self.pods, {"gracePeriodSeconds": 1})

        async def none_is_left():
            return not await self.all()

        await eventually(none_is_left, 120)
        await self.clear_claims()

    async def clear(self):
        await self.end_pods()
        self.node.stop("agent")
        await self.api.call("DELETE", paths.SLICES)
        await self.api.call("DELETE", paths.GPU_NODES)
        await self.has_slots(0)

    async def inventory(self):
        found = await self.api.find(paths.named(paths.GPU_NODES, NODE), dict)
        return found["spec"] if found else {"cards": [], "problem": ""}

    async def offers(self, count):
        async def offered():
            spec = await self.inventory()
            healthy = [gpu for gpu in spec["cards"] if gpu["healthy"]]
            return len(healthy) == count and (spec["cards"] or spec["problem"]) and spec

        return await eventually(offered)

    async def has_slots(self, count, resource="gpuslice.io/share"):
        async def advertised():
            node = await self.api.get(paths.named(paths.NODES, NODE), dict)
            return int(node["status"]["allocatable"].get(resource, 0)) == count

        await eventually(advertised)

    async def create(self, name, *args, limits=None, spec=None, **kwargs):
        spec = {"containers": [gpu_container(limits=limits)], **ON_THE_NODE, **(spec or {})}
        return await super().create(name, *args, spec=spec, **kwargs)

    async def report(self, name, container="app", run=0):
        """What the container saw in that run or a later one."""

        def reported():
            pod_logs = self.node.folder / "log/pods"
            for file in pod_logs.glob(f"{self.namespace}_{name}_*/{container}/*.log"):
                with contextlib.suppress(FileNotFoundError):
                    if int(file.stem) >= run and (
                        seen := re.search("REPORT.*\n", file.read_text())
                    ):
                        return Report(seen[0])
            return None

        return await eventually(reported, 180)

    async def bind_by_hand(self, name, *grants):
        """As a scheduler that does not call the extender might."""
        await self.create(name, gpumem=1, spec={"schedulerName": "nobody"})
        record = json.dumps({"version": 1, "containers": {"app": grants}})
        binding = {
            "metadata": {"name": name, "annotations": {ALLOCATION: record} if grants else {}},
            "target": {"name": NODE},
        }
        await self.api.call("POST", f"{paths.named(self.pods, name)}/binding", binding)

    async def admitted(self):
        async def all_have_a_status():
            return all("containerStatuses" in pod["status"] for pod in await self.all())

        await eventually(all_have_a_status)

    async def waits_because(self, name, cause):
        async def said():
            statuses = (await self.get(name))["status"].get("containerStatuses", [{}])
            return cause in statuses[0].get("state", {}).get("waiting", {}).get("message", "")

        await eventually(said)

    async def node_event(self, reason, containing):
        async def recorded():
            query = {"fieldSelector": f"involvedObject.name={NODE},reason={reason}"}
            events = await self.api.get(paths.namespaced("default", "events"), dict, query)
            return any(containing in event["message"] for event in events["items"])

        await eventually(recorded)

    async def agent_is_ready(self):
        with contextlib.suppress(aiohttp.ClientError):
            async with aiohttp.request("GET", f"{self.node.agent_url}/readyz") as response:
                return response.ok
        return False

    async def agent_metric(self, name, **labels):
        return await scrape(f"{self.node.agent_url}/metrics", f"gpuslice_{name}", **labels)

    async def watchdog_has_judged(self):
        """Waits for fresh readings until the present state has outlasted the grace period."""
        settings = json.loads(self.node.settings_file.read_text())
        grace = settings.get("graceSeconds", NodeSettings().grace_seconds)
        readings = len((await self.inventory())["cards"]) * (grace / _READ_SECONDS + 3)
        wanted = await self.agent_metric("watchdog_readings_total") + readings

        async def has_judged():
            return await self.agent_metric("watchdog_readings_total") >= wanted

        await eventually(has_judged)

    def specs(self):
        return sorted(self.node.file("/run/cdi").glob("gpuslice_*"))
