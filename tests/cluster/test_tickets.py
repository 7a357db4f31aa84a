"""Which pods get a ticket, and that it serves nobody else. tests/node has the kubelet's side."""

import pytest
from msgspec.structs import replace

from gpuslice.kube import paths
from gpuslice.kube.client import ApiError
from tests.builders import container, manifest, on_claim
from tests.cluster.environment import gpus, shares
from tests.waiting import eventually

OWNED = [{"apiVersion": "v1", "kind": "Node", "name": "a", "uid": "1", "controller": True}]
HOOK = {
    "metadata": {
        "name": "gpuslice-uninstall",
        "labels": {"app.kubernetes.io/name": "gpuslice-uninstall"},
    }
}


def ticket_of(pod):
    claims = {each["name"]: each for each in pod["spec"].get("resourceClaims", ())}
    ticket = claims.get("gpuslice-ticket", {}).get("resourceClaimName")
    limits = pod["spec"]["containers"][0]["resources"]["limits"]
    markers = limits.keys() & {"gpuslice.io/share", "gpuslice.io/steered"}
    assert markers == {"gpuslice.io/steered" if ticket else "gpuslice.io/share"}
    assert (pod["spec"]["schedulerName"] == "gpuslice-tickets") == bool(ticket)
    return ticket


async def would_get_one(env, pod=None, **metadata):
    pod = pod or manifest(gpumem=1000)
    admitted = await env.submit(pod | {"metadata": pod["metadata"] | metadata}, dryRun="All")
    return bool(ticket_of(admitted))


async def test_a_bare_pod_is_bound_with_a_ticket_that_goes_when_it_does(env):
    await env.add_nodes(tickets=True, a=gpus())
    spec = {"containers": [container(), container("plain")], "initContainers": [container("first")]}
    pod = await env.run("pod", {"gpuslice.io/gpumem.first": 500}, gpumem=4000, spec=spec)
    assert shares(pod) == {"first": [500], "app": [4000]}
    claim = await env.api.get(paths.named(env.claims, ticket_of(pod)), dict)
    assert [each["uid"] for each in claim["status"]["reservedFor"]] == [pod["metadata"]["uid"]]
    results = claim["status"]["allocation"]["devices"]["results"]
    assert [each["request"] for each in results] == ["first", "app"]
    assert not await env.events("pod", "FailedScheduling")
    assert await env.metric("gpu_memory_allocated_bytes") == 4000 << 20

    hooks = paths.namespaced("gpuslice-system", "configmaps")

    async def may_uninstall():
        try:
            return await env.api.call("POST", hooks, HOOK, query={"dryRun": "All"})
        except ApiError as error:
            may_uninstall.refusal = str(error)

    async def is_refused():
        return not await may_uninstall()

    await eventually(is_refused)
    assert "1 pod with a ticket" in may_uninstall.refusal
    await env.delete("pod")
    await eventually(may_uninstall)

    async def no_claim_is_left():
        return not (await env.api.get(env.claims, dict))["items"]

    await eventually(no_claim_is_left)


async def test_other_pods_keep_the_device_plugin(env):
    await env.add_nodes(tickets=True, a=gpus())
    assert await would_get_one(env)
    assert not await would_get_one(env, ownerReferences=OWNED)
    assert not await would_get_one(env, labels={"kueue.x-k8s.io/queue-name": "team"})
    slot = {"gpuslice.io/share": 1}
    assert not await would_get_one(env, manifest(gpumem=1000, limits=slot))
    assert not await would_get_one(env, manifest(gpumem=1000, spec={"schedulerName": "theirs"}))
    beside = on_claim("network")
    beside["containers"][0]["resources"]["limits"] = slot
    assert not await would_get_one(env, manifest(gpumem=1000, spec=beside))

    await env.quota("few", {"count/resourceclaims.resource.k8s.io": 9, "gpuslice.io/gpus": 9})
    assert not await would_get_one(env)


async def test_no_ticket_is_given_where_a_dry_run_is_refused(env):
    await env.add_nodes(tickets=True, a=gpus())
    rule = {"apiGroups": ["resource.k8s.io"], "apiVersions": ["*"], "operations": ["UPDATE"]}
    refusing = {
        "matchConstraints": {"resourceRules": [rule | {"resources": ["resourceclaims/status"]}]},
        "validations": [{"expression": "false"}],
    }
    binding = {"policyName": "no-claims", "validationActions": ["Deny"]}
    for plural, spec in (("policies", refusing), ("policybindings", binding)):
        path = f"/apis/admissionregistration.k8s.io/v1/validatingadmission{plural}"
        await env.api.call("POST", path, {"metadata": {"name": "no-claims"}, "spec": spec})
        env.stack.push_async_callback(env.api.call, "DELETE", f"{path}/no-claims")
    await env.claim("any")

    async def is_in_force():
        try:
            await env.api.patch(f"{env.claims}/any/status", {"status": {"reservedFor": []}})
        except ApiError as error:
            return "no-claims" in str(error)

    await eventually(is_in_force)
    assert not ticket_of(await env.run("pod", gpumem=1000))

    async def is_lifted():
        return not await is_in_force()

    await env.api.patch(f"{path}/no-claims", {"spec": {"validationActions": ["Audit"]}})
    await eventually(is_lifted)


