"""helm upgrade from the last release, beneath running pods."""

import contextlib
import json

import pytest

from gpuslice.objects.names import ALLOCATION
from tests.install import images, release
from tests.install.installation import NAMESPACE, InstalledNodeEnv
from tests.node.workload import Workload
from tests.waiting import eventually

OK, REFUSED = "0", "2"
IN_PLACE = f"--namespace={NAMESPACE}"


async def install_the_release(installation, checkout, values):
    if await installation.helm("list", "--short", IN_PLACE):
        await installation.helm("uninstall", "gpuslice", IN_PLACE, "--wait")
    await installation.node.load_image(await release.image())
    files = "-f", checkout / "deploy/presets/gke.yaml", "-f", installation.values_file
    chart, options = checkout / "deploy/chart", ("--create-namespace", "--wait")
    await installation.helm("install", "gpuslice", chart, IN_PLACE, *files, *options, values=values)


async def runs_only(installation, image):
    async def reached():
        pods = await installation.pods_of("extender") + await installation.pods_of("agent")
        return {pod["spec"]["containers"][0]["image"] for pod in pods} == {image}

    await eventually(reached, 120)


@pytest.mark.may_skip
@pytest.mark.skipif(not release.is_in_history(), reason="needs the repository's history")
async def test_pods_keep_their_shares_and_limits_and_can_be_resized(
    empty_installation, tmp_path, tmp_path_factory
):
    installation = empty_installation
    async with contextlib.AsyncExitStack() as stack:
        env = InstalledNodeEnv(installation.node, stack, tmp_path)
        await env.open()
        env.host.install_nvidia()
        env.host.add_nvidia()
        settings = env.settings | {"simulatedGpus": []}
        values = {"agent": {"settings": settings}, "scheduler": {"replicas": 1}}
        checkout = release.check_out(tmp_path_factory.mktemp("release"))
        await install_the_release(installation, checkout, values)
        stack.push_async_callback(installation.restore)
        stack.push_async_callback(env.clear)
        await runs_only(installation, images.name_of(release.VERSION))
        await installation.publishes("NVIDIA A10")
        await env.has_slots(32)

        size = (await env.inventory())["cards"][0]["memoryMiB"]
        ours = await Workload.in_pod(env, "ours", gpumem=4000, gpucores=30)
        in_limits = {"nvidia.com/gpu": 1, "nvidia.com/gpumem": 6000}
        hamis = await Workload.in_pod(env, "hamis", limits=in_limits)
        assert [await ours.ask("plain 3000"), await hamis.ask("plain 5000")] == [OK, OK]
        await env.create("waiting", gpumem=size - 9000)
        await env.refusal("waiting")

        async def allocations():
            pods = [await env.get(name) for name in ("ours", "hamis")]
            return [json.loads(pod["metadata"]["annotations"][ALLOCATION]) for pod in pods]

        before = await allocations()
        await installation.install(values, "--wait")
        await runs_only(installation, images.NAME)
        await installation.findings_become()
        assert await allocations() == before
        # The same processes answer, and what they took before the upgrade still counts.
        for pod in (ours, hamis):
            assert [await pod.ask("plain 1500"), await pod.ask("plain 500")] == [REFUSED, OK]
        await env.create("too-much", gpumem=size - 9999)
        await env.refusal("too-much", "of memory free")
        await env.delete("too-much")

        await env.answer("resize", "ours", "--gpumem=5500", "--timeout=60")

        async def has_grown():
            return await ours.ask("plain 1500") == OK

        await eventually(has_grown)
        assert await ours.ask("plain 1000") == REFUSED
        await env.refusal("waiting")

        assert [await hamis.ask("free"), await hamis.ask("free")] == [OK, OK]
        await env.answer("resize", "hamis", "--gpumem=2000", "--timeout=60")
        assert await hamis.ask("plain 2500") == REFUSED
        assert (await env.report("waiting")).env["GPUSLICE_MEMORY_MIB"] == str(size - 9000)
        for name in ("ours", "hamis"):
            assert (await env.get(name))["status"]["containerStatuses"][0]["restartCount"] == 0
