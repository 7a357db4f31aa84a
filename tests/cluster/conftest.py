import contextlib
import subprocess

import pytest

from benchmarks.recount import recount
from benchmarks.replicas import ON_A_HOST
from gpuslice.simulation.fleet import Fleet
from gpuslice_cli.localcluster.cluster import local_cluster
from tests.cluster.environment import ClusterEnv
from tests.cluster.extender_process import ExtenderProcess
from tests.cluster.other_webhook import other_webhooks
from tests.cluster.proxy import faulty_proxy

needs_host_names = pytest.mark.skipif(
    subprocess.call(["env", *ON_A_HOST, "test", "true"]) != 0,
    reason="unshare cannot give each replica a host name of its own",
)


@pytest.fixture(scope="package")
async def cluster(tmp_path_factory):
    async with local_cluster(Fleet([]), tmp_path_factory.mktemp("cluster")) as started:
        extender = started.processes["extender"] = ExtenderProcess(started.processes["extender"])
        try:
            yield started
        finally:
            extender.kill()


@pytest.fixture
async def env(cluster):
    async with contextlib.AsyncExitStack() as stack:
        opened = ClusterEnv(cluster, stack)
        await opened.open()
        stack.push_async_callback(opened.clear)
        yield opened
        assert (await recount(cluster.api)).overbooked() == []


@pytest.fixture
async def proxy(env):
    """Stands between the extender and the API server."""
    started = await env.stack.enter_async_context(faulty_proxy(env.cluster))
    await env.restart_extender(f"--kubeconfig={started.kubeconfig}")
    return started


@pytest.fixture
def kubectl(env):
    return env.kubectl


@pytest.fixture(scope="module")
async def injector(cluster):
    async with other_webhooks(cluster):
        yield
