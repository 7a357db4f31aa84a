"""The oldest Kubernetes, which has no admission policies and no node in a pod's token."""

import contextlib
import json

import pytest

from gpuslice.hami.options import OPT_OUT
from gpuslice.kube import paths
from gpuslice.kube.client import ApiError, connect
from gpuslice.kube.eviction import Outcome, evict
from gpuslice.objects.names import ALLOCATION, GPUMEM, SLOT
from gpuslice.objects.pod import Metadata
from gpuslice.teams.kueue import POD_SET
from tests.install.installation import NAMESPACE, InstalledNodeEnv, gke_like
from tests.waiting import eventually


async def test_it_installs_schedules_and_guards(tmp_path):
    async with contextlib.AsyncExitStack() as stack:
        installation = await stack.enter_async_context(
            gke_like(tmp_path, "1.29", helm_major=3, containerd="1.7")
        )
        await installation.install({"scheduler": {"replicas": 1}}, "--wait")
        env = InstalledNodeEnv(installation.node, stack, tmp_path / "host")
        await env.open()
        await installation.findings_become()
        assert (await env.run_acceptance_pod()).env["GPUSLICE_MEMORY_MIB"] == "4000"
        await env.create("too-much", gpumem=11000)
        await env.refusal("too-much", "no GPU has 11000 MiB of memory free")

        pod = paths.named(env.pods, "gke-acceptance")
        for path in (pod, f"{pod}/status"):
            with pytest.raises(ApiError, match="cannot be set, changed or removed"):
                await installation.api.patch(
                    path, {"metadata": {"annotations": {ALLOCATION: None}}}
                )
        restored = await env.create("restored", {ALLOCATION: "{}"}, gpumem=11000)
        assert ALLOCATION not in restored["metadata"]["annotations"]
        with pytest.raises(ApiError, match="cannot be set, changed or removed"):
            await env.create("forged", {ALLOCATION: "{}"}, labels={"hami.io/webhook": "ignore"})

        queued = {POD_SET: "main"}
        await env.create("queued", limits={GPUMEM: "11Gi"}, labels=queued)
        with pytest.raises(ApiError, match="Kueue charges a pod only once"):
            await installation.api.patch(
                paths.named(env.pods, "queued"), {"metadata": {"labels": None}}
            )
        with pytest.raises(ApiError, match="a share that the webhook has not seen"):
            await env.create("unseen", limits={SLOT: 1}, labels=queued | dict([OPT_OUT]))

        (agent,) = await installation.pods_of("agent")
        account = paths.named(paths.namespaced(NAMESPACE, "serviceaccounts"), "gpuslice-agent")
        bound = {"spec": {"boundObjectRef": {"kind": "Pod", "name": agent["metadata"]["name"]}}}
        token = json.loads(await installation.api.call("POST", f"{account}/token", bound))[
            "status"
        ]["token"]
        api = await stack.enter_async_context(
            connect(installation.cluster.plane.write_kubeconfig("agent", token))
        )
        record = {"metadata": {"annotations": {"hami.io/vgpu-devices-allocated": "x,NVIDIA,1,0:;"}}}
        await installation.api.patch(pod, record, {"dryRun": "All"})
        async with connect(await env.user("edit")) as tenant:

            async def refusal():
                with pytest.raises(ApiError) as refused:
                    await tenant.patch(pod, record)
                return "written by its scheduler" in str(refused.value)

            await eventually(refusal)

        other = await installation.api.get(paths.named(paths.GPU_NODES, "real"), dict)
        with pytest.raises(ApiError, match="may write only the GPUNode"):
            await api.call("POST", paths.GPU_NODES, other | {"metadata": {"name": "other"}})

        async def evicted(name):
            uid = (await env.get(name))["metadata"]["uid"]
            return await evict(api, Metadata(name, env.namespace, uid))

        assert "may evict only the pods of its own node" in (await evicted("too-much")).cause
        assert (await evicted("gke-acceptance")).outcome is Outcome.EVICTED
        assert "deletionTimestamp" in (await env.get("gke-acceptance"))["metadata"]
