"""A Job that evictions would fail draws a warning, and the policy in it saves the Job."""

import re

import pytest
import yaml

from tests.cluster.environment import gpus
from tests.cluster.ignored_requests import ASKS, cron_job, made, template
from tests.cluster.teams import GPU_MIB, new_team, state
from tests.waiting import eventually

WARNING = "each eviction counts against"


def job(annotations=ASKS["annotations"], limits=None, restart="Never", about=None, **spec):
    inner = template(annotations, limits, restart=restart)
    return made("batch/v1", "Job", {"template": inner, **spec}, about)


async def warning_for(env, content):
    _, said = await env.kubectl("apply", "--dry-run=server", "-f-", stdin=content)
    return next((line for line in said.splitlines() if WARNING in line), "")


def pasted(warning):
    return yaml.safe_load(re.search("put this [^:]*: (.*)", warning)[1])


async def test_a_job_that_can_be_reclaimed_is_warned_unless_nobody_would_read_it(env):
    await state(env, weight=1)
    assert "can be reclaimed" in await warning_for(env, job({}, {"nvidia.com/gpu": 1}))
    assert "can be reclaimed" in await warning_for(env, job({"gpu-fraction": "0.5"}))
    owner = {"apiVersion": "v1", "kind": "Pod", "name": "a", "uid": "a", "controller": True}
    for content in (job({}), job(about={"ownerReferences": [owner]})):
        assert await warning_for(env, content) == ""

    nightly = cron_job(ASKS["annotations"])
    warning = await warning_for(env, nightly)
    assert "backoffLimit of 6. To keep the Job from failing, put this in spec.jobT" in warning
    nightly["spec"]["jobTemplate"]["spec"] |= pasted(warning)
    assert await warning_for(env, nightly) == ""

    fatal = {"action": "FailJob", "onExitCodes": {"operator": "NotIn", "values": [0]}}
    rule = pasted(await warning_for(env, job(podFailurePolicy={"rules": [fatal]})))
    assert await warning_for(env, job(podFailurePolicy={"rules": [rule, fatal]})) == ""

    await env.stop_extender()
    assert await warning_for(env, job()) == ""


async def test_a_job_is_warned_if_another_class_can_preempt_it(env):
    highest = job()
    highest["spec"]["template"]["spec"] |= await env.priority(1_000_000_000)
    env.stack.push_async_callback(env.kubectl, "delete", f"pc/{env.namespace}-1000000000")
    assert "can be preempted" in await eventually(lambda: warning_for(env, job()))
    assert await warning_for(env, highest) == ""
    await env.restart_extender("--no-preemption")
    assert await warning_for(env, job()) == ""


@pytest.mark.parametrize("pastes", [True, pytest.param(False, marks=pytest.mark.slow)])
async def test_a_reclaim_fails_a_job_unless_it_has_the_policy_from_the_warning(env, pastes):
    async def has_status(**wanted):
        status = (await env.api.get(path, dict))["status"]
        return wanted.items() <= status.items() and status

    async def victims_have_gone():
        return len(first & {pod["metadata"]["uid"] for pod in await env.all()}) == 1

    await env.add_nodes(a=gpus(2))
    await state(env, gpumem=0)
    owner = await new_team(env, gpumem=GPU_MIB)
    content = job({"gpuslice.io/gpus": 1}, parallelism=2, completions=2, backoffLimit=0)
    policy = pasted(await warning_for(env, content))
    path = await env.add("batch/v1", "Job", "x", spec=content["spec"] | (policy if pastes else {}))
    env.stack.push_async_callback(env.api.call, "DELETE", path, {"propagationPolicy": "Background"})
    await eventually(lambda: has_status(ready=2))
    first = {pod["metadata"]["uid"] for pod in await env.all()}

    await owner.run("owner", gpus=1)

    if pastes:
        # The Job's controller lets a pod go only once it has counted it.
        await eventually(victims_have_gone)
        status = await eventually(lambda: has_status(ready=1, uncountedTerminatedPods={}))
        assert status.keys().isdisjoint({"failed", "conditions"})
    else:
        status = await eventually(lambda: has_status(ready=0))
        assert status["conditions"][0]["reason"] == "BackoffLimitExceeded"
