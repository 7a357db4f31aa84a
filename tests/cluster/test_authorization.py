"""Who may do what."""

import json
import ssl
from collections import defaultdict

import aiohttp
import pytest
import trustme

from gpuslice.kube import paths
from gpuslice.kube.client import ApiError, connect
from gpuslice.kube.eviction import Outcome, evict
from gpuslice.objects import names
from gpuslice.objects.pod import Metadata
from tests.cluster.environment import gpus
from tests.waiting import eventually

# By namespace. The first has everything that is not tied to one.
RIGHTS = {
    "gpuslice-extender": {
        "default": {
            "pods": "delete get list watch",
            "pods/binding": "create",
            "pods/status": "patch",
            "pods/eviction": "create",
            "events": "create",
            "gpunodes": "list watch",
            "resourcequotas": "list watch",
            "limitranges": "list watch",
            "persistentvolumes": "list watch",
            "persistentvolumeclaims": "list watch",
            "storageclasses": "list watch",
            "poddisruptionbudgets": "list watch",
            "priorityclasses": "list watch",
            "podgroups": "get list watch",
            "jobs": "get",
            "namespaces": "list watch",
            "nodes": "get list watch",
            "resourceclaims": "create get list watch",
            "resourceclaims/status": "patch",
            "resourceclaims/binding": "patch",
            "resourceclaimtemplates": "get",
            "deviceclasses": "get list watch",
            "tokenreviews": "create",
            "subjectaccessreviews": "create",
            "gpuaccesskeys": "create",
            "gpuaccesskeys gpuslice": "get update",
            "mutatingwebhookconfigurations gpuslice": "get patch",
            "mutatingwebhookconfigurations zzzzzz-gpuslice": "create get patch",
        },
        "gpuslice-system": {
            "secrets gpuslice-webhook gpuslice-metrics": "get patch",
            "servicemonitors gpuslice-agent gpuslice-extender": "patch",
            "services/proxy gpuslice-extender:metrics": "get",
            "configmaps gpuslice-moves": "get list patch watch",
            "configmaps gpuslice-history": "get patch",
            "leases": "create",
            "pods": "create delete get list watch",
            "pods/proxy": "get",
            "leases gpuslice-extender": "get patch",
        },
        "kube-system": {"leases kube-scheduler": "get"},
    },
    "gpuslice-agent": {
        "default": {
            "nodes": "get list watch",
            # An admission policy keeps both writes to the spare pods of its own node.
            "pods": "delete list watch",
            "pods/status": "patch",
            "pods/eviction": "create",
            "events": "create",
            "gpunodes": "create get list patch watch",
            "namespaces": "get list watch",
            "poddisruptionbudgets": "list",
            "resourceclaims": "get",
            "resourceslices": "create delete list patch watch",
            "tokenreviews": "create",
            "subjectaccessreviews": "create",
            "gpuaccesskeys gpuslice": "get update",
            "mutatingwebhookconfigurations gpuslice": "get",
        },
        "gpuslice-system": {"pods/proxy": "get", "services/proxy gpuslice-extender:metrics": "get"},
    },
}


@pytest.mark.parametrize("account", RIGHTS)
async def test_each_account_has_these_rights_and_no_others(cluster, account):
    reviews = "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews"
    async with connect(await cluster.kubeconfig_of(account)) as api:
        for namespace, own in RIGHTS[account].items():
            reply = await api.call("POST", reviews, {"spec": {"namespace": namespace}})
            verbs = defaultdict(set)
            for rule in json.loads(reply)["status"]["resourceRules"]:
                for resource in rule["resources"]:
                    verbs[" ".join([resource, *rule.get("resourceNames", ())])] |= {*rule["verbs"]}
            rights = {k: " ".join(sorted(v)) for k, v in verbs.items() if "selfsubject" not in k}
            assert rights == RIGHTS[account]["default"] | own


async def agent_of(env, node):
    kubeconfig = await env.cluster.kubeconfig_of("gpuslice-agent", node)
    return await env.stack.enter_async_context(connect(kubeconfig))


async def test_the_extender_may_mark_a_nomination_but_not_allocate_through_the_status(env):
    await env.create("waiting", spec={"schedulerName": "nobody"})
    kubeconfig = await env.cluster.kubeconfig_of("gpuslice-extender")
    extender = await env.stack.enter_async_context(connect(kubeconfig))
    status = f"{env.pods}/waiting/status"
    await extender.patch(status, {"metadata": {"annotations": {names.NOMINATED: "a"}}})
    for mark in ("a", "b"):
        annotations = {names.NOMINATED: mark, names.ALLOCATION: "{}"}
        with pytest.raises(ApiError, match="cannot be set, changed or removed"):
            await extender.patch(status, {"metadata": {"annotations": annotations}})


