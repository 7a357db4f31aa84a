"""gpuslice local --no-open-metrics"""

import asyncio
import json

import pytest

from gpuslice.kube import paths
from gpuslice.kube.client import connect
from gpuslice_cli.localcluster.extender_options import CLOSED, OPEN, for_the_agents
from tests import cli
from tests.cluster.tenants import get
from tests.waiting import eventually

FLEET = "nodes: [{name: a, gpus: [{vendor: nvidia, model: Tesla T4, memoryMiB: 15360}]}]"


@pytest.mark.parametrize(
    ("options", "wanted"),
    [([], OPEN), (["--policy=spread", CLOSED], CLOSED), ([CLOSED, OPEN], OPEN)],
)
def test_the_simulated_agents_follow_the_extenders_option(options, wanted):
    assert for_the_agents(options) == [wanted]


async def test_it_closes_the_ports_of_the_extender_and_the_simulated_agents(tmp_path):
    (tmp_path / "fleet.yaml").write_text(FLEET)
    process = await asyncio.create_subprocess_exec(
        *cli.COMMAND, "local", "--fleet=fleet.yaml", "--dir=.", CLOSED, cwd=tmp_path
    )
    try:
        await eventually((tmp_path / "ready.json").exists, 300)
        ready = json.loads((tmp_path / "ready.json").read_text())
        async with connect(ready["kubeconfig"]) as api:
            agent = (await api.get(paths.named(paths.GPU_NODES, "a"), dict))["spec"]["agent"]
        for url in (ready["metrics"], f"{agent}/usage?node=a", f"{agent}/metrics"):
            assert (await get(url))[0] == 401
        assert not (tmp_path / "gpuslice-local/prometheus.json").exists()
        shown = await cli.gpuslice("nodes", "-ojson", f"--kubeconfig={ready['kubeconfig']}")
        assert json.loads(shown)["items"][0]["cards"][0]["usedMiB"] == 0
    finally:
        process.terminate()
        await process.wait()
