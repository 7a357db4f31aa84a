"""What each preset does for its platform."""

import pytest
import yaml

from nodeagent.core.settings import SettingsFile
from tests.chart.helm import CHART, DEPLOY, PRESETS, WITH_OPERATORS


def settings_of(rendered):
    return SettingsFile(rendered.settings).for_node("node", {})


def conditions_of(rendered):
    return " ".join(each["expression"] for each in rendered.webhooks[0]["matchConditions"])


async def test_gke(helm):
    rendered = await helm.render("gke", version="1.33.5-gke.1080000")
    settings = settings_of(rendered)
    assert settings.state_dir.startswith("/home/kubernetes/bin/")
    assert (settings.nvidia_driver_root, settings.device_root) == (
        "/home/kubernetes/bin/nvidia",
        "/",
    )
    # A read-only /usr would keep a pod from starting that wanted a folder made there.
    host_paths = [each["hostPath"] for each in rendered.agent["volumes"] if "hostPath" in each]
    assert host_paths == [{"path": path, "type": "Directory"} for path in ("/", "/dev")]
    assert {"--runtime-class=nvidia-cdi", "--tolerate=nvidia.com/gpu"} <= set(rendered.arguments)
    assert rendered.agent["tolerations"] == [{"operator": "Exists", "effect": "NoSchedule"}]
    assert rendered.agent["nodeSelector"]["gke-no-default-nvidia-gpu-device-plugin"] == "true"
    (scope,) = rendered["ResourceQuota", "gpuslice-critical-pods"]["spec"]["scopeSelector"][
        "matchExpressions"
    ]
    assert {pod["priorityClassName"] for pod in (rendered.agent, rendered.scheduler)} == set(
        scope["values"]
    )
    assert rendered.scheduler["containers"][1]["image"].endswith("/kube-scheduler:v1.33.5")


async def test_k3s(helm):
    rendered = await helm.render("k3s", None, *WITH_OPERATORS, version="1.34.1+k3s1")
    settings = settings_of(rendered)
    assert settings.runtime_socket == "/run/k3s/containerd/containerd.sock"
    # The operator's driver container and a driver on the host are both found.
    assert settings.nvidia_driver_root is None
    (root,) = [
        each for each in rendered.agent["containers"][0]["volumeMounts"] if each["name"] == "host"
    ]
    assert root["mountPropagation"] == "HostToContainer"
    assert rendered.agent["nodeSelector"]["nvidia.com/gpu.present"] == "true"
    assert '!(request.namespace in ["gpu-operator"])' in conditions_of(rendered)
    assert "'nvidia.com/gpu'," in conditions_of(rendered)
    assert "--manage-whole-gpu-pods" in rendered.arguments
    assert {"ServiceMonitor", "PrometheusRule"} <= rendered.kinds
    groups = rendered["PrometheusRule", "gpuslice"]["spec"]["groups"]
    assert [group["name"] for group in groups] == ["gpuslice", "gpuslice-report"]
    assert rendered.scheduler["containers"][1]["image"].endswith("/kube-scheduler:v1.34.1")


async def test_the_argo_cd_application(helm):
    spec = yaml.safe_load((DEPLOY / "argocd/application.yaml").read_text())["spec"]
    assert DEPLOY.parent / spec["source"]["path"] == CHART
    (preset,) = spec["source"]["helm"]["valueFiles"]
    assert (CHART / preset).resolve() == DEPLOY / "presets/k3s.yaml"
    assert await helm.render("k3s", spec["source"]["helm"]["valuesObject"])
    policy = spec["syncPolicy"]
    assert policy["automated"] == {"prune": True, "selfHeal": True}
    assert "ServerSideApply=true" in policy["syncOptions"]
    assert policy["managedNamespaceMetadata"]["labels"] == {
        "pod-security.kubernetes.io/enforce": "privileged"
    }


async def test_amd_operator(helm):
    rendered = await helm.render("amd-operator", None, *WITH_OPERATORS, version="1.29.4")
    assert rendered.agent["nodeSelector"]["feature.node.kubernetes.io/amd-gpu"] == "true"
    assert "'amd.com/gpu'," in conditions_of(rendered)
    assert '["kube-amd-gpu"]' in conditions_of(rendered)
    assert ("ConfigMap", "gpuslice-metrics") in rendered
    assert "ServiceMonitor" in rendered.kinds
    assert "ValidatingAdmissionPolicy" not in rendered.kinds


async def test_strix_halo(helm):
    rendered = await helm.render("strix-halo", None, *WITH_OPERATORS)
    (rule,) = rendered["NodeFeatureRule", "gpuslice"]["spec"]["rules"]
    assert rule["labels"] == {"feature.node.kubernetes.io/amd-gpu": "true"}
    matched = rule["matchFeatures"][0]["matchExpressions"]
    assert (matched["vendor"]["value"], matched["device"]["value"]) == (["1002"], ["1586"])
    assert settings_of(rendered).default_environment
    assert "PodDisruptionBudget" not in rendered.kinds
    # A box with no Node Feature Discovery needs no label.
    alone = await helm.render("strix-halo")
    assert "NodeFeatureRule" not in alone.kinds
    assert alone.agent["nodeSelector"] == {"kubernetes.io/os": "linux"}


async def test_openshift(helm):
    rendered, plain = await helm.render("openshift"), await helm.render()
    assert rendered.scheduler["securityContext"] == {
        "runAsNonRoot": True,
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    assert "runAs" not in str(rendered.scheduler["containers"])
    workloads = ("Deployment", "gpuslice-scheduler"), ("DaemonSet", "gpuslice-agent")
    templates = [rendered[each]["spec"]["template"]["metadata"] for each in workloads]
    required = [each["annotations"]["openshift.io/required-scc"] for each in templates]
    assert required == ["restricted-v2", "privileged"]
    assert "nvidia-gpu-operator" in conditions_of(rendered)
    assert plain.scheduler["securityContext"]["runAsUser"] == 65532
    assert "openshift" not in str(plain)


async def test_hami(helm):
    rendered = await helm.render("hami")
    assert rendered.agent["nodeSelector"]["gpuslice.io/agent"] == "true"
    assert "--hami-metrics" in rendered.agent["containers"][0]["args"]
    assert {"--hami-metrics", "--manage-whole-gpu-pods"} <= set(rendered.arguments)


@pytest.mark.parametrize("preset", PRESETS)
def test_each_names_its_page(preset):
    page = (DEPLOY / f"presets/{preset}.yaml").read_text().splitlines()[0].split()[-1]
    assert f"presets/{preset}.yaml" in (DEPLOY.parent / page).read_text()
