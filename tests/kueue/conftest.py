import contextlib

import pytest

from benchmarks.recount import recount
from gpuslice.simulation.fleet import Fleet
from gpuslice_cli.localcluster.cluster import local_cluster
from tests.cluster.environment import gpus
from tests.kueue.environment import QueueEnv
from tests.kueue.installation import find_kueue, install_kueue


@pytest.fixture(scope="package")
async def cluster(tmp_path_factory):
    program, source = find_kueue()
    async with local_cluster(Fleet([]), tmp_path_factory.mktemp("cluster")) as started:
        await install_kueue(started, program, source)
        yield started


@pytest.fixture
async def env(cluster):
    """The GPUs have room for far more than the queue, so only Kueue holds anything back."""
    async with contextlib.AsyncExitStack() as stack:
        opened = QueueEnv(cluster, stack)
        await opened.open()
        await opened.add_nodes(a=gpus(4), b=gpus(2, vendor="amd", model="AMD Instinct MI210"))
        stack.push_async_callback(opened.clear)
        yield opened
        assert (await recount(cluster.api)).overbooked() == []
