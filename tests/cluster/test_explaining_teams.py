"""gpuslice quota, queue, doctor and why, on teams and their departments."""

import json

from tests.cluster.environment import gpus
from tests.cluster.fleets import extender_knows_all
from tests.cluster.teams import GPU_MIB, new_team, state
from tests.cluster.tenants import SECRET
from tests.cluster.test_access import user
from tests.cluster.test_gangs import all_bound, gang
from tests.cluster.test_preemption import protect
from tests.waiting import eventually

GUARANTEE = "gpuslice.io/guaranteed-gpumem"
MEMORY = "limits.gpuslice.io/gpumem"


async def guarantee(env, text, hard=None):
    return await state(env, hard, gpumem=text)


async def change(env, quota, text):
    await env.api.patch(quota, {"metadata": {"annotations": {GUARANTEE: str(text)}}})


def said(answer):
    """Returns the causes, apart from the fleet being full."""
    return {each["kind"]: each["text"] for each in answer["obstacles"] if each["kind"] != "room"}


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
        "AMOUNT GUARANTEE CEILING ALLOCATED BORROWED PENDING FAIR SHARE WEIGHT",
        "memory 4000Mi 20000Mi 6000Mi 2000Mi 30000Mi + 2 GPUs 7200Mi -",
        "cores - - 30 0 210 30 -",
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
    assert (theirs["pending"]["pods"], theirs["borrowed"]["memoryMiB"]) == (0, None)

    await env.stop_extender()
    assert (await env.answer("quota", kubeconfig=tenant))["items"] == [
        own | {"fairShare": {"memoryMiB": None, "cores": None}}
    ]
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
    for asker in (None, tenant):
        assert list(said(await env.answer("why", "huge", kubeconfig=asker))) == ["quota"]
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
    assert list(said(await env.answer("why", first))) == ["budget", "gang"]

    await env.api.call("DELETE", budget)
    await eventually(lambda: env.events(first, "GPUReclaiming"))
    assert said(await env.answer("why", last))["reclaim"] == "it waits for 2 borrowers to end"


async def test_why_counts_a_gang_as_borrowers_once_a_part_of_it_is_borrowed(env):
    other = await new_team(env)
    await env.add_nodes(a=gpus(), b=gpus())
    theirs = await guarantee(other, 48000)
    await all_bound(other, await gang(other, "train", 2, gpus=1))
    await guarantee(env, 12000)
    await env.create("pod", gpus=1)
    await env.refusal("pod")
    users = None, await env.user(), await env.user("gpuslice-viewer")
    for asker in users:
        assert said(await env.answer("why", "pod", kubeconfig=asker)) == {}

    async def all_are_told():
        answers = [await env.answer("why", "pod", kubeconfig=asker) for asker in users]
        return all("guarantee" in said(answer) for answer in answers)

    await change(env, theirs, 24000)
    await eventually(all_are_told)


async def same_for_her(env, tenant, *arguments):
    """Returns a command's JSON, which must be the same for the tenant and an administrator."""
    hers = await env.answer(*arguments, kubeconfig=tenant)
    assert hers == await env.answer(*arguments)
    return hers


async def largest_that_fits(env, kubeconfig=None):
    (node,) = (await env.answer("nodes", kubeconfig=kubeconfig))["items"]
    return max(gpu["fits"]["memoryMiB"] for gpu in node["cards"])


async def test_a_team_in_a_department_sees_its_place_and_the_ceiling_but_no_other_team(env):
    await env.restart_extender("--usage-half-life=0")
    await env.add_nodes(a=gpus(3))
    division, department = await new_team(env), await new_team(env)
    await state(division, {MEMORY: "30000"}, name=SECRET)
    await state(department, parent=division.namespace)
    sibling = await new_team(env, parent=department.namespace)
    await state(env, parent=department.namespace)
    await sibling.running(SECRET, gpus=1)
    await sibling.create(f"{SECRET}-waits", gpus=1)
    await env.refusal((await gang(env, "train", 2, gpumem=8000))[-1])
    await env.create("mine", gpumem=8000)
    await env.create("gated", gpumem=1000, spec={"schedulingGates": [{"name": "a.io/b"}]})
    await env.refusal("mine", f"would exceed {MEMORY} of its department")
    await extender_knows_all(env)
    tenant = await user(env, "she", may_list_pods=True)

    async def of_all(command):
        return json.loads(await env.gpuslice(command, "-A", "-ojson"))["items"]

    async def check_the_whole():
        assert [(turn["place"], turn["name"]) for turn in await of_all("queue")] == [
            (1, "train"),
            (2, "mine"),
            (3, f"{SECRET}-waits"),
            (None, "gated"),
        ]
        rows = {
            t["namespace"]: (t["depth"], t["fairShare"]["memoryMiB"]) for t in await of_all("quota")
        }
        assert rows == {
            division.namespace: (0, 30000),
            department.namespace: (1, 30000),
            sibling.namespace: (2, 15000),
            env.namespace: (2, 15000),
        }
        why = await env.answer("why", "mine")
        assert (why["placeInLine"], why["lineLength"]) == (2, 3)
        assert said(why)["quota"].startswith(f"its department has 6000Mi of {MEMORY} left")

    await check_the_whole()
    assert await largest_that_fits(env) == await largest_that_fits(env, tenant) == 6000
    shown = ""
    for command in (["queue"], ["quota"], ["why", "mine"]):
        shown += json.dumps(await same_for_her(env, tenant, *command))
        shown += await env.gpuslice(*command, kubeconfig=tenant)
    assert "It is number 2 of 3" in shown
    assert [name for name in (SECRET, sibling.namespace, division.namespace) if name in shown] == []
    assert "gpuslice-viewer" in await env.gpuslice("queue", "-A", kubeconfig=tenant, status=1)

    await env.stop_extender()
    await check_the_whole()
    for command in ("queue", "quota"):
        assert "no extender answers" in await env.gpuslice(command, kubeconfig=tenant, status=1)


async def test_why_tells_an_outsider_that_the_free_room_is_guaranteed(env):
    await env.add_nodes(a=gpus())
    await new_team(env, gpumem=20000)
    await env.create("pod", gpumem=8000)
    await env.refusal("pod")
    tenant = await user(env, "she", may_list_pods=True)
    why = await same_for_her(env, tenant, "why", "pod")
    assert "Only 4000Mi is guaranteed to nobody" in said(why)["quota"]
    assert why["changes"][0] == "set gpuslice.io/gpumem: 4000Mi"
    assert await largest_that_fits(env) == await largest_that_fits(env, tenant) == 4000

    assert 'gpuslice.io/weight: "1"' in why["changes"][1]
    await state(env, weight=1)
    await env.bound("pod")


async def test_why_blames_outsiders_only_for_a_pod_that_is_within_its_guarantee(env):
    outsider = await new_team(env)
    await env.add_nodes(a=gpus(2))
    await outsider.running("early", gpus=2)
    await guarantee(env, GPU_MIB)
    for name, count in (("within", 1), ("beyond", 2)):
        await env.create(name, gpus=count)
        await env.refusal(name)
    tenant = await user(env, "she", may_list_pods=True)
    for asker in (None, tenant):
        why = await env.answer("why", "within", kubeconfig=asker)
        assert "no guarantee or weight hold 24000Mi of the room" in said(why)["guarantee"]
        assert outsider.namespace not in json.dumps(why)
        assert said(await env.answer("why", "beyond", kubeconfig=asker)) == {}

    await state(outsider, weight=1)
    await env.bound("within")
