"""A real Prometheus over the installed services, with stand-in GPUs."""

import base64
import json
import re

import aiohttp
import pytest
from playwright.async_api import expect

from gpuslice.access import passes
from gpuslice.access.key import AccessKey
from gpuslice.kube import paths, relay
from gpuslice.kube.watch import list_all
from gpuslice.objects.pod import Object
from tests.browser import relayed_page
from tests.chart.helm import DEPLOY, WITH_OPERATORS
from tests.cluster.pages import page_in_a_new_browser
from tests.install.installation import NAMESPACE
from tests.node.workload import Workload
from tests.prometheus import program, prometheus
from tests.running import run
from tests.standins.host import MI300X
from tests.waiting import eventually


async def job_of(monitor, installation):
    """As the Prometheus Operator writes it, with the labels that it puts on each target."""
    (endpoint,) = monitor["spec"]["endpoints"]
    wanted = {
        f"service_label_{re.sub('[./]', '_', key)}": value
        for key, value in monitor["spec"]["selector"]["matchLabels"].items()
    } | {"endpoint_port_name": endpoint["port"]}
    copied = {"namespace": "namespace", "pod": "pod_name", "container": "pod_container_name"}
    named = endpoint["authorization"]["credentials"]
    secrets = paths.namespaced(monitor["metadata"]["namespace"], "secrets")
    secret = await installation.api.get(paths.named(secrets, named["name"]), dict)
    return {
        "authorization": {"credentials": base64.b64decode(secret["data"][named["key"]]).decode()},
        "job_name": monitor["metadata"]["name"],
        "honor_labels": endpoint["honorLabels"],
        "kubernetes_sd_configs": [
            {
                "role": "endpoints",
                "kubeconfig_file": installation.cluster.kubeconfig,
                "namespaces": {"names": [monitor["metadata"]["namespace"]]},
            }
        ],
        "relabel_configs": [
            *(
                {"action": "keep", "source_labels": [f"__meta_kubernetes_{key}"], "regex": value}
                for key, value in wanted.items()
            ),
            *(
                {"source_labels": [f"__meta_kubernetes_{key}"], "target_label": label}
                for label, key in copied.items()
            ),
        ],
    }


@pytest.fixture
async def rendered(installation):
    return await installation.helm.render("gke", None, f"--namespace={NAMESPACE}", *WITH_OPERATORS)


@pytest.fixture
async def server(installation, env, rendered, tmp_path):
    (tmp_path / "rules").write_text(json.dumps(rendered["PrometheusRule", "gpuslice"]["spec"]))
    monitors = [each for (kind, _), each in rendered.items() if kind == "ServiceMonitor"]
    settings = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [tmp_path / "rules"],
        "scrape_configs": [await job_of(each, installation) for each in monitors],
    }
    async with prometheus(tmp_path, installation.cluster.ports.take(), settings) as started:
        yield started


