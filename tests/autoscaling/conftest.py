import contextlib

import msgspec
import pytest

from benchmarks.recount import recount
from gpuslice.simulation.fleet import Fleet
from gpuslice_cli.localcluster.cluster import local_cluster
from tests.autoscaling.environment import POOLS, PoolEnv


@pytest.fixture(scope="package")
async def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    (folder / "pools.yaml").write_bytes(msgspec.yaml.encode({"pools": POOLS}))
    options = ["--autoscaling-config", str(folder / "pools.yaml"), "--moves-per-minute=120"]
    async with local_cluster(Fleet([]), folder, extender_options=options) as started:
        yield started


@pytest.fixture
async def env(cluster):
    async with contextlib.AsyncExitStack() as stack:
        opened = PoolEnv(cluster, stack)
        await opened.open()
        yield opened
        assert (await recount(cluster.api)).overbooked() == []
        await opened.clear()
