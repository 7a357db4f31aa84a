"""More namespaces beside a test's own, and what their ResourceQuotas state."""

import json

from tests.builders import quota
from tests.cluster.environment import ClusterEnv
from tests.cluster.tenants import get
from tests.waiting import eventually

GPU_MIB = 24000
_STATED = "parent", "weight", "guarantee", "modelGuarantees", "ceiling", "problem"


async def new_team(env, **stated):
    await (team := ClusterEnv(env.cluster, env.stack)).open()
    env.stack.push_async_callback(team.clear)
    if stated:
        await state(team, **stated)
    return team


async def standing(team):
    """Returns its row, as the extender has it."""
    _, text = await get(f"{team.cluster.page_url}/teams?namespace={team.namespace}")
    return json.loads(text)["teams"][0]


async def state(team, hard=None, name="gpus", **stated):
    """Takes the keywords of builders.quota, and returns the path once the extender has read it."""

    async def known():
        row = await standing(team)
        return [row[key] for key in _STATED]

    async def has_changed():
        return await known() != before

    before = await known()
    about = {"name": name, "annotations": quota(**stated).metadata.annotations}
    path = await team.add("v1", "ResourceQuota", name, metadata=about, spec={"hard": hard or {}})
    await eventually(has_changed)
    return path


async def findings(env):
    """Returns the subjects of each of doctor's findings."""
    found = json.loads(await env.gpuslice("doctor", "-ojson", status=None))["findings"]
    return {(finding["check"], subject) for finding in found for subject in finding["subjects"]}
