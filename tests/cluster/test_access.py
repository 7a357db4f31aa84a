"""Who may read what, with --no-open-metrics."""

import asyncio
import base64
import re

import pytest

from gpuslice.access import passes
from gpuslice.access.key import AccessKey, manifest
from gpuslice.kube import paths
from gpuslice.kube.client import ApiError, connect
from gpuslice.objects.names import GPUMEM
from gpuslice_cli.fleet.extender import Extender
from gpuslice_cli.localcluster import manifests
from nodeagent.simulation.usage import HOLDS
from tests import builders
from tests.cluster.environment import gpus
from tests.cluster.pages import needs_chromium
from tests.cluster.teams import new_team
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
from tests.waiting import eventually

OURS = "gpuslice-system"


@pytest.fixture
async def other(env):
    """Shares a GPU with env's namespace."""
    team = await new_team(env)
    await env.add_nodes(a=gpus())
    for each, name in ((env, "ours"), (team, SECRET)):
        await each.quota(name, {f"limits.{GPUMEM}": "90000"})
    await env.running("mine", {HOLDS: 1000}, gpumem=4000)
    for number in range(2):
        await team.running(f"{SECRET}-{number}", gpumem=3000)
    for each, name in ((env, "waits"), (team, f"{SECRET}-waits")):
        await each.create(name, gpumem=20000)
        await each.refusal(name)
    await env.restart_extender("--no-open-metrics")
    return team


async def user(env, name, *, may_list_pods):
    subject = await account(env, name)
    if may_list_pods:
        await let_list_pods(env, subject)
    return kubeconfig_with(env, name, {"token": await token_of(env, name)})


async def api_of(env, kubeconfig):
    return await env.stack.enter_async_context(connect(kubeconfig))


async def metrics_pass(env):
    path = paths.named(paths.namespaced(OURS, "secrets"), "gpuslice-metrics")
    return base64.b64decode((await env.api.get(path, dict))["data"]["token"]).decode()


async def reviews_so_far(env):
    text = (await env.api.call("GET", "/metrics")).decode()
    lines = re.findall(r'^apiserver_request_total\{.*"tokenreviews".*\} (\d+)$', text, re.M)
    return sum(map(int, lines))


@needs_chromium
async def test_the_right_to_list_pods_is_enough_to_see_ones_own(env, other):
    kubeconfig = await user(env, "tenant", may_list_pods=True)
    await check_she_sees_her_own(env, other, kubeconfig, used_mib=1000, free_mib=14000)


async def test_that_right_is_enough_for_claims_too(env):
    team = await new_team(env)
    await env.add_nodes("dra", a=gpus())
    for each, name in ((team, SECRET), (env, "mine")):
        await each.claim(name, memory="10000Mi")
        await each.running(name, {HOLDS: 1000}, spec=builders.on_claim(name))
    await env.claim("large", memory="10000Mi")
    for name, claim in (("waits", "large"), ("orphan", "lost")):
        await env.create(name, spec=builders.on_claim(claim))
    await env.refusal("waits")
    kubeconfig = await user(env, "tenant", may_list_pods=True)
    for command in (["pods"], ["top"], *(["why", name] for name in ("mine", "waits", "orphan"))):
        assert await env.answer(*command, kubeconfig=kubeconfig) == await env.answer(*command)


async def test_a_tenants_pass_opens_nothing_of_the_others(env, other):
    extender = Extender(
        await api_of(env, await user(env, "she", may_list_pods=True)), env.namespace
    )
    for route, query, hers in (
        ("/overview", {}, "mine"),
        ("/usage", {"nodes": "a"}, "mine"),
        ("/fleet", {}, "mine"),
        ("/teams", {"namespace": other.namespace}, env.namespace),
        ("/queue", {"namespace": other.namespace}, "waits"),
    ):
        text = (await extender.ask(route, query)).decode()
        assert (hers in text, SECRET in text, other.namespace in text) == (True, False, False)
    own = paths.namespaced(env.namespace, "resourcequotas")
    assert b'"ours"' in await extender.ask("/objects", {"path": own})
    for path in (
        paths.namespaced(other.namespace, "resourcequotas"),
        paths.namespaced(env.namespace, "secrets"),
        paths.QUOTAS,
        paths.claim(env.namespace, "x") + f"/../../../{other.namespace}/resourceclaims",
    ):
        with pytest.raises(ApiError, match="your pass is not for that"):
            await extender.ask("/objects", {"path": path})
    with pytest.raises(ApiError, match="need a bearer token"):
        await extender.ask("/metrics")


