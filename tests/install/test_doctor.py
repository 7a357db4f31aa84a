"""Each finding, from a cluster that is broken in that way. Each test starts from a clean one."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from gpuslice.kube import paths
from gpuslice_cli.localcluster import manifests
from tests.install.installation import NAMESPACE, POOL, RUNTIME_CLASS, TOLERATION
from tests.node.environment import gpu_container
from tests.node.realnode import CONTAINERD
from tests.waiting import eventually

PLAIN = {"tolerations": [TOLERATION]}


@pytest.fixture
def broken(installation, env):
    """Takes an object out or changes it, until the test ends."""

    async def change(path, patch=None):
        before = await installation.api.get(path, dict)
        del before["metadata"]["resourceVersion"], before["metadata"]["uid"]
        if patch:
            await installation.api.patch(path, patch, {"fieldManager": "helm"})
            env.stack.push_async_callback(
                installation.api.call, "PUT", path, before, query={"fieldManager": "helm"}
            )
        else:
            await installation.api.call("DELETE", path)
            env.stack.push_async_callback(manifests.create, installation.api, [before])

    return change


async def test_a_healthy_cluster_with_a_pod_gives_none(installation, env):
    await env.run_acceptance_pod()
    assert await installation.doctor(status=0) == "✓ Nothing is wrong\n"


@pytest.mark.slow
async def test_the_self_test_runs_in_the_agent_s_image(installation, env):
    env.host.install_nvidia()
    (gpu,) = env.host.add_nvidia()
    await env.use_stand_ins(installation)

    async def is_offered():
        return [each["id"] for each in (await env.inventory())["cards"]] == [gpu.id]

    await eventually(is_offered, 120)
    (result,) = (await env.answer("selftest"))["results"]
    assert [each["outcome"] for each in result["checks"]] == ["passed"] * 8
    assert json.loads(await installation.doctor("-ojson"))["selftests"] == {"real": "passed"}


async def test_no_driver_then_a_wrong_root_then_a_bad_gpu(installation, env):
    bus = env.host.pci_device(0x1A)
    env.host.write(f"{bus}/vendor", "0x10de")
    env.host.write(f"{bus}/class", "0x030200")
    await env.use_stand_ins(installation, nvidiaDriverRoot=f"{env.host.root}/wrong")
    found = await installation.findings_become("no-driver")
    assert "an NVIDIA GPU is on the bus" in found["no-driver"]["problem"]
    assert found["no-driver"]["subjects"] == ["node/real"]

    env.host.install_nvidia()
    (gpu,) = env.host.add_nvidia()
    shutil.copytree(env.host.libraries, installation.node.file("/run/nvidia/driver/usr/lib64"))
    try:
        found = await installation.findings_become("driver-root")
    finally:
        shutil.rmtree(installation.node.file("/run/nvidia"))
    assert "there is one under /run/nvidia/driver" in found["driver-root"]["problem"]
    assert "agent.settings.nvidiaDriverRoot" in found["driver-root"]["fix"]

    await env.use_stand_ins(installation)
    await installation.findings_become()
    gpu.ecc_errors = 1
    found = await installation.findings_become("unhealthy-card")
    assert found["unhealthy-card"]["subjects"] == [f"node/real/{gpu.id}"]


async def test_cdi_off_and_a_default_runtime_that_hands_out_gpus(installation, env):
    env.stack.push_async_callback(installation.node.start_containerd)
    await installation.node.start_containerd(
        CONTAINERD.replace("enable_cdi = true", "enable_cdi = false")
    )
    found = await installation.findings_become("cdi-off")
    assert "enable_cdi = true" in found["cdi-off"]["fix"]
    await env.create("pod", gpumem=1000)
    await env.refusal("pod")

    elsewhere = CONTAINERD.replace('"/var/run/cdi"', '"/etc/cdi"')
    await installation.node.start_containerd(
        elsewhere.replace('name = "runc"', 'name = "nvidia-cdi"')
    )
    found = await installation.findings_become("cdi-off", "open-runtime")
    assert "from /etc/cdi, not from /var/run/cdi" in found["cdi-off"]["problem"]
    await installation.node.start_containerd()
    await env.report("pod")


async def test_a_competing_plugin_and_a_node_with_no_agent(installation, env):
    plugin = Path(__file__).parents[1] / "node/vendor_plugin.py"
    env.stack.callback(installation.node.stop, "vendor-plugin")
    installation.node.spawn(
        "vendor-plugin", sys.executable, "-P", plugin, "nvidia.com/gpu", "nvidia0"
    )
    assert (
        "nvidia.com/gpu"
        in (await installation.findings_become("rival-plugin"))["rival-plugin"]["problem"]
    )

    env.stack.push_async_callback(installation.label, **{POOL: "true"})
    await installation.label(**{POOL: None})
    await installation.findings_become("no-agent")
    shown = await installation.doctor()
    assert "node/real" in shown
    assert "Fix: Give the node the labels" in shown
    assert "\x1b" not in shown
    await installation.doctor(status=1)
    await installation.doctor("--ignore=no-agent", status=0)


async def test_an_unreachable_webhook_stalls_no_driver_pod(installation, env):
    env.stack.push_async_callback(installation.install, None, "--wait")
    await installation.install({"scheduler": {"replicas": 0}})
    assert "no endpoints" in (await installation.findings_become("webhook"))["webhook"]["problem"]
    driver = gpu_container(securityContext={"privileged": True})
    assert await env.create("driver", spec={"containers": [driver]})


async def test_a_missing_runtime_class_and_quota_and_pod_security(installation, env, broken):
    await broken(paths.named(manifests.collection_of(RUNTIME_CLASS), "nvidia-cdi"))
    found = await installation.findings_become("runtime-class")
    assert '"nvidia-cdi" not found' in found["runtime-class"]["problem"]

    env.stack.push_async_callback(installation.restore)
    await installation.install({"priorityQuota": False})
    found = await installation.findings_become("runtime-class", "priority-quota")
    assert len(found["priority-quota"]["subjects"]) == 2

    await installation.restore()
    baseline = {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "baseline"}}}
    await broken(paths.named("/api/v1/namespaces", NAMESPACE), baseline)
    found = await installation.findings_become("runtime-class", "pod-security")
    assert f"namespace {NAMESPACE} pod-security" in found["pod-security"]["fix"]


async def test_unsafe_scheduler_settings_and_what_comes_of_them(installation, env, broken):
    path = paths.named(paths.namespaced(NAMESPACE, "configmaps"), "gpuslice-scheduler")
    text = (await installation.api.get(path, dict))["data"]["config.yaml"]
    for safe, unsafe in (("ignorable: false", "ignorable: true"), ("Score: 100", "Score: 5")):
        text = text.replace(safe, unsafe)
    await broken(path, {"data": {"config.yaml": text}})
    problems = [
        each["problem"] for each in json.loads(await installation.doctor("-ojson"))["findings"]
    ]
    assert [each.split()[1] for each in problems] == ["ignorable:", "percentageOfNodesToScore:"]

    await env.bind_by_hand("unbooked")
    await installation.findings_become("scheduler-settings", "unbooked-pod")


async def test_a_scheduler_image_of_another_version_that_is_not_there(installation, env):
    env.stack.push_async_callback(installation.restore)
    await installation.install({"scheduler": {"image": {"tag": "v1.31.0"}}})
    found = await installation.findings_become("scheduler-down", "scheduler-version")
    assert "1.31 does not suit" in found["scheduler-version"]["problem"]


async def test_pods_that_can_reach_gpus_without_asking(installation, env):
    void = [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}]
    pods = {
        "privileged": {"containers": [gpu_container(securityContext={"privileged": True})]},
        "runtime": {"runtimeClassName": "nvidia-cdi"},
        "harmless": {"runtimeClassName": "nvidia-cdi", "containers": [gpu_container(env=void)]},
        "plain": {},
    }
    for name, spec in pods.items():
        await env.run(name, spec=PLAIN | spec)
    found = json.loads(await installation.doctor("-o", "json"))["findings"]
    assert [(each["check"], *each["subjects"]) for each in found] == [
        ("unasked-access", f"pod/{env.namespace}/{name}") for name in ("privileged", "runtime")
    ]
    await installation.doctor("-n", "default", status=0)


async def test_a_user_with_no_rights_is_told_what_was_not_checked(installation):
    user = installation.cluster.plane.simulation_kubeconfig
    found = json.loads(await installation.doctor(f"--kubeconfig={user}", "-ojson"))["findings"]
    assert {each["check"] for each in found} == {"not-checked"}
    refusal = await installation.doctor("--context=nowhere", status=1)
    assert refusal.startswith("error: cannot use the kubeconfig")
    assert refusal.count("\n") == 1
