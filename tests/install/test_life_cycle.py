"""helm install, upgrade and uninstall on a real node."""

import asyncio
import contextlib
import itertools
import os
import shutil
import signal

import pytest

from gpuslice.kube import paths
from gpuslice.kube.client import ApiError
from tests.builders import manifest
from tests.cluster.environment import grants
from tests.install.installation import NAMESPACE, TOLERATION
from tests.node.environment import STAY, gpu_container
from tests.waiting import eventually

PLAIN = {"tolerations": [TOLERATION]}


async def test_from_nothing_to_a_shared_gpu_and_back(installation, env):
    seen = await env.run_acceptance_pod()
    wanted = {
        "GPUSLICE_MEMORY_MIB": "4000",
        "GPUSLICE_CORES": "30",
        "NVIDIA_VISIBLE_DEVICES": "void",
    }
    assert wanted.items() <= seen.env.items()

    async def is_running(name):
        statuses = (await env.get(name))["status"].get("containerStatuses", [{}])
        return "running" in statuses[0].get("state", {}) and statuses

    running = await eventually(lambda: is_running("gke-acceptance"))
    pod = await env.get("gke-acceptance")
    assert grants(pod, "cuda") == [{"gpu": "gpu-0", "memoryMiB": 4000, "cores": 30}]
    assert pod["spec"]["runtimeClassName"] == "nvidia-cdi"
    assert installation.node.file("/var/lib/moved/limiter/libgpuslice.so").exists()
    assert not installation.node.file("/var/lib/gpuslice").exists()

    async def own_pods():
        pods = await installation.pods_of("extender") + await installation.pods_of("agent")
        return {each["metadata"]["uid"] for each in pods}

    earlier = await own_pods()
    upgrade = asyncio.ensure_future(installation.install({"logLevel": "warning"}, "--wait"))
    await env.give_pods_a_controller()
    short = {"containers": [gpu_container(then="true")], "restartPolicy": "Never"}

    async def unfinished():
        pods = [pod for pod in await env.all() if pod["metadata"]["name"].startswith("stream")]
        assert [pod["status"] for pod in pods if pod["status"]["phase"] == "Failed"] == []
        return sum(pod["status"]["phase"] != "Succeeded" for pod in pods)

    for number in itertools.count():
        if upgrade.done() and not earlier & await own_pods():
            break
        # A busy machine would otherwise fall ever further behind.
        if await unfinished() < 8:
            await env.create(f"stream-{number}", gpumem=200, spec=short)
        else:
            assert await env.admits(manifest(gpumem=200))
        await asyncio.sleep(0.5)
    await upgrade

    async def all_have_ended():
        return not await unfinished()

    await eventually(all_have_ended, 120)
    await installation.findings_become()
    await env.has_slots(32)
    await env.create("too-much", gpumem=11000)
    await env.refusal("too-much", "no GPU has 11000 MiB of memory free")
    await env.create("the-rest", gpumem=10912)
    assert (await env.report("the-rest")).env["GPUSLICE_MEMORY_MIB"] == "10912"
    assert await is_running("gke-acceptance") == running

    uninstall = "uninstall", "gpuslice", f"--namespace={NAMESPACE}", "--wait"
    with pytest.raises(AssertionError, match="1 pod with a ticket"):
        await installation.helm(*uninstall)
    assert await is_running("gke-acceptance") == running

    async def has_gone(name):
        return not await env.api.find(paths.named(env.pods, name), dict)

    async def no_ticket_is_left():
        return not (await env.api.get(env.claims, dict))["items"]

    await env.delete("gke-acceptance", {"gracePeriodSeconds": 1})
    await eventually(no_ticket_is_left)
    running = await eventually(lambda: is_running("the-rest"))
    await installation.helm(*uninstall)
    assert await installation.api.find(paths.WEBHOOKS, dict) is None
    await env.create("ordinary", spec=PLAIN)
    await env.report("ordinary")
    assert await is_running("the-rest") == running
    await env.delete("the-rest", {"gracePeriodSeconds": 1})
    await eventually(lambda: has_gone("the-rest"))
    await installation.findings_become("not-installed")


async def test_a_gpu_pod_needs_nothing_of_the_platform_in_its_manifest(env):
    containers = [gpu_container(limits={"nvidia.com/gpu": 1}), gpu_container("sidecar")]
    pod = await env.create("whole", spec={"containers": containers})
    assert TOLERATION | {"effect": "NoSchedule"} in pod["spec"]["tolerations"]
    assert (await env.report("whole")).env["GPUSLICE_MEMORY_MIB"] == "14912"
    assert (await env.report("whole", "sidecar")).env["NVIDIA_VISIBLE_DEVICES"] == "void"
    assert "runtimeClassName" not in (await env.create("plain"))["spec"]


async def test_the_extender_has_no_root_and_its_scheduler_follows_it(installation, env):
    async def containers():
        pods = await installation.pods_of("extender")
        return [each for pod in pods for each in pod["status"].get("containerStatuses", ())]

    async def all_are_ready():
        """A scheduler whose extender was slow to start sits out a back-off, and is no standby."""
        return [each["ready"] for each in await containers()] == [True] * 4

    await eventually(all_are_ready, 180)
    extenders = installation.node.processes_running("/opt/gpuslice/bin/gpuslice-extender")
    assert len(extenders) == 2
    for process in extenders:
        assert "Uid:\t65532" in (process / "status").read_text()
        assert os.statvfs(process / "root").f_flag & os.ST_RDONLY

    lease = await installation.api.get(paths.lease(NAMESPACE, "gpuslice-scheduler"), dict)
    leader = lease["spec"]["holderIdentity"].rpartition("_")[0]
    (hung,) = [
        each for each in extenders if (each / "root/etc/hostname").read_text().strip() == leader
    ]
    os.kill(int(hung.name), signal.SIGSTOP)
    try:

        async def has_passed_on():
            now = await installation.api.get(paths.lease(NAMESPACE, "gpuslice-scheduler"), dict)
            return now["spec"]["holderIdentity"].rpartition("_")[0] not in ("", leader)

        try:
            await eventually(has_passed_on, 120)
        finally:
            print(await containers())

        async def is_created():
            # The webhook's calls go to the hung replica too, until it has left the Service.
            with contextlib.suppress(ApiError):
                return await env.create("pod", gpumem=1000)

        await eventually(is_created)
        await env.report("pod")
    finally:
        if hung.exists():
            os.kill(int(hung.name), signal.SIGCONT)


@pytest.mark.may_skip
@pytest.mark.skipif(not shutil.which("nvidia-ctk"), reason="needs nvidia-ctk on PATH")
async def test_the_image_makes_a_cdi_spec_from_gkes_two_roots(installation, env):
    env.host.install_nvidia("home/kubernetes/bin/nvidia/lib64")
    (gpu,) = env.host.add_nvidia()
    root = f"{env.host.root}/home/kubernetes/bin/nvidia"
    await env.use_stand_ins(installation, vendorCdiDirs=[], nvidiaDriverRoot=root)
    script = f"echo REPORT $(ls /dev/nvidia*) $(find / -xdev -name 'libcuda*'); {STAY}"
    listing = {"containers": [gpu_container(command=["sh", "-c", script])]}
    await env.create("pod", gpu_id=gpu.id, gpumem=4000, spec=listing)
    seen = await env.report("pod")
    assert seen.devices == {"/dev/nvidiactl", "/dev/nvidia-uvm", f"/dev/nvidia{gpu.minor}"}
    assert any(word.endswith("/libcuda.so.1") for word in seen.words)
