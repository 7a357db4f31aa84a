"""gpuslice quota, doctor and why, on namespaces that have guarantees."""

import json

from tests.cluster.environment import gpus
from tests.cluster.fleets import extender_knows_all
from tests.cluster.test_gangs import all_bound, gang
from tests.cluster.test_guarantees import guarantee as state_guarantee
from tests.cluster.test_guarantees import new_team
from tests.cluster.test_preemption import protect
from tests.waiting import eventually

GUARANTEE = "gpuslice.io/guaranteed-gpumem"
MEMORY = "limits.gpuslice.io/gpumem"


async def guarantee(env, text, hard=None):
    path = await state_guarantee(env, text)
    if hard:
        await env.api.patch(path, {"spec": {"hard": hard}})
    return path


async def change(env, quota, text):
    await env.api.patch(quota, {"metadata": {"annotations": {GUARANTEE: str(text)}}})


def said(answer):
    return {each["kind"]: each["text"] for each in answer["obstacles"]}


async def test_quota_shows_a_team_to_its_tenant_and_all_teams_to_a_viewer(env):
    other = await new_team(env)
    await env.add_nodes(a=gpus())
    await guarantee(env, 4000, {MEMORY: "20000", "limits.gpuslice.io/gpus": "9"})
    await env.run("runs", gpumem=6000, gpucores=30)
    await other.run("theirs", gpumem=1000)
    await env.create("sized", gpumem=30000, gpucores=10)
    await env.create("whole", gpus=2)
    await extender_knows_all(env)
    tenant, viewer = await env.user(), await env.user("gpuslice-viewer")

    shown = await env.gpuslice("quota", kubeconfig=tenant)
    assert [" ".join(line.split()[1:]) for line in shown.splitlines()] == [
        "AMOUNT GUARANTEE CEILING ALLOCATED BORROWED PENDING",
        "memory 4000Mi 20000Mi 6000Mi 2000Mi 30000Mi + 2 GPUs",
        "cores - - 30 0 210",
    ]
    (own,) = (await env.answer("quota", kubeconfig=tenant))["items"]
    assert [each["key"] for each in own["otherLimits"]] == ["limits.gpuslice.io/gpus"]
    assert "gpuslice-viewer" in await env.gpuslice("quota", "-A", kubeconfig=tenant, status=1)

    async def teams(kubeconfig):
        items = json.loads(await env.gpuslice("quota", "-A", "-ojson", kubeconfig=kubeconfig))
        by_name = {each["namespace"]: each for each in items["items"]}
        assert by_name[env.namespace] == own
        return by_name[other.namespace]

    theirs = await teams(viewer)
    assert theirs["allocated"] == {"memoryMiB": 1000, "cores": 0}
    assert theirs["pending"] is theirs["borrowed"]["memoryMiB"] is None

    await env.stop_extender()
    assert (await env.answer("quota", kubeconfig=tenant))["items"] == [own]
    assert (await teams(None))["pending"]["pods"] == 0


async def test_doctor_finds_guarantees_that_cannot_be_read_or_kept(env):
    async def findings():
        found = (await env.answer("doctor", status=None))["findings"]
        assert all(env.namespace in " ".join(each["subjects"]) for each in found)
        return {each["check"]: each["problem"] for each in found}

    await env.add_nodes(a=gpus())
    quota = await guarantee(env, "30000", {MEMORY: "20000"})
    found = await findings()
    assert found.keys() == {"guarantees-exceed-fleet", "guarantee-above-ceiling"}
    assert found["guarantees-exceed-fleet"].endswith("but the fleet has 24000Mi")

    await change(env, quota, "\x1b[2Jlots")
    assert (await findings()).keys() == {"unreadable-guarantee"}
    shown = await env.gpuslice("doctor", "-n", env.namespace, status=None)
    assert ("[2Jlots" in shown, "\x1b" in shown) == (True, False)


