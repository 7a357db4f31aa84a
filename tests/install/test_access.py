"""What a pod with no rights and a user of one namespace get from the installed chart."""

import base64
import json
import re

import pytest
import yaml

from gpuslice.access import passes
from gpuslice.access.key import AccessKey
from gpuslice.kube import relay
from gpuslice.objects.names import GPUMEM
from tests.chart.helm import DEPLOY
from tests.cluster.tenants import (
    DATA_ROUTES,
    RBAC,
    SECRET,
    account,
    check_she_sees_her_own,
    forged_review,
    get,
    kubeconfig_with,
    let_list_pods,
    token_of,
)
from tests.install.installation import NAMESPACE, TOLERATION, USERS_AUTHORITY, InstalledNodeEnv
from tests.node.environment import gpu_container
from tests.node.workload import Workload
from tests.prometheus import prometheus
from tests.waiting import eventually

_PORTS = {"extender": 9400, "agent": 9401}


@pytest.fixture
async def other(installation, env, tmp_path):
    """Shares a stand-in GPU with env's namespace."""
    await env.use_one_stand_in(installation)
    await (team := InstalledNodeEnv(installation.node, env.stack, tmp_path / "other")).open()
    env.stack.push_async_callback(team.clear)
    for each, name in ((env, "ours"), (team, SECRET)):
        hard = {"hard": {f"limits.{GPUMEM}": "90000"}}
        quota = await each.add("v1", "ResourceQuota", name, spec=hard)
        env.stack.push_async_callback(env.api.call, "DELETE", quota)
    for number in range(2):
        await team.create(f"{SECRET}-{number}", gpumem=3000)
    for number in range(2):
        await team.report(f"{SECRET}-{number}")
    return team


async def serving(installation, service):
    pods = await installation.pods_of(service)
    return [each for each in pods if "deletionTimestamp" not in each["metadata"]]


async def test_a_pod_with_no_rights_finds_no_name_and_a_tenant_sees_her_own(
    installation, env, other, tmp_path
):
    addresses = [
        f"http://{pod['status']['podIP']}:{port}"
        for service, port in _PORTS.items()
        for pod in await serving(installation, service)
    ]
    assert len(addresses) == 3
    await a_pod_with_no_rights_gets_only_the_probes(env, addresses)
    for pod in await serving(installation, "extender"):
        port = pod["spec"]["containers"][0]["ports"][0]["containerPort"]
        url = f"https://{pod['status']['podIP']}:{port}"
        reply = await forged_review(f"{url}/pass", object={}, oldObject={"spec": {"key": "guess"}})
        assert passes.GRANTED not in reply["status"]["message"]
    await a_prometheus_that_follows_the_manual_gets_the_metrics(installation, env, tmp_path)
    await a_user_with_only_a_certificate_sees_her_own(installation, env, other)


async def a_pod_with_no_rights_gets_only_the_probes(env, addresses):
    urls = [address + route for address in addresses for route in ("/healthz", *DATA_ROUTES)]
    script = f"""
        token=$(cat /var/run/secrets/kubernetes.io/serviceaccount/token)
        for url in {" ".join(map(repr, urls))}; do
          echo "ASKED $url $(busybox wget -qO- --header "Authorization: Bearer $token" $url 2>&1)"
        done
        echo REPORT"""
    app = gpu_container() | {"command": ["sh", "-c", f"{script}; exec sleep 600"]}
    spec = {"containers": [app], "tolerations": [TOLERATION], "hostNetwork": False}
    await env.create("stranger", spec=spec | {"automountServiceAccountToken": True})

    def log():
        files = (env.node.folder / "log/pods").glob(f"{env.namespace}_stranger_*/app/0.log")
        return next((text for text in (each.read_text() for each in files) if "REPORT" in text), "")

    answers = dict(re.findall(r"ASKED (\S+) (.*)", text := await eventually(log, 180)))
    assert SECRET not in text
    assert list(answers) == urls
    for url, answer in answers.items():
        assert re.search("^ok" if url.endswith("/healthz") else "HTTP/1.1 40[14]", answer), url


async def a_prometheus_that_follows_the_manual_gets_the_metrics(installation, env, folder):
    role = {"kind": "ClusterRole", "name": "gpuslice-metrics-reader"}
    subjects = [await account(env, "prometheus")]
    await env.add(RBAC, "ClusterRoleBinding", env.namespace, roleRef=role, subjects=subjects)
    page = (DEPLOY.parent / "docs/tasks/monitoring.md").read_text()
    volume, (job,) = map(yaml.safe_load, re.findall("```yaml\n(.*?)```", page, re.S)[:2])
    audience = volume["projected"]["sources"][0]["serviceAccountToken"]["audience"]
    (folder / "token").write_text(await token_of(env, "prometheus", audience))
    job["authorization"]["credentials_file"] = folder / "token"
    job["kubernetes_sd_configs"][0] |= {
        "kubeconfig_file": installation.cluster.kubeconfig,
        "namespaces": {"names": [NAMESPACE]},
    }
    settings = {"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}
    async with prometheus(folder, installation.cluster.ports.take(), settings) as server:
        await eventually(lambda: server.query("sum(up) == 3 and count(up) == 3"))
        for series in (
            f'container_memory_share_bytes{{pod="{SECRET}-0"}}',
            "quota_memory_limit_bytes",
        ):
            await eventually(lambda series=series: server.query(f"gpuslice_{series}"))
        # Her token for the API server is not wanted on a port without TLS.
        url = (await server.get("targets"))["activeTargets"][0]["scrapeUrl"]
    status, text = await get(url, Authorization=f"Bearer {await token_of(env, 'prometheus')}")
    assert (status, "for the audience gpuslice" in text) == (401, True)


async def a_user_with_only_a_certificate_sees_her_own(installation, env, other):
    issued = USERS_AUTHORITY.issue_cert("alice.test", common_name="alice")
    credentials = {
        "client-certificate-data": base64.b64encode(issued.cert_chain_pems[0].bytes()).decode(),
        "client-key-data": base64.b64encode(issued.private_key_pem.bytes()).decode(),
    }
    kubeconfig = kubeconfig_with(env, "alice", credentials)
    await let_list_pods(env, {"kind": "User", "name": "alice"})
    mine = await Workload.in_pod(env, "mine", gpumem=4000)
    assert await mine.ask("plain 1000") == "0"
    size = (await env.inventory())["cards"][0]["memoryMiB"]
    await env.create("waits", gpumem=size)
    await env.refusal("waits")

    async def is_measured():
        return 1000 in [each["usedMiB"] for each in (await env.answer("top"))["items"]]

    await eventually(is_measured)
    await check_she_sees_her_own(env, other, kubeconfig, used_mib=1000, free_mib=size - 10000)

    # The standby passes her call on to the leader, and would add a remark if it could not.
    hers = await AccessKey(env.api).issue(env.namespace)
    for pod in await serving(installation, "extender"):
        address = f"{NAMESPACE}/pods/{pod['metadata']['name']}:9400"
        text = (await relay.fetch(env.api, address, "/fleet", None, hers)).decode()
        assert (json.loads(text)["remark"], "mine" in text, SECRET in text) == ("", True, False)
