import msgspec
import pytest

from gpuslice.simulation.fleet import Fleet
from gpuslice_cli.localcluster.cluster import local_cluster
from tests.autoscaling.conftest import env as env
from tests.autoscaling.environment import POOLS
from tests.karpenter.installation import find_karpenter, install_karpenter


@pytest.fixture(scope="package")
async def cluster(tmp_path_factory):
    program, source = find_karpenter()
    folder = tmp_path_factory.mktemp("cluster")
    (folder / "pools.yaml").write_bytes(msgspec.yaml.encode({"pools": {"t4": POOLS["t4"]}}))
    options = [f"--autoscaling-config={folder / 'pools.yaml'}"]
    async with local_cluster(Fleet([]), folder, extender_options=options) as started:
        await install_karpenter(started, program, source)
        yield started