async def test_an_agent_writes_only_its_own_gpunode(env):
    await env.add_nodes(a=gpus(), b=gpus())
    change = {"status": {"gpus": 9}}
    agent, of_no_node = await agent_of(env, "a"), await agent_of(env, "")
    await agent.patch(paths.named(paths.GPU_NODES, "a"), change)
    new = await env.api.get(paths.named(paths.GPU_NODES, "a"), dict) | {"metadata": {"name": "c"}}
    for write in (
        agent.patch(paths.named(paths.GPU_NODES, "b"), change),
        agent.call("POST", paths.GPU_NODES, new),
        of_no_node.patch(paths.named(paths.GPU_NODES, "a"), change),
    ):
        with pytest.raises(ApiError, match="may write only the GPUNode of the node"):
            await write


async def test_an_agent_evicts_only_its_own_nodes_pods(env):
    async def on(node):
        spec = {"nodeSelector": {"kubernetes.io/hostname": node}}
        pod = await env.run(f"on-{node}", gpumem=4000, spec=spec, finalizer=True)
        return Metadata(f"on-{node}", env.namespace, pod["metadata"]["uid"])

    await env.add_nodes(a=gpus(), b=gpus())
    own, other = await on("a"), await on("b")
    agent = await agent_of(env, "a")
    assert "may evict only the pods of its own node" in (await evict(agent, other)).cause
    assert (await evict(agent, own)).outcome is Outcome.EVICTED
    leaving = [pod for pod in await env.all() if "deletionTimestamp" in pod["metadata"]]
    assert [pod["metadata"]["name"] for pod in leaving] == ["on-a"]


async def test_an_agent_evicts_the_rest_of_its_own_pods_gangs(env):
    await env.add_nodes(a=gpus(), b=gpus(), c=gpus())
    for node in "ab":
        spec = {"nodeSelector": {"kubernetes.io/hostname": node}}
        await env.create(node, gpumem=4000, gang="pair", gang_size=2, spec=spec)
    await env.bound("a")
    member = Metadata("b", env.namespace, (await env.bound("b"))["metadata"]["uid"])
    stranger, mate = await agent_of(env, "c"), await agent_of(env, "a")

    async def is_allowed():
        return (await evict(mate, member, dry_run=True)).is_done

    await eventually(is_allowed)
    assert (await evict(stranger, member)).outcome is Outcome.REFUSED
    assert (await evict(mate, member)).outcome is Outcome.EVICTED


async def test_with_certificates_only_the_scheduler_calls_the_verbs(env, tmp_path):
    authority, stranger = trustme.CA(), trustme.CA()
    url = env.cluster.extender_url.replace("http:", "https:")
    files = {name: tmp_path / f"{name}.pem" for name in ("authority", "server", "scheduler")}
    authority.cert_pem.write_to_path(files["authority"])
    for name, issued in (
        ("server", authority.issue_cert("127.0.0.1")),
        ("scheduler", authority.issue_cert("127.0.0.1", common_name="system:kube-scheduler")),
    ):
        issued.private_key_and_cert_chain_pem.write_to_path(files[name])
    await env.restart_extender(
        f"--tls-cert={files['server']}",
        f"--tls-key={files['server']}",
        f"--client-ca={files['authority']}",
    )
    config = json.loads((env.cluster.folder / "scheduler-config.json").read_text())
    own = {
        "caFile": files["authority"],
        "certFile": files["scheduler"],
        "keyFile": files["scheduler"],
    }
    config["extenders"][0] |= {"urlPrefix": url, "enableHTTPS": True, "tlsConfig": own}
    (tmp_path / "config").write_text(json.dumps(config, default=str))
    scheduler = env.cluster.processes["kube-scheduler"]
    scheduler.kill()
    scheduler.start(f"--config={tmp_path / 'config'}")
    env.stack.callback(scheduler.start)
    env.stack.callback(scheduler.kill)
    await env.add_nodes(a=gpus())
    await env.run("p", gpumem=4000)

    async def call_as(issued):
        tls = ssl.create_default_context(cafile=files["authority"])
        if issued:
            issued.configure_cert(tls)
        async with (
            aiohttp.ClientSession() as session,
            session.post(f"{url}/bind", ssl=tls) as reply,
        ):
            return reply.status

    assert await call_as(authority.issue_cert("127.0.0.1", common_name="system:node:a")) == 403
    for issued in (None, stranger.issue_cert("127.0.0.1", common_name="system:kube-scheduler")):
        with pytest.raises(aiohttp.ClientError):
            await call_as(issued)


async def test_the_open_ports_do_not_serve_the_verbs(cluster):
    async with aiohttp.ClientSession() as session:
        for base in (cluster.metrics_url.removesuffix("/metrics"), cluster.webhook_url):
            for verb in ("filter", "prioritize", "bind", "preempt"):
                async with session.post(f"{base}/{verb}", ssl=False) as reply:
                    assert reply.status == 404
