"""The members of a gang reach the webhook, however they are marked."""

import json

import pytest

from gpuslice.kube.client import ApiError
from gpuslice.objects import names
from gpuslice.requests.gangs import KUEUE_COUNT, KUEUE_GROUP
from gpuslice.requests.pod_groups import COSCHEDULING_LABEL
from tests.builders import manifest, on_claim

HELD = {"schedulingGates": [{"name": "example.com/held"}]}


@pytest.mark.parametrize(
    "marks",
    [
        {"gang": "a", "gang_size": 2},
        {"annotations": {KUEUE_COUNT: 2}, "labels": {KUEUE_GROUP: "a"}},
        {"annotations": {KUEUE_COUNT: 2, KUEUE_GROUP: "a"}},
        {"labels": {COSCHEDULING_LABEL: "a"}},
    ],
    ids=str,
)
async def test_a_member_with_no_gpu_and_no_requests_is_steered(env, marks):
    spec = (await env.create("p", **marks))["spec"]
    assert spec["schedulerName"] == "gpuslice"
    assert spec["containers"][0]["resources"]["limits"] == {names.STEERED: "0"}


async def test_the_controller_names_the_gang_and_another_owner_does_not(env):
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": "train", "uid": "3f9a01bc-0000"}
    pod = manifest(gang_size=2, gpumem=4000)
    pod["metadata"]["ownerReferences"] = [owner]
    with pytest.raises(ApiError, match="has no controller"):
        await env.submit(pod)
    owner["controller"] = True
    stored = json.loads(await env.admits(pod))
    assert stored["metadata"]["annotations"][names.GANG] == "job-train-3f9a01bc"


async def test_a_member_on_a_gpu_claim_is_refused(env):
    await env.claim("c")
    with pytest.raises(ApiError, match="with a ResourceClaim wait for the rest of its gang"):
        await env.create("p", gang="a", gang_size=2, spec=on_claim("c"))


async def test_an_edit_draws_a_warning_only_if_it_spoils_the_gang(env, kubectl):
    async def warning(annotation):
        return (await kubectl("annotate", "--overwrite", "pod/p", annotation))[1]

    await env.create("p", gang="a", gang_size=2, spec=HELD)
    assert await warning("gpuslice.io/gang-size=3") == ""
    assert "will not be placed" in await warning("gpuslice.io/gang-size=0")
    assert "is in no gang" in await warning("gpuslice.io/gang-size-")
    with pytest.raises(ApiError, match="asked for no GPU when the pod was created"):
        await env.api.patch(f"{env.pods}/p", {"metadata": {"annotations": {names.GPUMEM: "4Gi"}}})
