"""Starts the local cluster and takes it down again."""

import asyncio
import contextlib
import os
import shutil
import ssl
import sys
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import aiohttp
import msgspec

from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError, connect
from gpuslice.objects import names
from gpuslice.objects.words import counted
from gpuslice.runtime.errors import Failure
from gpuslice.runtime.program import running
from gpuslice.simulation.fleet import Fleet
from gpuslice_cli.localcluster import manifests, prometheus
from gpuslice_cli.localcluster.controlplane import LIFETIME, LOOPBACK, ControlPlane
from gpuslice_cli.localcluster.extender_options import (
    ALWAYS,
    OPEN,
    are_metrics_open,
    check,
    conventions_in,
    for_the_agents,
    for_the_extender,
    objects_for,
    pools_file_in,
)
from gpuslice_cli.localcluster.processes import Ports, Process, flags, python_module
from gpuslice_cli.localcluster.programs import Progress, find_programs, minor_version, try_lock

NAMESPACE = "gpuslice-system"
READY_FILE = "ready.json"
_DRY_RUN = {"dryRun": "All"}


class LocalCluster:
    api: Api

    def __init__(self, folder: Path, programs: dict[str, str], stack: contextlib.AsyncExitStack):
        self.folder = folder
        self.programs = programs
        self.processes: dict[str, Process] = {}
        self.ports = stack.enter_context(contextlib.closing(Ports()))
        self.plane = ControlPlane(folder, self.ports)
        self.kubeconfig = self.plane.kubeconfig
        self._stack = stack
        self._verbs, self._status, self._webhook = (
            f"{LOOPBACK}:{self.ports.take()}" for _ in range(3)
        )
        self._agents_port = self.ports.take()
        self.extender_url = f"http://{self._verbs}"
        self.metrics_url = f"http://{self._status}/metrics"
        self.page_url = f"http://{self._status}"
        self.webhook_url = f"https://{self._webhook}"

    async def start(
        self, fleet: Fleet, progress: Progress, extender_options: Sequence[str] = ()
    ) -> None:
        progress("Starting etcd and kube-apiserver")
        await self._start_stock("etcd", self.plane.etcd())
        self.plane.has_dra = await minor_version(self.programs["kube-apiserver"]) >= 34
        if not self.plane.has_dra and any(group.mode == "dra" for group in fleet.nodes):
            raise Failure("a node in the mode dra needs Kubernetes 1.34 or later")
        server = await self._start_stock("kube-apiserver", self.plane.api_server())
        self.api = await self._stack.enter_async_context(connect(self.kubeconfig))
        await server.until(lambda: self._succeeds("/readyz"))

        progress("Installing the GPUNode type, the roles, the webhook and the policy")
        conventions = conventions_in(extender_options)
        await manifests.create(
            self.api, manifests.base_for_local_use(self.webhook_url, self.page_url, conventions)
        )
        await manifests.create(self.api, objects_for(extender_options))
        if self.plane.has_dra:
            device_class = manifests.load(manifests.DEPLOY / "chart/files/deviceclass.yaml")
            await manifests.create(self.api, device_class)
        await server.until(lambda: self._succeeds(paths.GPU_NODES))
        await server.until(lambda: self._succeeds("/api/v1/namespaces/default"))

        progress(f"Registering {counted(sum(1 for _ in fleet.each_node()), 'simulated node')}")
        await self._start_nodes(fleet, extender_options)

        progress("Starting the extender, kube-scheduler and kube-controller-manager")
        extender = await self._start_extender(for_the_extender(extender_options))
        config = self.folder / "scheduler-config.json"
        content = manifests.scheduler_config(self.plane.scheduler_kubeconfig, self.extender_url)
        config.write_bytes(msgspec.json.encode(content))
        scheduler = await self._start_stock("kube-scheduler", self.plane.scheduler(config))
        await self._start_stock("kube-controller-manager", self.plane.controller_manager())
        await self.extender_ready()
        await scheduler.until(lambda: self.answers(f"{self.plane.scheduler_url}/readyz"))
        await extender.until(self._guards_pods)
        await extender.until(lambda: self._succeeds(paths.ACCESS_KEY))

    async def extender_ready(self) -> None:
        await self.processes["extender"].until(
            lambda: self.answers(f"http://{self._status}/readyz")
        )

    async def start_prometheus(self, nodes: int) -> None:
        """Starts it in the background, since a first download would keep the user waiting."""
        address = f"{LOOPBACK}:{self.ports.take()}"
        targets = [self._status, f"{LOOPBACK}:{self._agents_port}"]
        arguments = prometheus.arguments(self.folder, address, targets, nodes)

        async def announce(url: str | None) -> None:
            change = {"metadata": {"annotations": {names.LOCAL_PROMETHEUS: url}}}
            await self.api.patch(paths.WEBHOOKS, change)

        async def keep() -> None:
            try:
                command = [await prometheus.find_program(self.programs["etcd"]), *arguments]
                async with Process("prometheus", command, self.folder / "prometheus.log") as server:
                    await server.wait()
                    raise Failure(server.last_words())
            except Failure as cause:
                # Everything else works without it.
                print(f"warning: report and advise have no Prometheus: {cause}", file=sys.stderr)
                with contextlib.suppress(ApiError):
                    await announce(None)

        await announce(f"http://{address}")
        self._stack.callback(shutil.rmtree, self.folder / "prometheus", ignore_errors=True)
        await self._stack.enter_async_context(running(keep()))

    async def supervise(self) -> NoReturn:
        """Raises Failure when one of the processes ends."""
        while True:
            for process in self.processes.values():
                if process.status is not None:
                    raise Failure(process.last_words())
            await asyncio.sleep(0.5)

    async def kubeconfig_of(self, service_account: str, node: str = "") -> Path:
        """Credentials with no more rights than deploy/base gives that account on that node."""
        account = paths.named(paths.namespaced(NAMESPACE, "serviceaccounts"), service_account)
        spec: dict[str, object] = {"expirationSeconds": int(LIFETIME.total_seconds())}
        if node:
            spec["boundObjectRef"] = {"apiVersion": "v1", "kind": "Node", "name": node}
        request = {"spec": spec}
        reply = msgspec.json.decode(await self.api.call("POST", f"{account}/token", request))
        return self.plane.write_kubeconfig(service_account + node, reply["status"]["token"])

    async def spawn(self, name: str, command: Sequence[object]) -> Process:
        process = Process(name, command, self.folder / f"{name}.log")
        self.processes[name] = await self._stack.enter_async_context(process)
        return process

    async def _start_stock(self, name: str, arguments: list[str]) -> Process:
        return await self.spawn(name, [self.programs[name], *arguments])

    async def _start_nodes(self, fleet: Fleet, options: Sequence[str]) -> None:
        pools = pools_file_in(options)
        file, ready = self.folder / "fleet.yaml", self.folder / "nodes-ready"
        file.write_bytes(msgspec.yaml.encode(fleet))
        agent = self.plane.simulation_kubeconfig
        command = python_module("nodeagent.simulation", file, self.kubeconfig, agent, ready)
        nodes = await self.spawn(
            "nodes",
            [
                *command,
                *for_the_agents(options),
                f"--port={self._agents_port}",
                *flags({"autoscaling-config": pools} if pools else {}),
            ],
        )
        await nodes.until(lambda: asyncio.to_thread(ready.exists))

    async def _start_extender(self, options: Sequence[str]) -> Process:
        settings = {
            "kubeconfig": await self.kubeconfig_of("gpuslice-extender"),
            "listen": self._verbs,
            "metrics-listen": self._status,
            "webhook-listen": self._webhook,
            "webhook-host": LOOPBACK,
        }
        command = python_module("extender", ALWAYS, OPEN, "--tickets", *flags(settings), *options)
        return await self.spawn("extender", [*command, "--own-user-only"])

    async def _succeeds(self, path: str) -> bool:
        try:
            await self.api.call("GET", path)
        except ApiError:
            return False
        return True

    async def answers(self, url: str) -> bool:
        trust = ssl.create_default_context(cafile=self.plane.certificate)
        try:
            async with aiohttp.ClientSession() as session, session.get(url, ssl=trust) as response:
                return response.ok
        except (aiohttp.ClientError, TimeoutError):
            return False

    async def _guards_pods(self) -> bool:
        """Tells whether the API server has put the webhook and the policy into effect."""
        pods = paths.namespaced(NAMESPACE, "pods")
        pod: dict[str, Any] = {
            "metadata": {"name": "probe", "annotations": {names.GPUMEM: "4000"}},
            "spec": {"containers": [{"name": "probe", "image": "probe"}]},
        }
        try:
            admitted = await self.api.call("POST", pods, pod, query=_DRY_RUN)
        except ApiError:
            return False
        pod["metadata"]["annotations"] = {}
        pod["spec"]["schedulingGates"] = [{"name": "gpuslice.io/probe"}]
        await self.api.call("POST", pods, pod)
        try:
            forged = {"metadata": {"annotations": {names.ALLOCATION: "{}"}}}
            await self.api.patch(paths.named(pods, "probe"), forged, _DRY_RUN)
        except ApiError as error:
            return error.refused and names.ADMISSION.encode() in admitted
        finally:
            await self.api.call("DELETE", paths.named(pods, "probe"))
        return False


