"""Whatever looks like a GPU request and is not honoured draws a warning."""

import contextlib
import json
import re
import ssl

import aiohttp
import msgspec
import pytest

from gpuslice.kube.client import ApiError
from gpuslice_cli.explain.ignored_requests import ignored_requests_in
from gpuslice_cli.localcluster import manifests
from tests.cluster.environment import gpus
from tests.cluster.ignored_requests import (
    ASKS,
    CUSTOM_KINDS,
    QUIET,
    WARNED,
    custom,
    deployment,
    group_of,
    made,
    pod,
    quota,
    template,
)
from tests.cluster.shapes import SHAPES
from tests.waiting import eventually

DEFINITIONS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"


@pytest.fixture(scope="module", autouse=True)
async def custom_kinds(cluster):
    async with contextlib.AsyncExitStack() as stack:
        for kind in CUSTOM_KINDS:
            plural, group = f"{kind.lower()}s", group_of(kind)
            schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
            version = {"name": "v1", "served": True, "storage": True}
            spec = {
                "group": group,
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": plural},
                "versions": [version | {"schema": {"openAPIV3Schema": schema}}],
            }
            name, path = f"{plural}.{group}", f"/apis/{group}/v1/{plural}"
            await cluster.api.call("POST", DEFINITIONS, {"metadata": {"name": name}, "spec": spec})
            stack.push_async_callback(cluster.api.call, "DELETE", f"{DEFINITIONS}/{name}")
            await eventually(lambda path=path: cluster.api.find(path, dict))
        yield


@pytest.fixture
async def warnings_for(env):
    """What the API server says of a dry run, without its own words around each warning."""
    user = msgspec.yaml.decode(env.cluster.kubeconfig.read_bytes())["users"][0]["user"]
    trust = ssl.create_default_context(cafile=env.cluster.plane.certificate)
    headers = {"Authorization": f"Bearer {user['token']}"}

    async def ask(content):
        path = manifests.collection_of(content, env.namespace * (content["kind"] != "Namespace"))
        async with session.post(f"{path}?dryRun=All", json=content, ssl=trust) as response:
            assert response.ok, await response.text()
            texts = (json.loads(each[6:]) for each in response.headers.getall("Warning", ()))
        return [re.sub("^Validation failed for .*?': ", "", t) for t in texts if "gpu" in t]

    async with aiohttp.ClientSession(env.cluster.plane.api_url, headers=headers) as session:
        yield ask


async def test_each_ignored_request_draws_one_warning_with_the_right_spelling(warnings_for):
    found = [(words, await warnings_for(content)) for content, words in WARNED]
    assert [(w, said) for w, said in found if len(said) != 1 or w not in said[0]] == []


async def test_what_is_right_or_is_for_another_tool_draws_none(warnings_for):
    assert [said for content in QUIET if (said := await warnings_for(content))] == []


async def test_an_idle_timeout_belongs_on_a_pod_or_a_namespace(warnings_for):
    marks = {"gpuslice.io/idle-timeout": "2h"}
    both = {"annotations": marks, "labels": marks}
    for content, count in (
        (made("v1", "Namespace", {}, both), 0),
        (pod(ASKS["annotations"] | marks, labels=marks), 0),
        (deployment(ASKS["annotations"] | marks, labels=marks), 0),
        (deployment(about={"annotations": marks}), 1),
    ):
        said = await warnings_for(content)
        assert (len(said), said) == (count, ignored_requests_in(content))


async def test_the_commands_find_the_same_as_the_api_server(warnings_for):
    for content in (*(each for each, _ in WARNED), *QUIET):
        if "hami.io/webhook" not in content["metadata"].get("labels", ()):
            assert ignored_requests_in(content) == await warnings_for(content), content


async def test_doctor_names_each_object_and_finds_nothing_in_jupyterhub_s_pod(env, kubectl):
    async def findings():
        items = (await env.answer("doctor", status=None))["findings"]
        return {(each["check"], subject) for each in items for subject in each["subjects"]}

    await env.add_nodes(a=gpus())
    await env.submit(SHAPES["JupyterHub"].pod)
    await env.bound("p")
    assert await findings() == set()

    idle = deployment(about=ASKS)
    idle["spec"]["replicas"] = 0
    job, slip = custom("PyTorchJob", template(), ASKS), quota("limits.gpuslice.io/gpumemory")
    for content in (idle, job, slip):
        await kubectl("apply", "-f-", stdin=content)
    uid, _ = await kubectl("get", "pytorchjob/x", "-ojsonpath={.metadata.uid}")
    owner = {"apiVersion": "example.com/v1", "kind": "PyTorchJob", "name": "x", "uid": uid}
    worker = pod({"gpu_fraction": "0.5"})
    worker["metadata"]["ownerReferences"] = [owner | {"controller": True}]
    await env.submit(worker)
    assert await findings() == {
        ("unread-request", f"{kind}/{env.namespace}/x")
        for kind in ("deployment", "pytorchjob", "resourcequota", "pod")
    }
    for content in (idle, job, slip):
        await kubectl("delete", "-f-", stdin=content)


async def test_fit_gives_them_too(env):
    content = json.dumps(deployment({"gpu_fraction": "0.5"}))
    (warning,) = (await env.answer("fit", "-f-", stdin=content))["warnings"]
    assert warning.startswith("deployment/x: gpuslice does not read the annotation gpu_fraction")


async def test_kubectl_shows_them_at_once_with_the_extender_down(env, kubectl):
    await env.stop_extender()
    slips = deployment({"gpu_fraction": "0.5"}, labels={"gpumem": "4000"}, about=ASKS)
    slips["spec"]["replicas"] = 0
    _, said = await kubectl("apply", "-f-", stdin=slips)
    assert [w for w in ("on a Deployment", "label gpumem", "gpu_fraction") if w not in said] == []
    slips["spec"]["template"]["metadata"]["annotations"] = {"gpu_memory": "4000"}
    assert "gpu_memory" in (await kubectl("apply", "-f-", stdin=slips))[1]
    await kubectl("delete", "-f-", stdin=slips)
    await env.submit(pod({"gpu_fraction": "0.5"}))
    with pytest.raises(ApiError, match="failed calling webhook"):
        await env.submit(pod(ASKS["annotations"]))
