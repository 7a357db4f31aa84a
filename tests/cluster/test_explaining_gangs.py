"""gpuslice why and fit, on gangs."""

import json

from gpuslice.kube import paths
from gpuslice.requests.pod_groups import COSCHEDULING_LABEL
from tests.builders import manifest
from tests.cluster.environment import gpus
from tests.cluster.fleets import change_node, extender_knows_all
from tests.cluster.test_fit import fit, roles, template
from tests.cluster.test_gangs import gang as create_gang
from tests.cluster.test_gangs import serve_pod_groups, with_cpus


def job(name, parallelism, **asks):
    spec = {"parallelism": parallelism, "template": template(**asks)}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec}


def said(answer):
    return [each["text"] for each in answer["obstacles"]]


def room(answer):
    return [each["replicasThatFit"] for each in answer["items"]]


async def test_why_counts_the_members_and_then_their_room(env):
    await env.add_nodes(a=gpus(2))
    await env.run("neighbour", gpumem=8000)
    member = {"gang": "train", "gang_size": 6, "gpumem": 8000}
    await create_gang(env, "train", 6, count=4, gpumem=8000)
    await env.create("gated", **member, spec={"schedulingGates": [{"name": "example.com/gate"}]})
    await env.refusal("train-0", "fewer than")

    answer = await env.answer("why", "train-0")
    assert answer["fitsOn"] == []
    assert (answer["gang"]["members"], answer["gang"]["size"]) == (4, 6)
    assert answer["changes"][0].startswith("create 1 more member")
    assert "4 of 6 members exist" in await env.gpuslice(
        "why", "train-3", kubeconfig=await env.user()
    )

    await env.create("train-4", **member)
    await env.create("train-5", **member)
    await env.refusal("train-5", "does not fit as a whole")
    answer = await env.answer("why", "train-0", kubeconfig=await env.user("gpuslice-viewer"))
    assert (answer["fitsOn"], answer["gang"]["membersThatFit"]) == ([], 5)
    assert said(answer)[0].endswith("there is room for 5 of the 6 members that it needs")
    assert answer["nearest"][0]["shortMiB"] == 8000
    assert answer["waitsFor"] == "room for 1 more member"
    assert answer["changes"] == [
        "for each member like train-0, set gpuslice.io/gpumem: 6000Mi",
        'give every member gpuslice.io/gang-size: "5"',
    ]

    await env.delete("neighbour")
    await env.settled(bound=6, waiting=0)
    await env.create("seventh", **member)
    await env.refusal("seventh")
    answer = await env.answer("why", "seventh")
    assert (answer["gang"]["bound"], said(answer)) == (
        6,
        ["other pods have the room: no GPU that it may use has enough free"],
    )


async def test_why_knows_members_with_no_gpu_and_missing_pod_groups(env):
    await env.add_nodes(a=gpus(2))
    gang = {"gang": "train", "gang_size": 3}
    await env.create("launcher", **gang, spec=with_cpus(30))
    for name in ("w0", "w1"):
        await env.create(name, **gang, gpumem=4000, spec=with_cpus(20))
    await env.refusal("w1", "does not fit as a whole")
    for name in ("launcher", "w0"):
        answer = await env.answer("why", name)
        assert (answer["fitsOn"], answer["gang"]["membersThatFit"]) == ([], 2)
        assert said(answer)[1] == "for a member like launcher, the cpu request keeps it off 1 node"

    await serve_pod_groups(env)
    await env.create("orphan", gpumem=4000, labels={COSCHEDULING_LABEL: "lost"})
    await env.refusal("orphan", "PodGroup")
    answer = await env.answer("why", "orphan")
    assert (answer["fitsOn"], said(answer)) == ([], ["its PodGroup lost does not exist"])
    tenant = await env.user()
    assert await env.answer("why", "orphan", kubeconfig=tenant) == answer
    await env.stop_extender()
    shown = await env.gpuslice("why", "orphan", kubeconfig=tenant)
    assert "you may not read the PodGroup lost" in shown