async def test_every_panel_has_data_and_the_metrics_can_be_chosen(
    installation, env, rendered, server
):
    env.host.install_nvidia()
    (gpu,) = env.host.add_nvidia(15360, "Tesla T4", load=40, celsius=60, milliwatts=50000)
    env.host.add_amd(MI300X)
    env.host.install_amdsmi("Named by amdsmi")
    await env.use_stand_ins(installation)
    spec = await env.offers(2)
    assert [each["model"] for each in spec["cards"]] == ["Tesla T4", "Named by amdsmi"]
    await env.has_slots(64)
    # A rate needs a sample from before the calls.
    await eventually(lambda: server.query("sum(up) == 3"))
    hard = {"limits.gpuslice.io/gpumem": "8000", "limits.gpuslice.io/gpucores": "100"}
    lent = {"gpuslice.io/guaranteed-gpumem": "1000", "gpuslice.io/guaranteed-gpucores": "10"}
    about = {"name": "gpus", "annotations": lent}
    quota = await env.add("v1", "ResourceQuota", "gpus", metadata=about, spec={"hard": hard})
    env.stack.push_async_callback(env.api.call, "DELETE", quota)
    team = {"example.com/team": "vision"}
    pod = await Workload.in_pod(env, "pod", gpumem=4000, gpucores=30, vendor="nvidia", labels=team)
    assert await pod.ask("sizes") == "4000 4000 4000 4000"
    assert [await pod.ask(f"plain {mib}") for mib in (3000, 1001)] == ["0", "2"]

    used = f'gpuslice_container_memory_used_bytes{{namespace="{env.namespace}", pod="pod"}}'
    await eventually(lambda: server.query(f"{used} == 3000 * 2^20"))
    dashboard = json.loads(rendered["ConfigMap", "gpuslice-dashboard"]["data"]["gpuslice.json"])
    values = {"$__rate_interval": "1m", "$pod": ".*"}

    def filled(query):
        return re.sub(r"\$\w+", lambda name: values[name[0]], query)

    for variable in dashboard["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        (values[f"${variable['name']}"],) = await server.get(
            f"label/{label}/values", **{"match[]": filled(series)}
        )
    queries = [
        target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", ())
    ]
    assert len(queries) > 20
    for query in queries:

        async def has_numbers(query=query):
            return any(each["value"][1] != "NaN" for each in await server.query(filled(query)))

        await eventually(has_numbers)

    async def alerts():
        return [each["labels"]["alertname"] for each in (await server.get("alerts"))["alerts"]]

    async def are_quiet():
        return not await alerts()

    await eventually(are_quiet)
    gpu.ecc_errors = 1
    assert await eventually(alerts) == ["GpusliceCardUnhealthy"]

    page = (DEPLOY.parent / "docs/reference/metrics.md").read_text()
    job = await job_of(rendered["ServiceMonitor", "gpuslice-agent"], installation)
    headers = {"Authorization": f"Bearer {job['authorization']['credentials']}"}
    for target in (await server.get("targets"))["activeTargets"]:
        async with aiohttp.request("GET", target["scrapeUrl"], headers=headers) as response:
            assert response.ok
            text = await response.text()
        await run(program("promtool"), "check", "metrics", stdin=text)
        exported = set(re.findall(r"# TYPE (gpuslice_\w+)", text))
        assert {name for name in exported if f"`{name}`" not in page} == set()

    choice = {
        "metrics": {"gpuslice_gpu_*": False, "gpuslice_gpu_healthy": True},
        "podLabels": {"team": "example.com/team"},
    }
    await env.use_stand_ins(installation, monitoring=choice)

    async def is_as_chosen():
        of_gpus = await server.query('{__name__=~"gpuslice_gpu_.*"}')
        return {each["metric"]["__name__"] for each in of_gpus} == {"gpuslice_gpu_healthy"}

    await eventually(is_as_chosen)
    assert await server.query('gpuslice_container_memory_used_bytes{team="vision"}')


async def test_the_commands_reach_the_extender_and_the_agent_through_the_api_server(
    installation, env
):
    await env.use_one_stand_in(installation)
    pod = await Workload.in_pod(env, "pod", gpumem=1000, gpumem_limit=4000)
    assert await pod.ask("plain 3000") == "0"
    viewer = await env.user("gpuslice-viewer")

    async def is_bursting():
        rows = json.loads(
            await env.gpuslice("top", "-ojson", kubeconfig=viewer, status=None) or "{}"
        )
        return [(each["usedMiB"], each["borrowing"]) for each in rows.get("items", ())] == [
            (3000, True)
        ]

    await eventually(is_bursting)
    assert "the limiter, and the watchdog" in await env.gpuslice("why", "pod", kubeconfig=viewer)
    async with relayed_page(viewer) as url, page_in_a_new_browser() as page:
        await page.goto(f"{url}?q={env.namespace}/pod")
        await expect(page.locator(".node li")).to_contain_text("bursts2.9 GiB of 1,000 MiB")
        async with aiohttp.request("GET", f"{url}fleet") as response:
            (node,) = (await response.json())["fleet"]["nodes"]
    assert node["cards"][0]["tenants"][0]["usedMiB"] == 3000

    # The standby would add a remark if it could not reach the leader.
    selector = {"labelSelector": "app.kubernetes.io/name=gpuslice-extender"}
    replicas = await list_all(env.api, paths.namespaced(NAMESPACE, "pods"), Object, selector)
    serving = [each.metadata.name for each in replicas if not each.metadata.deletion_timestamp]
    assert len(serving) == 2
    key = AccessKey(env.api)

    async def shows_the_leaders_view(name):
        address, with_pass = f"{NAMESPACE}/pods/{name}:9400", await key.issue(passes.FLEET)
        view = json.loads(await relay.fetch(env.api, address, "/fleet", None, with_pass))
        return view["remark"] == view["trouble"] == ""

    for name in serving:
        await eventually(lambda name=name: shows_the_leaders_view(name))

    await env.use_stand_ins(installation, scheduler={"replicas": 0})
    env.stack.push_async_callback(installation.install, None, "--wait")
    await installation.findings_become("webhook")
    assert (await env.answer("top"))["items"][0]["usedMiB"] == 3000
