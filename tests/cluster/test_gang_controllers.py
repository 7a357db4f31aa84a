"""Gangs under Kubernetes' own controllers, and other schedulers' groups."""

import pytest

from gpuslice.kube import paths
from gpuslice.objects import names
from tests.cluster.environment import gpus
from tests.cluster.test_explaining_gangs import job as written_job
from tests.cluster.test_fit import builtin, template
from tests.cluster.test_gangs import all_bound, gang, job, serve_pod_groups
from tests.cluster.test_idle import IS_IDLE, idle_for, only_these_stay
from tests.cluster.test_order import bound_names
from tests.waiting import eventually


async def apply(env, content):
    """Returns the warnings."""
    _, said = await env.kubectl("apply", "-f-", stdin=content)
    name = f"{content['kind']}/{content['metadata']['name']}"
    env.stack.push_async_callback(env.kubectl, "delete", name, "--ignore-not-found")
    return said


async def test_a_deployment_s_rollout_ends(env):
    await env.add_nodes(a=gpus(6))
    content = builtin("Deployment", 4, template(gang_size=4, gpus=1))
    name = f"deployment/{content['metadata']['name']}"
    assert await apply(env, content) == ""
    await env.kubectl("rollout", "status", name, "--timeout=120s")
    await env.kubectl("set", "image", name, "*=newer")
    await env.kubectl("rollout", "status", name, "--timeout=120s")

    await apply(env, builtin("Deployment", 2, template(gang_size=2, gpus=1)))
    await env.kubectl("rollout", "status", name, "--timeout=120s")


async def test_a_controller_that_makes_too_few_pods_draws_a_warning(env):
    await env.add_nodes(a=gpus(3))
    assert "spec.parallelism is 2" in await apply(
        env, never_restarting(written_job("few", 2, gang_size=3, gpus=1))
    )
    content = builtin("StatefulSet", 3, template(gang_size=3, gpus=1))
    assert "podManagementPolicy: Parallel" in await apply(env, content)

    first = f"{content['metadata']['name']}-0"
    await eventually(lambda: env.api.find(paths.named(env.pods, first), dict))
    await env.refusal(first, "fewer than its 3 members")
    assert "podManagementPolicy: Parallel" in (await env.answer("why", first))["changes"][0]


def never_restarting(content):
    content["spec"]["template"]["spec"]["restartPolicy"] = "Never"
    return content


async def test_a_deleted_member_s_gpu_goes_to_its_replacement(env):
    await env.add_nodes(a=gpus(2))
    lost, _ = members = await gang(env, "train", 2, gpus=1)
    await all_bound(env, members)
    await env.create("younger", gpus=1)
    await env.refusal("younger")

    await env.delete(lost)

    async def is_kept():
        return f"vacancy of {lost}" in await env.gpuslice("nodes", "-ojson")

    await eventually(is_kept)
    await env.run("replacement", gang="train", gang_size=2, gpus=1)
    assert "younger" not in await bound_names(env)


async def test_the_rest_is_released_if_a_replacement_never_fits(env):
    await env.add_nodes(a=gpus(2))
    lost, stays = members = await gang(env, "train", 2, gpus=1, gang_timeout="2s")
    await all_bound(env, members)
    await env.delete(lost)
    await env.create("too-large", gang="train", gang_size=2, gpus=4, gang_timeout="2s")
    await only_these_stay(env, "too-large")
    await eventually(lambda: env.events(stays, "GangTimedOut"))


async def test_a_success_counts_after_its_pod_and_the_extender_have_gone(env):
    await env.add_nodes(a=gpus(3))
    await job(env, "job", 3, 3, asks={"gpus": 1})
    await env.settled(bound=3, waiting=0)
    done, lost, _ = await bound_names(env)
    env.cluster.processes["extender"].kill()
    await env.api.patch(f"{env.pods}/{done}/status", {"status": {"phase": "Succeeded"}})

    async def is_counted():
        return not (await env.get(done))["metadata"].get("finalizers")

    await eventually(is_counted)
    await env.delete(done)
    await env.restart_extender()
    await env.delete(lost)

    async def is_replaced():
        return len(await bound_names(env) - {done, lost}) == 2

    await eventually(is_replaced)


async def test_an_idle_gang_goes_whole_or_not_at_all(env):
    await env.add_nodes(a=gpus(2), b=gpus(2))
    labels = {"app": "train"}
    budget = await env.add(
        "policy/v1",
        "PodDisruptionBudget",
        "budget",
        spec={"selector": {"matchLabels": labels}, "minAvailable": 4},
    )
    marks = {"gang": "train", "gang_size": 5, "labels": labels}
    await env.create("launcher", **marks)
    members = [f"train-{number}" for number in range(4)]
    for name in members:
        await env.create(name, IS_IDLE, gpus=1, **marks)
    await all_bound(env, members)

    async def allows_one():
        return (await env.api.get(budget, dict))["status"]["disruptionsAllowed"] == 1

    await eventually(allows_one)
    await env.kubectl("annotate", "pod", *members[1:], f"{names.IDLE_TIMEOUT}=1s")
    await idle_for(env, members[0], 3)
    assert await env.events(members[1], "GPUIdle") == []

    await env.kubectl("annotate", "pod", members[0], f"{names.IDLE_TIMEOUT}=1s")
    for name in members:
        (refusal, *_) = await eventually(lambda name=name: env.events(name, "GPUEvictionRefused"))
        assert "all of its gang" in refusal["message"]
    assert not any("deletionTimestamp" in pod["metadata"] for pod in await env.all())

    await env.api.call("DELETE", budget)
    await only_these_stay(env)


@pytest.mark.parametrize(
    ("scheduler", "key", "version"),
    [
        ("volcano", "scheduling.k8s.io/group-name", "scheduling.volcano.sh/v1beta1"),
        ("kai-scheduler", "pod-group-name", "scheduling.run.ai/v2alpha2"),
    ],
)
async def test_the_groups_of_a_scheduler_that_is_taken_over_are_gangs(env, scheduler, key, version):
    await env.restart_extender(f"--take-over-schedulers={scheduler}")
    await env.add_nodes(a=gpus(2))
    await serve_pod_groups(env, version)
    await env.add(version, "PodGroup", "train", spec={"minMember": 4})
    members, spec = ["launcher", "one", "two", "three"], {"schedulerName": scheduler}
    for name in members:
        await env.create(
            name, {key: "train"}, spec=spec, **({} if name == "launcher" else {"gpus": 1})
        )

    tenant = await env.user()

    async def does_not_fit():
        return (await env.answer("why", "three", kubeconfig=tenant))["gang"] == {
            "name": "train",
            "size": 4,
            "members": 4,
            "bound": 0,
            "membersThatFit": 3,
        }

    await eventually(does_not_fit)
    await env.settled(bound=0, waiting=4)
    await env.add_nodes(b=gpus(1))
    await all_bound(env, members)


async def test_a_mark_on_the_workload_alone_draws_a_warning(env):
    await env.restart_extender("--take-over-schedulers=volcano")
    for scheduler, is_warned in (("volcano", True), ("another", False)):
        content = builtin("Deployment", 2, template(gpus=1, spec={"schedulerName": scheduler}))
        content["metadata"]["annotations"] = {"scheduling.volcano.sh/group-min-member": "2"}
        _, said = await env.kubectl("apply", "--dry-run=server", "-f-", stdin=content)
        assert ("Put it on the pod template" in said) == is_warned
