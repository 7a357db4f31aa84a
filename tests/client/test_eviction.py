"""What each of the API server's answers to an eviction means."""

import json

import pytest
from msgspec.structs import replace

from gpuslice.kube import paths
from gpuslice.kube.client import ApiError, connect_as_user
from gpuslice.kube.eviction import Outcome, evict
from gpuslice.objects.pod import Metadata, Pod
from tests.client.test_busy_server import metric
from tests.waiting import eventually

BUDGETS = paths.namespaced("default", "poddisruptionbudgets", "/apis/policy/v1")


async def running_pod(api, name, budgets=0):
    """With no controller to judge its budgets, the server asks for another try later."""
    labels = {"app": name}
    pod = {
        "metadata": {"name": name, "labels": labels},
        "spec": {"containers": [{"name": "app", "image": "app"}]},
    }
    created = json.loads(await api.call("POST", paths.namespaced("default", "pods"), pod))
    await api.patch(paths.pod("default", name) + "/status", {"status": {"phase": "Running"}})
    for number in range(budgets):
        spec = {"minAvailable": 1, "selector": {"matchLabels": labels}}
        await api.call("POST", BUDGETS, {"metadata": {"name": f"{name}-{number}"}, "spec": spec})
    return Metadata(name, "default", created["metadata"]["uid"])


async def test_a_dry_run_leaves_the_pod_and_a_second_eviction_finds_it_gone(cluster):
    pod = await running_pod(cluster.api, "plain")
    outcomes = [
        (await evict(cluster.api, pod, dry_run=dry)).outcome for dry in (True, False, False)
    ]
    assert outcomes == [Outcome.EVICTED, Outcome.EVICTED, Outcome.GONE]


@pytest.mark.parametrize("dry_run", [False, True])
async def test_a_new_pod_with_the_same_name_stays(cluster, dry_run):
    pod = await running_pod(cluster.api, f"namesake-{int(dry_run)}")
    eviction = await evict(cluster.api, replace(pod, uid="earlier"), dry_run=dry_run)
    assert (eviction.outcome, eviction.status) == (Outcome.GONE, 409)
    assert await cluster.api.find(paths.pod("default", pod.name), Pod)


@pytest.mark.parametrize(("budgets", "status"), [(1, 429), (2, 500)])
async def test_a_budgets_refusal_goes_back_to_the_caller_at_once(cluster, budgets, status):
    pod = await running_pod(cluster.api, f"guarded-{budgets}", budgets)
    async with connect_as_user(cluster.kubeconfig, None) as (command, _):
        eviction = await evict(command, pod)
    assert (eviction.outcome, eviction.status) == (Outcome.REFUSED, status)
    assert "budget" in eviction.cause.lower()
    labels = {"subresource": "eviction", "code": str(status)}
    assert await eventually(lambda: metric(cluster.api, "apiserver_request_total", **labels)) == 1


@pytest.mark.parametrize(
    ("status", "cause", "outcome"),
    [
        (0, "no answer from the API server", Outcome.UNKNOWN),
        (500, "etcdserver: request timed out", Outcome.UNKNOWN),
        (504, "Timeout: request did not complete", Outcome.UNKNOWN),
        (409, "the object has been modified", Outcome.REFUSED),
        (404, 'poddisruptionbudgets.policy "web" not found', Outcome.REFUSED),
    ],
)
async def test_answers_that_are_hard_to_provoke(status, cause, outcome):
    class Failing:
        async def call(self, *_, **__):
            raise ApiError(status, cause)

    assert await evict(Failing(), Metadata("web", "default", "uid")) == (outcome, cause, status)
