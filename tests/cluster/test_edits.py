"""What happens when the request of an existing pod is edited."""

import msgspec
import pytest

from gpuslice.allocations.claims import Claimed, portions
from gpuslice.kube.client import ApiError
from gpuslice.objects import names
from gpuslice.objects.pod_details import PodDetails
from tests.builders import container, on_claim
from tests.cluster.environment import gpus, shares
from tests.waiting import eventually


async def annotate(env, name, annotations):
    await env.api.patch(f"{env.pods}/{name}", {"metadata": {"annotations": annotations}})


async def parts_of_claim(env):
    pods = msgspec.convert(await env.all(), list[PodDetails])
    found = portions("c", Claimed("gpu", "gpu-0", 24000, 0, 24000), pods)
    return {each.pod.metadata.name: each.memory_mib for each in found}


async def test_no_edit_cuts_into_a_neighbour_s_part_of_a_claim(env):
    await env.add_nodes("dra", a=gpus())
    await env.claim("c")
    await env.run("older", gpumem=8000, spec=on_claim("c"))
    await env.run("younger", gpumem=16000, spec=on_claim("c"))
    for edit in (
        {names.GPUMEM: "22000"},
        {names.GPUMEM: None},
        {names.GPUMEM: "4000m"},
        {names.GPUMEM: None, "gpumem": "22000"},
        {names.ADMISSION: None},
    ):
        with pytest.raises(ApiError, match="part of a claim cannot change"):
            await annotate(env, "older", edit)
    await annotate(env, "older", {names.GPUMEM: "8000Mi", "team": "vision"})
    assert await parts_of_claim(env) == {"older": 8000, "younger": 16000}


async def test_an_older_pod_that_is_bound_later_gets_what_is_left_of_a_claim(env):
    await env.add_nodes("dra", a=gpus())
    await env.claim("c")
    gated = on_claim("c") | {"schedulingGates": [{"name": "example.com/queue"}]}
    await env.create("older", gpumem=8000, spec=gated)
    running = await env.run("younger", gpumem=16000, spec=on_claim("c"))
    await annotate(env, "older", {names.GPUMEM: "22000"})
    (bound,) = [c for c in running["status"]["conditions"] if c["type"] == "PodScheduled"]

    async def is_a_later_second():
        probe = await env.admits({"metadata": {"name": "now"}, "spec": on_claim("c")})
        now = msgspec.json.decode(probe)["metadata"]["creationTimestamp"]
        return now > bound["lastTransitionTime"]

    await eventually(is_a_later_second)
    await env.api.patch(f"{env.pods}/older", {"spec": {"schedulingGates": None}})
    await env.bound("older")
    assert await parts_of_claim(env) == {"younger": 16000, "older": 8000}


async def test_an_edit_that_has_no_effect_says_so(env, kubectl):
    async def warning(name, annotation):
        return (await kubectl("annotate", "--overwrite", f"pod/{name}", annotation))[1]

    await env.create("p", gpumem=4000, spec={"containers": [container(), container("logs")]})
    assert "read only when the pod is created" in await warning("p", "gpuslice.io/container=logs")
    assert await warning("p", "gpuslice.io/gpumem=5000") == ""
    with pytest.raises(ApiError, match="container logs asked for no GPU when the pod was created"):
        await annotate(env, "p", {"gpuslice.io/gpumem.logs": "1000"})
    await env.add_nodes(a=gpus())
    assert shares(await env.bound("p")) == {"app": [5000]}
    assert "keeps the GPUs that it has" in await warning("p", "gpuslice.io/model=T4")
    await env.create("plain")
    assert "did not admit the pod" in await warning("plain", "gpuslice.io/gpumem=6000")
