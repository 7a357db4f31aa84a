"""Fair shares, their history, and faults in the tree, through the real scheduler."""

import pytest

from gpuslice.kube import paths
from gpuslice.objects import names
from gpuslice.teams.history import HistoryConfigMap
from tests.cluster.environment import gpus
from tests.cluster.teams import GPU_MIB, findings, new_team, standing, state
from tests.cluster.test_order import bound_names
from tests.waiting import eventually

HISTORY = paths.config_map("gpuslice-system", names.HISTORY_CONFIG_MAP)


async def flood(team, count, bound):
    for number in range(count):
        await team.create(f"pod-{number}", gpus=1)
    await team.settled(bound=bound, waiting=count - bound)


@pytest.mark.parametrize("guaranteed", [1, pytest.param(0, marks=pytest.mark.slow)])
async def test_three_teams_that_flood_the_fleet_share_what_comes_free(env, guaranteed):
    await env.add_nodes(a=gpus(6))
    stated = {"gpumem": GPU_MIB} if guaranteed else {}
    first, *others = [await new_team(env, **stated) for _ in range(3)]
    await flood(first, 10, bound=6)
    for team in others:
        await flood(team, 4, bound=guaranteed)

    for name in sorted(await bound_names(first))[2:]:
        await first.delete(name)

    for team in others:
        await team.settled(bound=2, waiting=2)
    await first.settled(bound=2, waiting=4)


async def test_past_use_still_counts_after_a_restart(env):
    async def is_stored(use):
        history = (await env.api.get(HISTORY, HistoryConfigMap)).history
        return (env.namespace in history.use) == use

    await env.add_nodes(a=gpus())
    other, third = await new_team(env), await new_team(env)
    await env.run("past", gpus=1)
    await eventually(lambda: is_stored(True))
    await env.delete("past")
    await third.run("present", gpus=1)
    await eventually(lambda: is_stored(False))
    # With no history, the older pod would come first.
    for team in (env, other):
        await team.create("next", gpus=1)
        await team.refusal("next")

    await env.restart_extender()

    await third.delete("present")
    await other.bound("next")


async def test_a_fault_in_the_tree_is_reported_and_harms_no_other_team(env):
    await env.add_nodes(a=gpus(4))
    one, another = await new_team(env), await new_team(env)
    await state(one, parent=another.namespace)
    await state(another, parent=one.namespace)
    orphan, unclear = await new_team(env, parent="nowhere"), await new_team(env, weight="lots")
    await state(env, weight=3)

    for team, cause in (
        (one, "it leads back here"),
        (another, "it leads back here"),
        (orphan, "there is no such namespace"),
        (unclear, 'gpuslice.io/weight: "lots": not a number'),
    ):
        (event,) = await eventually(lambda team=team: team.events("gpus", "GPUObjectFault"))
        assert cause in event["message"]
    assert await findings(env) == {
        *(("bad-parent", f"namespace/{team.namespace}") for team in (one, another, orphan)),
        ("unreadable-weight", f"resourcequota/{unclear.namespace}/gpus"),
    }
    assert await env.events("gpus", "GPUObjectFault") == []

    await flood(env, 4, bound=4)
    await flood(one, 4, bound=0)
    assert (await standing(env))["fairShare"]["memoryMiB"] == pytest.approx(3 * GPU_MIB, rel=0.01)
    await env.delete("pod-0")
    await one.settled(bound=1, waiting=3)
