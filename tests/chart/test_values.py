"""Rendering, and what the values do."""

import json
import re
import tomllib

import pytest
import yaml

from gpuslice.autoscaling.pools import Pools
from gpuslice.runtime.yamlfile import FollowedFile
from nodeagent.core.settings import NodeSettings, SettingsFile
from tests.autoscaling.environment import POOLS
from tests.chart.helm import CHART, DEPLOY, PRESETS, WITH_OPERATORS, Helm, Rendered

JOBS, PASSES = "jobs.gpuslice.io", "passes.gpuslice.io"


@pytest.mark.parametrize("preset", [None, *PRESETS])
async def test_it_lints_and_renders_alike_with_no_hook_that_holds_state(helm, preset):
    earlier = await Helm.of_version(3)
    for each in (helm, earlier):
        await each("lint", "--strict", CHART, preset=preset)
    first, second, third = [
        await each.template(preset, None, *WITH_OPERATORS) for each in (helm, helm, earlier)
    ]
    assert first == second
    assert Rendered(first) == Rendered(third)
    (hook,) = [each for each in Rendered(first).values() if "helm.sh/hook" in json.dumps(each)]
    assert hook["metadata"]["annotations"]["helm.sh/hook"] == "pre-delete"
    assert (hook["kind"], "data" in hook) == ("ConfigMap", False)
    # A Job would miss later nodes, and Argo CD applies no Lease.
    assert not Rendered(first).kinds & {"Job", "Lease", "Namespace"}


@pytest.mark.parametrize(
    ("value", "options"),
    [
        ("auto", []),
        (None, []),
        (True, ["--manage-whole-gpu-pods"]),
        (False, ["--no-manage-whole-gpu-pods"]),
    ],
)
async def test_whole_gpu_pods_reach_the_webhook_unless_it_takes_none(helm, value, options):
    rendered = await helm.render(None, {"manageWholeGpuPods": value})
    assert [each for each in rendered.arguments if "whole" in each] == options
    assert ("'nvidia.com/gpu'" in json.dumps(rendered.webhooks[0])) == (value is not False)


@pytest.mark.parametrize(
    ("values", "deletes", "warns"),
    [
        ({}, True, True),
        ({"reclaimPastBudgetsAfterSeconds": None, "preemption": None}, True, True),
        ({"reclaimPastBudgetsAfterSeconds": 0}, False, True),
        ({"preemption": False}, False, False),
        ({"warnings": False}, True, False),
    ],
)
async def test_what_is_turned_off_has_no_right_and_no_webhook(helm, values, deletes, warns):
    rendered = await helm.render(None, values)
    rules = rendered["ClusterRole", "gpuslice-extender"]["rules"]
    verbs = {verb for rule in rules if "pods" in rule["resources"] for verb in rule["verbs"]}
    assert verbs == {"get", "list", "watch", *(["delete"] if deletes else [])}
    assert {hook["name"] for hook in rendered.webhooks} & {JOBS, PASSES} == (
        {JOBS, PASSES} if warns else {PASSES}
    )


async def test_the_webhook_for_jobs_follows_the_one_for_pods(helm):
    values = {"resourceAliases": {"a.io/b": "amd.com/gpu"}, "manageWholeGpuPods": False}
    rendered = await helm.render(None, values | {"ignoredNamespaces": {"drivers": True}})
    (text,) = (json.dumps(hook) for hook in rendered.webhooks if hook["name"] == JOBS)
    assert ("'a.io/b'" in text, "drivers" in text, "'amd.com/gpu'" in text) == (True, True, False)


async def test_only_the_groups_of_a_scheduler_that_is_taken_over_reach_the_webhook(helm):
    for names, pattern in ((None, "^()$"), (["volcano", "my.*"], "^(volcano|my[.].*)$")):
        rendered = await helm.render(None, {"takeOverSchedulers": names})
        assert f"matches('{pattern}')" in rendered.webhooks[0]["matchConditions"][0]["expression"]


async def test_the_api_server_and_the_commands_learn_of_other_tools_syntax(helm):
    values = {"timeSlicing": {"nvidia.com/gpu.shared": 4}, "takeOverSchedulers": ["kai-*"]}
    rendered = await helm.render(None, values)
    for hook in (rendered.webhooks[0], rendered.webhooks[-1]):
        expression = hook["matchConditions"][0]["expression"]
        assert ("'nvidia.com/gpu.shared'" in expression, "|kai-.*)$" in expression) == (True, True)
    policy = rendered["ValidatingAdmissionPolicy", "gpuslice-warnings"]
    assert [each["expression"] for each in policy["spec"]["variables"][:2]] == [
        '["nvidia.com/gpu.shared"]',
        "'kai-.*'",
    ]
    assert rendered["MutatingWebhookConfiguration", "gpuslice"]["metadata"]["annotations"] == {
        "gpuslice.io/resource-aliases": '{"nvidia.com/gpu.shared":"nvidia.com/gpu"}',
        "gpuslice.io/take-over-schedulers": "kai-*",
    }