async def test_a_stranger_gets_only_the_probes(env, other):
    stranger = await api_of(env, await user(env, "stranger", may_list_pods=False))
    key, page = AccessKey(env.api), env.cluster.page_url
    agent = f"{env.publisher.wanted['a'].agent}/usage?node=a"
    urls = [*(page + route for route in DATA_ROUTES), f"{env.cluster.extender_url}/metrics", agent]
    stored = await env.api.get(paths.ACCESS_KEY, dict)
    expired = passes.issue(stored["spec"]["key"], passes.FLEET, expires=1)
    for text in ("", passes.issue("guess", passes.FLEET), expired, "é,,,", ",,,"):
        replies = await asyncio.gather(
            *(get(url, Gpuslice_Pass=text, Authorization=f"Bearer {text}") for url in urls)
        )
        assert {status for status, _ in replies} == {401}
    assert [(await get(page + probe))[0] for probe in ("/healthz", "/readyz")] == [200, 200]

    # Each pass opens its own door only.
    for scope, opened in ((passes.USAGE, agent), (passes.METRICS, f"{page}/metrics")):
        text = await key.issue(scope)
        for url in (agent, f"{page}/metrics", f"{page}/fleet"):
            _, reply = await get(url, Gpuslice_Pass=text, Authorization=f"Bearer {text}")
            assert (SECRET in reply) == (url == opened)

    with pytest.raises(ApiError, match="you may not list the pods"):
        await Extender(stranger, other.namespace).ask("/fleet")
    about = {"name": "gpuslice", "resourceVersion": stored["metadata"]["resourceVersion"]}
    for spec in ({"spec": {"key": "hers"}}, {"spec": {}}, {}):
        update = {name: stored[name] for name in ("apiVersion", "kind")} | {"metadata": about}
        for query in ({}, {"dryRun": "All"}):
            with pytest.raises(ApiError, match="is invalid") as refusal:
                await stranger.call("PUT", paths.ACCESS_KEY, update | spec, query=query)
            assert key.value not in str(refusal.value)
    assert await env.api.get(paths.ACCESS_KEY, dict) == stored


async def test_the_pass_in_the_audit_log_is_of_no_use_without_its_secret(env, other):
    asked = manifest({passes.HOLDER: passes.holder_of("secret")})
    with pytest.raises(ApiError) as answer:
        await env.api.call("PUT", paths.ACCESS_KEY, asked, query={"dryRun": "All"})
    logged, url = str(answer.value).rpartition(passes.GRANTED)[2], f"{env.cluster.page_url}/fleet"
    assert (await get(url, Gpuslice_Pass=logged))[0] == 401
    assert SECRET in (await get(url, Gpuslice_Pass=f"{logged}secret"))[1]


async def test_a_forged_review_gets_no_pass_and_no_name(env, other):
    url = env.cluster.webhook_url
    for guess in ("", "0" * 64):
        reply = await forged_review(f"{url}/pass", object={}, oldObject={"spec": {"key": guess}})
        assert passes.GRANTED not in reply["status"]["message"]

    existing, missing = [
        await forged_review(f"{url}/evict", namespace=other.namespace, name=name, object={})
        for name in (f"{SECRET}-0", "no-such-pod")
    ]
    assert existing == missing

    bound = {"type": "Container", "max": {GPUMEM: "2000"}}
    await other.add("v1", "LimitRange", SECRET, spec={"limits": [bound]})

    async def refusal():
        pod = builders.manifest(gpumem=99000)
        reply = await forged_review(f"{url}/admit", namespace=other.namespace, object=pod)
        return reply.get("status", {}).get("message")

    assert SECRET not in await eventually(refusal)


