"""Replaces the local cluster's scheduler and extender by two pairs, as two pods would hold them."""

import asyncio
import contextlib
import json
import os
import signal
from collections.abc import AsyncIterator, Iterator
from typing import Any, NoReturn
from urllib.parse import urlsplit

from gpuslice.kube import paths
from gpuslice.runtime.program import running
from gpuslice_cli.localcluster.cluster import LocalCluster
from gpuslice_cli.localcluster.controlplane import LOOPBACK
from gpuslice_cli.localcluster.manifests import DEPLOY, load
from gpuslice_cli.localcluster.processes import Process, flags
from tests.cluster.proxy import Proxy, faulty_proxy
from tests.waiting import eventually

# So that a test need not wait 15 s for each failover.
SHORT_LEASE = {"leaseDuration": "4s", "renewDeadline": "3s"}
# Each pair has a host name of its own, which is how an extender knows its scheduler.
ON_A_HOST = ("unshare", "--map-root-user", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"')


class Replica:
    def __init__(
        self, cluster: LocalCluster, host: str, proxy: Proxy, lease: dict[str, str]
    ) -> None:
        self.host, self.proxy = host, proxy
        verbs, status, self.webhook_port, own_port = (cluster.ports.take() for _ in range(4))
        self.verbs_url = f"http://{LOOPBACK}:{verbs}"
        self.status_url = f"http://{LOOPBACK}:{status}"
        self.scheduler_url = f"https://{LOOPBACK}:{own_port}"
        self.is_up = True
        self.callers: set[asyncio.StreamWriter] = set()

        file = cluster.folder / f"{host}.json"
        config = json.loads((cluster.folder / "scheduler-config.json").read_bytes())
        config["extenders"][0]["urlPrefix"] = self.verbs_url
        config["leaderElection"] = (
            load(DEPLOY / "scheduler-config.yaml")[0]["leaderElection"] | lease
        )
        file.write_text(json.dumps(config))

        def like(name: str, changes: dict[str, object]) -> Process:
            command = [*ON_A_HOST, host, *cluster.processes[name].command, *flags(changes)]
            return Process(f"{host}'s {name}", command, cluster.folder / f"{host}-{name}.log")

        self.scheduler = like("kube-scheduler", {"config": file, "secure-port": own_port})
        self.extender = like(
            "extender",
            {
                "kubeconfig": proxy.kubeconfig,
                "scheduler-lease": "kube-system/kube-scheduler",
                "listen": f"{LOOPBACK}:{verbs}",
                "metrics-listen": f"{LOOPBACK}:{status}",
                "webhook-listen": f"{LOOPBACK}:{self.webhook_port}",
            },
        )
        self.processes = self.scheduler, self.extender

    @contextlib.contextmanager
    def away(self, going: signal.Signals, only: Process | None = None) -> Iterator[None]:
        """Signals both. After the block they go on, or are started again."""
        self.is_up = False
        for process in [only] if only else self.processes:
            if process.status is None:
                os.kill(process.pid, going)
        for caller in self.callers:
            caller.close()
        try:
            yield
        finally:
            for process in self.processes:
                if process.status is None:
                    os.kill(process.pid, signal.SIGCONT)
            self.is_up = True


class Replicas:
    def __init__(self, cluster: LocalCluster, members: list[Replica]) -> None:
        self._cluster = cluster
        self.members = members
        # Extenders never end by themselves. A scheduler does, when it loses its Lease.
        self.crashes: list[str] = []

    async def leader(self) -> Replica:
        """The one that has both Leases."""

        async def agreed() -> Replica | None:
            hosts = {
                await self._holder("kube-system", "kube-scheduler"),
                await self._holder("gpuslice-system", "gpuslice-extender"),
            }
            return next(
                (each for each in self.members if each.is_up and {each.host} == hosts), None
            )

        leader: Replica = await eventually(agreed, 120)
        return leader

    async def ready(self) -> None:
        for each in self.members:
            for url in (each.status_url, each.scheduler_url):
                await eventually(lambda url=url: self._cluster.answers(f"{url}/readyz"), 120)

    async def restart_the_ended(self) -> NoReturn:
        """As a kubelet would."""
        while True:
            await asyncio.sleep(0.2)
            for replica in self.members:
                if replica.is_up and (replica.extender.status or 0) > 0:
                    self.crashes.append(replica.extender.last_words())
                for process in replica.processes:
                    if replica.is_up and process.status is not None:
                        process.start()

    async def relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """The webhook's Service."""
        with contextlib.closing(writer):
            for replica in self.members:
                if replica.is_up and await self._cluster.answers(f"{replica.status_url}/readyz"):
                    break
            else:
                return
            replica.callers.add(writer)
            with contextlib.suppress(OSError):
                answers, calls = await asyncio.open_connection(LOOPBACK, replica.webhook_port)
                await asyncio.gather(_copy(reader, calls), _copy(answers, writer))
            replica.callers.discard(writer)

    async def _holder(self, namespace: str, name: str) -> str:
        lease = await self._cluster.api.find(paths.lease(namespace, name), dict[str, Any])
        return str((lease or {}).get("spec", {}).get("holderIdentity", "")).rpartition("_")[0]


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while (chunk := await reader.read(1 << 16)) and not writer.is_closing():
            writer.write(chunk)


@contextlib.asynccontextmanager
async def replicated(cluster: LocalCluster, lease: dict[str, str]) -> AsyncIterator[Replicas]:
    """lease: changes to the scheduler's leaderElection."""
    async with contextlib.AsyncExitStack() as stack:
        for name in ("kube-scheduler", "extender"):
            cluster.processes[name].kill()
        members = []
        for host in ("left", "right"):
            proxy = await stack.enter_async_context(faulty_proxy(cluster))
            members.append(replica := Replica(cluster, host, proxy, lease))
            for process in replica.processes:
                await stack.enter_async_context(process)
        replicas = Replicas(cluster, members)
        port = urlsplit(cluster.webhook_url).port
        stack.callback((await asyncio.start_server(replicas.relay, LOOPBACK, port)).close)
        await stack.enter_async_context(running(replicas.restart_the_ended()))
        await replicas.ready()
        await replicas.leader()
        yield replicas