async def test_the_webhook_for_gangs_goes_with_the_other_warnings(helm):
    for values, is_there in (({"preemption": False}, True), ({"warnings": False}, False)):
        names = {hook["name"] for hook in (await helm.render(None, values)).webhooks}
        assert ("gangs.gpuslice.io" in names, PASSES in names) == (is_there, True)


async def test_the_defaults(helm):
    rendered = await helm.render()
    assert "'amd.com/gpu'" in json.dumps(rendered.webhooks[0])
    assert rendered["Deployment", "gpuslice-scheduler"]["spec"]["replicas"] == 2
    assert rendered["PodDisruptionBudget", "gpuslice-scheduler"]["spec"]["maxUnavailable"] == 1
    config = yaml.safe_load(rendered["ConfigMap", "gpuslice-scheduler"]["data"]["config.yaml"])
    assert [each["schedulerName"] for each in config["profiles"]] == [
        "gpuslice",
        "gpuslice-tickets",
    ]


@pytest.mark.parametrize("namespace", ["kube-system", "123", "on"])
@pytest.mark.parametrize("version", ["1.29.4", "1.34.3"])
async def test_any_namespace(helm, namespace, version):
    text = await helm.template(
        "gke", None, f"--namespace={namespace}", *WITH_OPERATORS, version=version
    )
    assert "gpuslice-system" not in text
    assert set(re.findall('"namespace": ([^,}]*)', json.dumps(list(Rendered(text).values())))) == {
        f'"{namespace}"'
    }


async def test_an_older_cluster_is_refused(helm):
    assert ">=1.29" in await helm.template(version="1.28.9", status=1)


async def test_the_extender_may_create_pods_only_where_a_policy_narrows_that(helm):
    pools = {"autoscaling": {"pools": POOLS}, "manageWholeGpuPods": True}
    refusal = await helm.template(None, pools, version="1.29.4", status=1)
    assert "autoscaling.pools needs Kubernetes 1.30" in refusal
    assert ("Role", "gpuslice-placeholders") not in await helm.render(version="1.29.4")
    rendered = await helm.render(None, pools, version="1.30.0")
    assert ("ValidatingAdmissionPolicyBinding", "gpuslice-placeholders") in rendered


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"manageWholeGPUPods": True}, "manageWholeGPUPods"),
        ({"scheduler": {"replica": 3}}, "replica"),
        ({"policy": "binpak"}, "policy"),
        ({"reserveAfterSeconds": -1}, "reserveAfterSeconds"),
        ({"reserveAfterSeconds": "10m"}, "reserveAfterSeconds"),
        ({"directBind": "off"}, "directBind"),
        ({"autoscaling": {"pools": POOLS}}, "needs manageWholeGpuPods"),
        ({"autoscaling": {"pools": {"a": POOLS["t4"] | {"maxNode": 1}}}}, "maxNode"),
        ({"holdSeconds": 0}, "holdSeconds"),
        ({"lingerSeconds": 21}, "lingerSeconds"),
        ({"agent": {"settings": {"statedir": "/opt/x"}}}, "statedir"),
        ({"agent": {"settings": {"stateDir": "opt/x"}}}, "stateDir"),
        ({"agent": {"settings": {"overrides": {"a": {"nodes": "a", "hyde": "T4"}}}}}, "hyde"),
        ({"agent": {"nodeSelector": {"gpu": True}}}, "nodeSelector/gpu"),
        ({"agent": {"tolerations": [{"operator": "Exists"}]}}, "tolerations"),
        ({"agent": {"resources": {"limit": {}}}}, "limit"),
        ({"image": {"repository": "gpuslice:0.1.0"}}, "repository"),
        ({"image": {"registry": "https://example.com"}}, "registry"),
        ({"ignoredNamespaces": {'a"] || true || ["': True}}, "invalid propertyName"),
        ({"monitoring": {"podLabels": {"pod": "app"}}}, "invalid propertyName 'pod'"),
    ],
)
async def test_a_slip_is_named(helm, values, named):
    assert named in await helm.template(None, values, status=1)


def test_the_schema_has_every_setting_of_the_agent():
    definitions = json.loads((CHART / "values.schema.json").read_text())["definitions"]
    fields = set(NodeSettings.__struct_encode_fields__)
    assert set(definitions["nodeSettings"]["properties"]) == fields
    assert set(definitions["settingName"]["enum"]) == fields