async def test_reviews_that_name_many_claims_hold_up_only_their_own_namespace(env):
    claims = [{"name": f"c{n}", "resourceClaimName": f"c{n}"} for n in range(64)]
    pod, url = (
        builders.manifest(spec={"resourceClaims": claims}),
        f"{env.cluster.webhook_url}/admit",
    )
    namespaces = [*["greedy"] * 40, env.namespace]
    *greedy, another = await asyncio.gather(
        *(forged_review(url, namespace=namespace, object=pod) for namespace in namespaces)
    )
    assert 0 < sum("too many such reviews" not in str(reply) for reply in greedy) < 30
    assert "uid" in another


async def test_the_metrics_take_a_token_with_the_right_and_few_others_are_reviewed(env, other):
    url, binding = f"{env.cluster.page_url}/metrics", f"{env.namespace}-metrics"
    reader, _ = [await account(env, name) for name in ("prometheus", "stranger")]
    role = {"kind": "ClusterRole", "name": "gpuslice-metrics-reader"}
    await env.add(RBAC, "ClusterRoleBinding", binding, roleRef=role, subjects=[reader])
    token = await token_of(env, "prometheus", "gpuslice")

    async def status_with(token):
        status, text = await get(url, Authorization=f"Bearer {token}")
        assert (SECRET in text) == (status == 200)
        return status

    assert await status_with(token) == 200
    # Only over loopback.
    assert await status_with(await token_of(env, "prometheus")) == 200
    assert await status_with(await token_of(env, "prometheus", "another-service")) == 401
    assert await status_with(await token_of(env, "stranger", "gpuslice")) == 403

    before = await reviews_so_far(env)
    statuses = await asyncio.gather(*(status_with(f"guess-{n}") for n in range(300)))
    assert set(statuses) == {401, 429}
    assert 0 < await reviews_so_far(env) - before < 30
    assert [await status_with(each) for each in (token, await metrics_pass(env))] == [200, 200]


async def test_a_deleted_key_is_replaced_and_the_service_monitors_are_told(env, other):
    (definition,) = manifests.load(manifests.DEPLOY / "base/crd.yaml")
    names = {"kind": "ServiceMonitor", "plural": "servicemonitors"}
    version = definition["spec"]["versions"][0] | {"name": "v1"}
    definition["spec"] |= {"group": "monitoring.coreos.com", "scope": "Namespaced", "names": names}
    definition["spec"]["versions"] = [version]
    definition["metadata"]["name"] = "servicemonitors.monitoring.coreos.com"
    await manifests.create(env.api, [definition])
    stored = paths.named(manifests.collection_of(definition), definition["metadata"]["name"])
    env.stack.push_async_callback(env.api.call, "DELETE", stored)
    about = {"name": "gpuslice-extender", "namespace": OURS}
    monitor = {
        "apiVersion": "monitoring.coreos.com/v1",
        "kind": "ServiceMonitor",
        "metadata": about,
    }
    await eventually(lambda: env.api.find(manifests.collection_of(monitor), dict))
    await manifests.create(env.api, [monitor])

    old = await metrics_pass(env)
    await env.api.call("DELETE", paths.ACCESS_KEY)

    async def is_told():
        path = paths.named(manifests.collection_of(monitor), about["name"])
        is_new = await metrics_pass(env) != old
        return is_new and (await env.api.get(path, dict))["metadata"].get("annotations")

    await eventually(is_told)
    url = f"{env.cluster.page_url}/metrics"
    for token, status in ((old, 401), (await metrics_pass(env), 200)):
        assert (await get(url, Authorization=f"Bearer {token}"))[0] == status


async def test_without_an_extender_use_is_still_read_and_namespaces_are_still_deleted(env, other):
    await env.stop_extender()
    assert [each["usedMiB"] for each in (await env.answer("top"))["items"]] == [1000]
    path = paths.named(paths.NAMESPACES, (await new_team(env)).namespace)
    await env.api.call("DELETE", path)

    async def is_gone():
        return not await env.api.find(path, dict)

    await eventually(is_gone)
