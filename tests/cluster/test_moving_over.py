"""KAI's and time-slicing's manifests, on a cluster that is set up for them as a user would."""

import contextlib
import json
import time

import msgspec
import pytest

from gpuslice.kube.client import ApiError
from gpuslice.simulation.fleet import Fleet
from gpuslice_cli.localcluster.cluster import local_cluster
from tests.builders import manifest
from tests.cluster.environment import ClusterEnv, gpus, shares
from tests.cluster.ignored_requests import deployment
from tests.waiting import eventually

SCRAPE_SECONDS = 5
SHARED = {"nvidia.com/gpu.shared": 1}


async def test_kai_s_pod_is_placed_and_resized_in_its_own_words(env):
    await env.add_nodes(a=gpus())
    await env.run("pod", {"gpu-fraction": "0.5"})

    async def has(mib):
        return shares(await env.get("pod")) == {"app": [mib]}

    assert await has(12000)
    await env.kubectl("annotate", "--overwrite", "pod/pod", "gpu-fraction=0.25")
    await eventually(lambda: has(6000))
    _, said = await env.kubectl("annotate", "--overwrite", "pod/pod", "gpu-fraction=2", fails=True)
    assert "below 1" in said
    await env.gpuslice("resize", "pod", "--gpumem=4000", "-n", env.namespace)
    _, said = await env.kubectl("annotate", "--overwrite", "pod/pod", "gpu-fraction=0.5")
    assert ("gpu-fraction is ignored" in said, await has(4000)) == (True, True)

    await env.create("large", {"gpu-memory": "21000"})
    await env.refusal("large")
    assert 'gpu-memory: "20000"' in await env.gpuslice("why", "large", "-n", env.namespace)


async def test_kueue_s_charge_for_kai_s_pod_cannot_be_outgrown(env):
    gate = {"schedulingGates": [{"name": "kueue.x-k8s.io/admission"}]}
    pod = await env.create("pod", {"gpu-memory": "2000"}, spec=gate)
    assert pod["spec"]["containers"][0]["resources"]["limits"]["gpuslice.io/gpumem"] == "2000Mi"
    _, said = await env.kubectl("annotate", "--overwrite", "pod/pod", "gpu-memory=9000", fails=True)
    assert "Kueue charges a pod only once" in said
    with pytest.raises(ApiError, match="Kueue cannot charge"):
        await env.create("half", {"gpu-fraction": "0.5"}, spec=gate)


async def test_why_and_doctor_name_a_shared_gpu_that_nothing_serves(env):
    await env.add_nodes(a=gpus())
    await env.create("pod", limits=SHARED)
    for answer in (await env.answer("why", "pod"), await env.answer("doctor", status=None)):
        assert "nvidia.com/gpu.shared, so only NVIDIA's device plugin" in json.dumps(answer)


async def test_the_settings_reach_the_api_server_and_report_and_advise_work(tmp_path):
    options = ["--time-slicing=nvidia.com/gpu.shared=4", "--take-over-schedulers=kai-*"]
    async with contextlib.AsyncExitStack() as stack:
        fleet = msgspec.convert({"nodes": [{"name": "a", "gpus": [gpus()]}]}, Fleet)
        starting = local_cluster(fleet, tmp_path, extender_options=options, with_prometheus=True)
        env = ClusterEnv(await stack.enter_async_context(starting), stack)
        await env.open()
        started, holds = time.monotonic(), {"simulation.gpuslice.io/holds-mib": "1000"}
        await env.submit(manifest("slice", holds, limits=SHARED))
        of_kai = {"schedulerName": "kai-other"}
        await env.submit(manifest("half", holds | {"gpu-fraction": "0.5"}, spec=of_kai))
        templates = [
            deployment(limits=SHARED),
            deployment({"gpu-fraction": "0.1"}, scheduler="kai-other"),
        ]
        content = {"apiVersion": "v1", "kind": "List", "items": templates}
        assert (await env.kubectl("create", "--dry-run=server", "-f-", stdin=content))[1] == ""
        assert (await env.answer("fit", "-f-", stdin=json.dumps(content)))["warnings"] == []
        expected = {"half": 12000, "slice": 6000}
        assert {name: shares(await env.bound(name))["app"][0] for name in expected} == expected

        async def advice():
            found = (await env.answer("advise", "--min-history=1s"))["items"]
            return len(found) == len(expected) and found

        async def hours():
            found = (await env.answer("report", "--by=workload"))["items"]
            by_name = {each["workload"]: each["allocatedGpuHours"] for each in found}
            return by_name.keys() == expected.keys() and by_name

        assert {e["workload"]: (e["shareMiB"], e["peakMiB"]) for e in await eventually(advice)} == {
            name: (mib, 1000) for name, mib in expected.items()
        }
        allocated = await eventually(hours)
        seconds = [allocated[name] * 3600 * 24000 / mib for name, mib in expected.items()]
        assert 0 < min(seconds) <= max(seconds) < time.monotonic() - started + SCRAPE_SECONDS
        # One may have started a scrape before the other.
        assert max(seconds) - min(seconds) < SCRAPE_SECONDS + 1

        await env.restart_extender("--time-slicing=nvidia.com/gpu.shared=8")
        await env.submit(manifest("later", limits=SHARED))
        assert shares(await env.bound("later")) == {"app": [3000]}
        assert await env.allocated() == {("a", "gpu-0"): 21000}