async def test_a_node_that_takes_no_tickets_ends_them_and_gets_no_pod_that_has_one(env):
    await env.add_nodes(tickets=True, a=gpus())
    gated = await env.create("early", gpumem=1000, spec={"schedulingGates": [{"name": "test"}]})
    assert ticket_of(gated)
    inventory = env.publisher.wanted["a"]
    env.publisher.publish("a", replace(inventory, tickets=False))

    async def they_have_ended():
        return not await would_get_one(env)

    await eventually(they_have_ended)
    await env.api.patch(paths.named(env.pods, "early"), {"spec": {"schedulingGates": None}})
    await env.refusal("early", "takes no pod with a ticket claim")


async def test_no_pod_can_use_the_ticket_of_another(env):
    await env.add_nodes(tickets=True, a=gpus())
    owner = await env.run("owner", gpumem=4000)
    ticket = ticket_of(owner)
    with pytest.raises(ApiError, match="serves only the pod"):
        await env.create("by-name", spec=on_claim(ticket))

    spec = {key: value for key, value in owner["spec"].items() if key != "nodeName"}
    about = {"name": "copy", "annotations": owner["metadata"]["annotations"]}
    unseen = {"name": "unseen", "labels": {"hami.io/webhook": "ignore"}}
    with pytest.raises(ApiError, match="serves only the pod"):
        await env.submit({"metadata": unseen, "spec": spec})
    await env.submit({"metadata": about, "spec": spec})
    copy = await env.bound("copy")
    assert (shares(copy), ticket_of(copy) in (None, ticket)) == ({"app": [4000]}, False)
    assert not await would_get_one(
        env, {"metadata": about, "spec": spec}, name="adopted", ownerReferences=OWNED
    )

    # Where the webhook is not asked, the pod is stored. Its scheduler then cannot let it in.
    opt_out = {"metadata": {"labels": {"hami.io/webhook": "ignore"}}}
    await env.api.patch(paths.named(paths.NAMESPACES, env.namespace), opt_out)
    app = container() | {"resources": {"claims": [{"name": "gpuslice-ticket"}]}}
    thief = manifest("thief", spec={"resourceClaims": spec["resourceClaims"], "containers": [app]})

    async def is_unseen():
        return "resourceClaims" in (await env.submit(thief, dryRun="All"))["spec"]

    await eventually(is_unseen)
    await env.submit(thief)

    async def is_kept_out():
        events = await env.events("thief", "FailedScheduling")
        return any("serves only the pod" in each["message"] for each in events)

    await eventually(is_kept_out)
    assert "nodeName" not in (await env.get("thief"))["spec"]


async def test_no_member_is_bound_while_the_ticket_of_one_cannot_be_made(env):
    await env.add_nodes(tickets=True, a=gpus())
    first = await env.create("member-0", gpumem=1000, gang="job", gang_size=2)
    await env.claim(ticket_of(first))
    await env.create("member-1", gpumem=1000, gang="job", gang_size=2)

    async def has_failed():
        return "is not this pod's ticket" in str(await env.events("member-0", "FailedScheduling"))

    await eventually(has_failed)
    assert await env.allocated() == {}
    await env.api.call("DELETE", paths.named(env.claims, ticket_of(first)))
    await env.settled(bound=2, waiting=0)


async def test_a_gang_with_tickets_preempts_is_explained_and_resizes(env):
    await env.add_nodes(tickets=True, a=gpus(2))
    for name in ("low-0", "low-1"):
        await env.running(name, gpumem=20000)
    await env.create("waiting", gpumem=5000)
    await env.refusal("waiting", "no GPU has 5000 MiB of memory free")
    assert "4000" in await env.gpuslice("why", "waiting", "-n", env.namespace)
    await env.delete("waiting")
    urgent = await env.priority(100)
    for name in ("member-0", "member-1"):
        await env.create(name, gpumem=20000, gang="job", gang_size=2, spec=urgent)
    for name in ("member-0", "member-1"):
        assert ticket_of(await env.bound(name))
    larger = {"metadata": {"annotations": {"gpuslice.io/gpumem": "22000"}}}
    await env.api.patch(paths.named(env.pods, "member-0"), larger)
    await env.metric_reaches(42000 << 20, "gpu_memory_allocated_bytes")