@contextlib.asynccontextmanager
async def local_cluster(
    fleet: Fleet,
    directory: Path,
    bin_dir: Path | None = None,
    progress: Progress = lambda _: None,
    extender_options: Sequence[str] = (),
    *,
    with_prometheus: bool = False,
) -> AsyncIterator[LocalCluster]:
    """Enters when pods can be created. Logs stay in directory/gpuslice-local afterwards."""
    if not sys.platform.startswith("linux"):
        raise Failure("the local cluster runs on Linux only")
    await check(extender_options)
    async with contextlib.AsyncExitStack() as stack:
        folder = stack.enter_context(_own_folder(directory.absolute()))
        cluster = LocalCluster(folder, await find_programs(bin_dir, progress), stack)
        await cluster.start(fleet, progress, extender_options)
        # Prometheus would tell anyone what closed metrics keep from them.
        if with_prometheus and are_metrics_open(extender_options):
            await cluster.start_prometheus(sum(1 for _ in fleet.each_node()))
        ready = {
            "kubeconfig": str(cluster.kubeconfig),
            "extender": cluster.extender_url,
            "metrics": cluster.metrics_url,
        }
        (folder / READY_FILE).write_bytes(msgspec.json.encode(ready))
        (folder / READY_FILE).replace(directory / READY_FILE)
        stack.callback((directory / READY_FILE).unlink, missing_ok=True)
        yield cluster


@contextlib.contextmanager
def _own_folder(directory: Path) -> Iterator[Path]:
    """Makes an empty, private folder. The directory may be the user's, so the rest is left."""
    folder = directory / "gpuslice-local"
    marker = folder / ".made-by-gpuslice"
    with contextlib.ExitStack() as stack:
        try:
            directory.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(directory, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            # Its owner could put credentials and programs of their own in the place of ours.
            if os.fstat(descriptor).st_uid not in (0, os.geteuid()):
                raise Failure(f"{directory} belongs to another user; name a folder of your own")
            if not try_lock(descriptor):
                raise Failure(f"another local cluster is running in {directory}")
            (directory / READY_FILE).unlink(missing_ok=True)
            if marker.exists():
                shutil.rmtree(folder)
            folder.mkdir(mode=0o700)
            marker.touch()
        except OSError as error:
            raise Failure(f"cannot use {error.filename}: {error.strerror}") from None
        stack.callback(shutil.rmtree, folder / "etcd", ignore_errors=True)
        yield folder
