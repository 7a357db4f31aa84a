"""While Kubernetes resizes a pod's CPU, the extender counts what the scheduler counts."""

import json

from tests.builders import container, manifest
from tests.cluster.environment import gpus

_MERGE_BY_NAME = "application/strategic-merge-patch+json"


def cpus(count):
    return {"containers": [container(resources={"requests": {"cpu": str(count)}})]}


async def test_a_shrink_frees_its_room_only_once_the_kubelet_has_applied_it(env):
    async def patch(part, change):
        await env.api.call("PATCH", f"{env.pods}/large/{part}", change, content_type=_MERGE_BY_NAME)

    async def report(count):
        (status,) = (await env.get("large"))["status"]["containerStatuses"]
        has = {"cpu": str(count)}
        status |= {"allocatedResources": has, "resources": {"requests": has}}
        await patch("status", {"status": {"containerStatuses": [status]}})

    await env.add_nodes(a=gpus())
    await env.running("large", spec=cpus(60))
    await report(60)
    await patch("resize", {"spec": cpus(1)})
    await env.create("next", gpumem=1000, spec=cpus(10))
    await env.refusal("next", "Insufficient cpu")
    asked = json.dumps(manifest(gpumem=1000, spec=cpus(10)))
    (answer,) = (await env.answer("fit", "-f-", stdin=asked, status=3))["items"]
    assert answer["changes"] == ["request at most 4000m of cpu"]

    await report(1)
    await env.bound("next")