async def test_why_repeats_the_scheduler_where_only_that_knows_the_cause(env):
    await env.add_nodes(a=gpus(2))
    gang = {"gang": "train", "gang_size": 2, "gpumem": 4000}
    volume = {"name": "data", "persistentVolumeClaim": {"claimName": "lost"}}
    await env.create("stuck", **gang, spec={"volumes": [volume]})
    await env.create("ready", **gang)
    await env.refusal("stuck", "lost"), await env.refusal("ready")
    answer = await env.answer("why", "ready")
    assert (answer["fitsOn"], answer["gang"]["membersThatFit"]) == ([], 2)
    assert "of the member stuck, the scheduler says" in said(answer)[0]


async def test_fit_takes_a_gang_whole_or_not_at_all(env):
    await env.add_nodes(a=gpus(2))
    await extender_knows_all(env)
    third = {"gpumem": 8000}
    assert room(
        await fit(env, job("a", 6, gang_size=6, **third), job("b", 6, gang_size=6, **third))
    ) == [6, 6]

    (item,) = (await fit(env, job("train", 7, gang_size=7, **third), status=3))["items"]
    assert (item["replicasThatFit"], item["fitsOn"], item["gang"]["membersThatFit"]) == (0, [], 6)
    assert room(await fit(env, job("train", 7, gang_size=6, **third), status=3)) == [6]

    file = json.dumps(job("train", 4, gang_size=6, **third))
    shown = await env.gpuslice("fit", "-f-", "-n", env.namespace, stdin=file, status=3)
    assert "job/train does not fit" in shown
    assert "the file has 4 of 6 members" in shown

    parts = {name: (2, {"gang_size": 4, **third}) for name in ("masters", "workers")}
    assert room(await fit(env, roles("torch", **parts))) == [4, 4]

    jobs = [{"name": "w", "replicas": 2, "template": job("", 4, gang_size=4, **third)}]
    job_set = {"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet"}
    job_set |= {"metadata": {"name": "set"}, "spec": {"replicatedJobs": jobs}}
    assert room(await fit(env, job_set, status=3)) == [4]


async def test_fit_joins_the_objects_that_name_one_gang(env):
    await env.add_nodes(a=gpus(2))
    await extender_knows_all(env)
    gang = {"gang": "train", "gang_size": 3}
    workers = job("workers", 2, **gang, gpumem=4000, spec=with_cpus(20))
    alone = job("alone", 6, gpumem=8000)
    assert room(await fit(env, manifest(**gang, spec=with_cpus(10)), alone, workers)) == [2, 6, 2]
    answer = await fit(env, manifest(**gang, spec=with_cpus(30)), alone, workers, status=3)
    assert room(answer) == [0, 6, 0]
    assert "the cpu request keeps it off 1 node" in said(answer["items"][0])

    plain = {"metadata": {"name": "plain"}, "status": {"allocatable": {"cpu": "40", "pods": "9"}}}
    await env.api.call("POST", paths.NODES, plain)
    env.stack.push_async_callback(env.remove_node, "plain")
    await change_node(env, "plain", taints=[])
    assert room(await fit(env, manifest(**gang, spec=with_cpus(30)), workers)) == [1, 3]

    members = job("members", 2, gpumem=4000)
    members["spec"]["template"]["metadata"]["labels"][COSCHEDULING_LABEL] = "train"
    (item,) = (await fit(env, members, status=3))["items"]
    assert said(item) == ["its PodGroup train does not exist"]
    group = {"apiVersion": "scheduling.x-k8s.io/v1alpha1", "kind": "PodGroup"}
    for size, status in ((2, 0), (3, 3)):
        group |= {"metadata": {"name": "train"}, "spec": {"minMember": size}}
        answer = await fit(env, group, members, status=status)
        assert (answer["items"][0]["gang"]["size"], answer["skipped"]) == (size, [])
