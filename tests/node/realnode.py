"""A real kubelet, containerd and runc in private namespaces, joined to the local cluster."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
from functools import partial
from pathlib import Path

from gpuslice.kube import paths
from gpuslice.simulation.fleet import Fleet
from gpuslice_cli.localcluster.cluster import local_cluster
from gpuslice_cli.localcluster.processes import Process, flags, python_module
from gpuslice_cli.localcluster.programs import find_programs
from tests.debian import cni_plugins
from tests.forks import Forked
from tests.node import gpu_programs, image
from tests.node.cgroups import child_cgroups
from tests.node.isolation import enter_node, private_network
from tests.node.programs import search_path
from tests.waiting import DEADLINE_FACTOR

NODE = "real"
_NAMESPACES = ("--pid", "--mount", "--cgroup", "--uts", "--ipc")

CONTAINERD = f"""
version = 2
[plugins."io.containerd.grpc.v1.cri"]
enable_cdi = true
cdi_spec_dirs = ["/var/run/cdi"]
restrict_oom_score_adj = true
disable_apparmor = true
enable_selinux = true
disable_hugetlb_controller = true
sandbox_image = "{image.NAME}"
[plugins."io.containerd.grpc.v1.cri".containerd]
snapshotter = "overlayfs"
default_runtime_name = "runc"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.nvidia-cdi]
runtime_type = "io.containerd.runc.v2"
[plugins."io.containerd.grpc.v1.cri".cni]
conf_dir = "/var/lib/cni-config"
bin_dir = "/var/lib/cni-plugins"
[plugins."io.containerd.internal.v1.opt"]
path = "/run/opt"
"""
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "address": "127.0.0.1",
    "cgroupDriver": "cgroupfs",
    "failSwapOn": False,
    # From Kubernetes 1.35 on, it would refuse to start on cgroup v1.
    "failCgroupV1": False,
    "oomScoreAdj": 0,
    "makeIPTablesUtilChains": False,
    "localStorageCapacityIsolation": False,
    "imageGCHighThresholdPercent": 100,
    "evictionHard": {"memory.available": "1Mi"},
    "resolvConf": "",
    "volumePluginDir": "/var/lib/volume-plugins",
    "maxPods": 250,
    # It is also the kubelet's timeout for that call.
    "nodeStatusUpdateFrequency": f"{DEADLINE_FACTOR:g}s",
    "crashLoopBackOff": {"maxContainerRestartPeriod": "1s"},
    "featureGates": {"KubeletCrashLoopBackOffMax": True},
}


class _Inside(Process):
    """unshare and nsenter fork; the process that matters is their child."""

    @property
    def inner_pid(self):
        children = Path(f"/proc/{self.pid}/task/{self.pid}/children").read_text().split()
        return int(children[0]) if children else None

    def kill(self):
        if self._child and self.status is None and (pid := self.inner_pid):
            os.kill(pid, signal.SIGKILL)
            self._child.wait()
        super().kill()


class _ForkedAgent(_Inside):
    def start_on(self, init, cgroups):
        names = [each.removeprefix("--").replace("mount", "mnt") for each in _NAMESPACES]
        enter = partial(enter_node, init, names, [each.procs for each in cgroups])
        variables, files = os.environ | self.environment, [os.devnull, self.log, self.log]
        self._child = Forked("nodeagent", self.command, variables, files, enter)


class RealNode:
    def __init__(self, cluster, folder, cgroups, path, programs):
        self.cluster, self.folder, self._cgroups, self.path = cluster, folder, cgroups, path
        self.processes = {}
        self.kubelet_options = {}
        self.settings_file = folder / "agent.yaml"
        self.agent_url = f"http://127.0.0.1:{cluster.ports.take()}"
        for name in ("lib/cni-config", "log"):
            (folder / name).mkdir(parents=True)
        # Most pods use the node's network. The others get an address, and no interface with it.
        address = {"type": "static", "ipam": {"addresses": [{"address": "192.0.2.1/32"}]}}
        network = {"cniVersion": "0.3.1", "name": "none", "plugins": [address]}
        if plugins := cni_plugins():
            (folder / "lib/cni-plugins").symlink_to(plugins)
        (folder / "lib/cni-config/none.conflist").write_text(json.dumps(network))
        (folder / "kubelet.json").write_text(json.dumps(KUBELET))
        self.busybox = Path(shutil.which("busybox", path=path))
        (folder / "image.tar").write_bytes(image.build(self.busybox, programs))

    def file(self, name):
        """One of the node's own files, from outside."""
        return Path(f"/proc/{self.processes['init'].inner_pid}/root{name}")

    def processes_running(self, program):
        """Their folders in this machine's /proc."""
        found = []
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                is_ours = self._cgroups[0].folder.name in (folder / "cgroup").read_text()
                if is_ours and program.encode() in (folder / "cmdline").read_bytes().split(b"\0"):
                    found.append(folder)
        return found

    async def boot(self):
        booted = self.folder / "booted"
        booted.unlink(missing_ok=True)
        hierarchies = [f"{each.mount_point}:{each.controllers}" for each in self._cgroups]
        unshare = ["unshare", *_NAMESPACES, "--fork", "--kill-child", "--mount-proc"]
        script = ["sh", Path(__file__).with_name("boot.sh"), self.folder, *hierarchies]
        for cgroup in self._cgroups:
            cgroup.reset()
        await self._start("init", [*unshare, *script]).until(lambda: _true(booted.exists()))
        for cgroup in self._cgroups:
            cgroup.delegate()
        await self.start_containerd()
        await self.load_image(self.folder / "image.tar")
        await self.start_kubelet()

    async def start_containerd(self, settings=CONTAINERD):
        self.stop("containerd")
        (socket := self.file("/run/containerd/containerd.sock")).unlink(missing_ok=True)
        (self.folder / "containerd.toml").write_text(settings)
        containerd = self.spawn("containerd", "containerd", "-c", self.folder / "containerd.toml")
        await containerd.until(lambda: _true(socket.exists()))

    async def load_image(self, archive):
        loading = self.spawn("import", "ctr", "-n", "k8s.io", "images", "import", archive)
        assert await loading.wait() == 0, loading.last_words()

    async def start_kubelet(self, meanwhile=None):
        """meanwhile: is awaited once it has been started."""
        options = {
            "config": self.folder / "kubelet.json",
            "kubeconfig": self.cluster.kubeconfig,
            "hostname-override": NODE,
            **self.kubelet_options,
        }
        kubelet = self.spawn("kubelet", "kubelet", *flags(options))
        if meanwhile:
            await meanwhile()
        await kubelet.until(self._is_ready)

    async def start_agent(self, *arguments, is_forked=False):
        options = {
            "node": NODE,
            "config": self.settings_file,
            "kubeconfig": await self.cluster.kubeconfig_of("gpuslice-agent", NODE),
            "metrics-listen": self.agent_url.removeprefix("http://"),
        }
        words = *flags(options), *arguments
        if not is_forked:
            return self.spawn("agent", *python_module("nodeagent", *words))
        self.stop("agent")
        log, command = self.folder / "agent.log", ["gpuslice-agent", *words]
        agent = self.processes["agent"] = _ForkedAgent("agent", command, log, {"PATH": self.path})
        agent.start_on(self.processes["init"].inner_pid, self._cgroups)
        return agent

    def spawn(self, name, *command):
        init = self.processes["init"].inner_pid
        return self._start(name, ["nsenter", f"--target={init}", *_NAMESPACES, *command])

    def stop(self, name):
        if name in self.processes:
            self.processes.pop(name).kill()

    def power_off(self):
        for name in reversed(list(self.processes)):
            self.stop(name)

    def _start(self, name, command):
        self.stop(name)
        joins = "".join(f"echo $$ >'{each.procs}'; " for each in self._cgroups)
        wrapped = ["sh", "-ec", f'{joins}exec "$@"', "sh", *command]
        process = _Inside(name, wrapped, self.folder / f"{name}.log", {"PATH": self.path})
        self.processes[name] = process
        process.start()
        return process

    async def _is_ready(self):
        node = await self.cluster.api.find(paths.named(paths.NODES, NODE), dict) or {}
        conditions = node.get("status", {}).get("conditions", [])
        return any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)


async def _true(value):
    await asyncio.sleep(0)
    return value


async def download():
    """The node's PATH and its image's files. Its private network reaches no package."""
    await find_programs(None, print)
    cni_plugins()
    return await search_path(), gpu_programs.files()


@contextlib.asynccontextmanager
async def real_node(folder):
    path, programs = await download()
    with private_network(), child_cgroups() as cgroups:
        async with local_cluster(Fleet([]), folder) as cluster:
            node = RealNode(cluster, folder / "node", cgroups, path, programs)
            try:
                await node.boot()
                yield node
            finally:
                node.power_off()