async def test_why_follows_a_pod_from_beyond_its_guarantee_until_it_has_reclaimed(env):
    other = await new_team(env)
    await env.add_nodes(a=gpus())
    await guarantee(other, 8000)
    for name in ("first", "second", "third"):
        await other.running(name, gpumem=8000, labels={"app": "batch"}, finalizer=True)
    budget = await protect(other, {"app": "batch"}, pods=3, allowed=0)
    await extender_knows_all(env)
    tenant, viewer = await env.user(), await env.user("gpuslice-viewer")
    for name, size in (("pod", 16000), ("huge", 20000)):
        await env.create(name, gpumem=size)
        await env.refusal(name)

    answer = await env.answer("why", "pod", kubeconfig=viewer)
    could = "it could reclaim the room of 2 borrowers, but"
    assert said(answer) == {"guarantee": f"{could} its namespace has no guarantee"}
    assert answer["changes"][-1].endswith(f"{GUARANTEE}: 16000Mi")
    # That would take the other namespace below its own guarantee.
    for user in (None, tenant):
        assert said(await env.answer("why", "huge", kubeconfig=user)) == {}
    await env.delete("huge")

    quota = await guarantee(env, 12000)
    answer = await env.answer("why", "pod", kubeconfig=viewer)
    assert said(answer)["guarantee"].endswith("to 16000Mi, past its guarantee of 12000Mi")
    assert answer["changes"][-1] == f"raise {GUARANTEE} to 16000Mi"
    hers = await env.answer("why", "pod", kubeconfig=tenant)
    assert said(hers)["guarantee"] == said(answer)["guarantee"].replace("2 borrowers", "borrowers")

    await change(env, quota, 16000)
    answer = await env.answer("why", "pod")
    assert said(answer).keys() == {"budget"}
    assert said(answer)["budget"].startswith(f"it could reclaim the room of {other.namespace}/")

    await env.api.call("DELETE", budget)
    await eventually(lambda: env.events("pod", "GPUReclaiming"))
    answer = await env.answer("why", "pod", kubeconfig=viewer)
    assert said(answer) == {"reclaim": "it waits for 2 borrowers to end"}
    assert (answer["waitsForBorrowers"], answer["fitsOn"]) == (2, [])
    assert "waits for 2 borrowers to end" in await env.gpuslice("why", "pod", kubeconfig=tenant)


async def test_a_gang_reclaims_only_if_its_guarantee_covers_all_of_it(env):
    other = await new_team(env)
    await env.add_nodes(a=gpus(), b=gpus())
    await guarantee(other, 0)
    for name in ("first", "second"):
        await other.running(name, gpus=1, labels={"app": "batch"}, finalizer=True)
    budget = await protect(other, {"app": "batch"}, pods=2, allowed=1)
    quota = await guarantee(env, 24000)
    first, last = await gang(env, "train", 2, gpus=1)
    await env.refusal(last, "does not fit as a whole")
    answer = await env.answer("why", first)
    assert said(answer)["guarantee"].startswith("its gang could reclaim the room of borrowers")
    assert answer["changes"][-1] == f"raise {GUARANTEE} to 48000Mi"

    await change(env, quota, 48000)
    assert list(said(await env.answer("why", first))) == ["budget", "gang", "cards"]

    await env.api.call("DELETE", budget)
    await eventually(lambda: env.events(first, "GPUReclaiming"))
    assert said(await env.answer("why", last))["reclaim"] == "it waits for 2 borrowers to end"


async def test_why_names_no_borrower_whose_gang_would_take_its_team_below_the_guarantee(env):
    other = await new_team(env)
    await env.add_nodes(a=gpus(), b=gpus())
    theirs = await guarantee(other, 24000)
    await all_bound(other, await gang(other, "train", 2, gpus=1))
    await guarantee(env, 12000)
    await env.create("pod", gpus=1)
    await env.refusal("pod")
    users = None, await env.user(), await env.user("gpuslice-viewer")
    for user in users:
        assert said(await env.answer("why", "pod", kubeconfig=user)) == {}

    async def all_are_told():
        answers = [await env.answer("why", "pod", kubeconfig=user) for user in users]
        return all("guarantee" in said(answer) for answer in answers)

    await change(env, theirs, 0)
    await eventually(all_are_told)