def test_the_chart_has_the_programs_version():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    project = tomllib.loads((DEPLOY.parent / "pyproject.toml").read_text())["project"]
    assert chart["version"] == chart["appVersion"] == project["version"]


async def test_settings_reach_the_agent_as_people_type_them(helm, tmp_path):
    (tmp_path / "values.yaml").write_bytes(
        "\ufeffagent:\r\n  settings:\r\n    limiter: off\r\n    cardMemory: 4294967296\r\n"
        '    hide: ["Radeon™ <780M>"]\r\n    stateDir: ~\r\n'.encode()
    )
    rendered = await helm.render(None, None, "-f", tmp_path / "values.yaml")
    (tmp_path / "settings").write_text(
        rendered["ConfigMap", "gpuslice-agent"]["data"]["settings.json"]
    )
    wanted = {"limiter": "off", "cardMemory": "4294967296", "hide": ["Radeon™ <780M>"]}
    assert FollowedFile.of(tmp_path / "settings", SettingsFile).content.for_node(
        "a", {}
    ) == SettingsFile(wanted).for_node("a", {})


async def test_layers_add_up_and_take_out(helm):
    layer = {
        "gpuPods": {"runtimeClassName": "", "tolerations": {"team": True, "nvidia.com/gpu": False}},
        "ignoredNamespaces": {"gpu-operator": None, "drivers": True},
        "agent": {
            "nodeSelector": {"gke-no-default-nvidia-gpu-device-plugin": None, "pool": "a"},
            "tolerations": {"every-taint": False, "own": {"key": "own", "operator": "Exists"}},
        },
    }
    rendered = await helm.render("gke", layer)
    assert [each for each in rendered.arguments if re.match("--(tol|run)", each)] == [
        "--tolerate=team"
    ]
    assert rendered.webhooks[0]["matchConditions"][-1]["expression"].endswith('["drivers"])')
    assert rendered.agent["nodeSelector"] == {"kubernetes.io/os": "linux", "pool": "a"}
    assert rendered.agent["tolerations"] == [{"key": "own", "operator": "Exists"}]


async def test_a_private_registry_and_a_proxy(helm):
    values = {
        "image": {"registry": "mirror.test:5000/"},
        "scheduler": {"image": {"registry": "mirror.test:5000"}},
        "imagePullSecrets": {"mirror": True},
        "proxy": {"https": "http://me:pa$$(x)@proxy.test:3128", "noProxy": ".corp"},
    }
    rendered = await helm.render(None, values)
    for pod in (rendered.scheduler, rendered.agent):
        assert pod["imagePullSecrets"] == [{"name": "mirror"}]
        assert "initContainers" not in pod
        assert all(re.match(r"mirror\.test:5000/\w", each["image"]) for each in pod["containers"])
        variables = {each["name"]: each.get("value") for each in pod["containers"][0]["env"]}
        # The kubelet reads $$ as $.
        assert variables["HTTPS_PROXY"] == "http://me:pa$$$$(x)@proxy.test:3128"
        assert variables["NO_PROXY"] == "$(KUBERNETES_SERVICE_HOST),127.0.0.1,localhost,.corp"


async def test_pools_reach_the_extender_and_the_agents_of_their_nodes(helm, tmp_path):
    assert ("PriorityClass", "gpuslice-placeholder") not in await helm.render()
    values = {
        "autoscaling": {"pools": POOLS | {"two": POOLS["two"] | {"cpu": 7.5}}},
        "scheduler": {"image": {"registry": "mirror.example.com"}},
        "agent": {"settings": {"overrides": {"own": {"nodes": "a", "hide": "T4"}}}},
    }
    rendered = await helm.render("gke", values)
    (file := tmp_path / "pools").write_text(
        rendered["ConfigMap", "gpuslice-autoscaling"]["data"]["pools.json"]
    )
    pools = FollowedFile.of(file, Pools).content
    assert pools.image.startswith("mirror.example.com/pause:")
    assert (pools.by_name["t4"].max_nodes, pools.by_name["two"].allocatable["cpu"]) == (5, 7500)
    settings = SettingsFile(rendered.settings)
    assert settings.for_node("a", {"pool": "two"}).advertise_gpu_count
    assert settings.for_node("a", {"pool": "two"}).hide == "T4"
    assert not settings.for_node("a", {"pool": "other"}).advertise_gpu_count


async def test_scrapers_without_a_credential_are_invited_only_to_open_metrics(helm):
    closed, opened = await helm.render(), await helm.render(None, {"openMetrics": True})
    for rendered, is_open in ((closed, False), (opened, True)):
        for pod in (rendered.scheduler, rendered.agent):
            assert ("--open-metrics" in pod["containers"][0]["args"]) == is_open
        assert ("annotations" in rendered["Service", "gpuslice-agent"]["metadata"]) == is_open
