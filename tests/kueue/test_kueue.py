"""The real Kueue admits, holds back and preempts by shares. Its queue has 16 GiB and 100 cores."""

import pytest
import yaml

from gpuslice.kube import paths
from gpuslice.kube.client import ApiError
from gpuslice.objects import names
from gpuslice.requests.gangs import KUEUE_COUNT, KUEUE_GROUP
from gpuslice.teams import kueue
from tests.builders import container
from tests.docs.markdown import ROOT, nodes, tree
from tests.kueue.environment import URGENT, workload
from tests.waiting import eventually

# Each is 6144 MiB and 20 cores in all.
LIMITS = {
    "ours": {names.GPUMEM: "6Gi", names.GPUCORES: 20},
    "ours on two": {names.GPUS: 2, names.GPUMEM: "3Gi", names.GPUCORES: 10},
    "nvidia": {"nvidia.com/gpu": 2, "nvidia.com/gpumem": 3072, "nvidia.com/gpucores": 10},
    "amd": {"amd.com/gpu": 2, "amd.com/gpumem": 3072, "amd.com/gpucores": 10},
}
IN_LIMITS = {name: {"limits": own} for name, own in LIMITS.items()}
HALVES = [container(name, {names.GPUMEM: "3Gi", names.GPUCORES: 10}) for name in ("x", "y")]
IN_LIMITS["two containers"] = {"spec": {"containers": HALVES}}
UNEQUAL = [container("x", {names.GPUMEM: "2Gi"}), container("y")]
IN_ANNOTATIONS = {
    "annotations": {"gpus": 2, "gpumem": 3072, "gpucores": 10},
    "unequal containers": {
        "annotations": {"gpuslice.io/gpus.y": 2, "gpuslice.io/gpumem.y": "2Gi"},
        "gpucores": 20,
        "spec": {"containers": UNEQUAL},
    },
}
SHARE = IN_LIMITS["ours"]


@pytest.mark.parametrize(
    ("kind", "asks"),
    [
        pytest.param(kind, asks, id=f"{kind}, {name}")
        for kind, spellings in {
            "Job": IN_LIMITS,
            "Pod": IN_LIMITS | IN_ANNOTATIONS,
            "Deployment": {"nvidia": IN_LIMITS["nvidia"]} | IN_ANNOTATIONS,
            "StatefulSet": {"nvidia": IN_LIMITS["nvidia"]},
        }.items()
        for name, asks in spellings.items()
    ],
)
async def test_a_workload_is_charged_what_it_gets(env, kind, asks):
    await env.start(kind, "a", **asks)
    await env.reaches("a", 6144, 20)


@pytest.mark.parametrize("kind", ["Job", "Pod"])
async def test_what_does_not_fit_the_queue_waits_until_another_has_gone(env, kind):
    for name in "ab":
        await env.start(kind, name, **SHARE)
    await env.reaches("ab", 12288, 40)
    await env.start(kind, "m", **SHARE)
    await env.start(kind, "c", limits={names.GPUMEM: "1Gi", names.GPUCORES: 85})
    await env.reaches("ab", 12288, 40, held_back=2)
    await env.kubectl("delete", f"{kind}/a")
    await env.reaches("bm", 12288, 40, held_back=1)


@pytest.mark.parametrize("kind", ["Job", "Pod"])
async def test_an_urgent_workload_preempts_only_as_much_as_it_needs(env, kind):
    await env.start(kind, "a", limits={names.GPUMEM: "2Gi"})
    await env.start(kind, "b", limits={names.GPUMEM: "12Gi"})
    await env.reaches("ab", 14336, 0)
    await env.start(kind, "u", labels=URGENT, **SHARE)
    # A Job is suspended and waits again, but a plain pod is deleted.
    await env.reaches("au", 8192, 20, held_back=kind == "Job")


async def test_each_pod_of_a_group_is_charged_for_its_own_size(env):
    for name, asks in {"a": {"gpumem": "1Gi"}, "b": {"gpumem": "8Gi"}, "launcher": {}}.items():
        await env.start("Pod", name, {KUEUE_COUNT: 3}, labels={KUEUE_GROUP: "group"}, **asks)
    await env.reaches("ab", 9216, 0)
    await env.bound("launcher")


async def test_a_limit_range_s_defaults_are_charged(env):
    item = {"type": "Container", "default": {names.GPUMEM: "2Gi", names.GPUS: "0"}}
    await env.add("v1", "LimitRange", "shares", spec={"limits": [item]})

    async def has_defaults():
        return b"limit-ranger" in (await env.admits(workload("Pod", "probe")) or b"")

    await eventually(has_defaults)
    await env.start("Pod", "p", gpucores=10)
    await env.start("Job", "j", limits={"nvidia.com/gpu": 2, "nvidia.com/gpumem": 2048})
    await env.reaches("pj", 6144, 10)
    # Kueue takes the default count for this one's request, and so charges nothing.
    await env.start("Job", "free", limits={names.GPUS: 1, names.GPUMEM: "8Gi"})
    await env.has_pods_refused("free", "Kueue has charged 0 MiB")
    await env.reaches("pj", 6144, 10)


@pytest.mark.parametrize("kind", ["Job", "StatefulSet"])
async def test_a_template_that_asks_by_annotation_gets_no_pod(env, kind):
    await env.start(kind, "a", gpumem="20Gi")
    await env.has_pods_refused("a", "Kueue has charged 0 MiB")
    assert await env.all() == []


async def test_a_plain_pod_cannot_escape_its_charge(env):
    with pytest.raises(ApiError, match="Kueue cannot charge container app for 50% of a GPU"):
        await env.start("Pod", "half", gpumem="50%")
    await env.start("Pod", "a", gpumem="12Gi")
    await env.reaches("a", 12288, 0)
    await env.start("Pod", "b", limits=LIMITS["nvidia"])
    await env.reaches("a", 12288, 0, held_back=1)
    for edit in ({"annotations": {names.GPUS: "4"}}, {"labels": {kueue.MANAGED: None}}):
        with pytest.raises(ApiError, match="Kueue charges a pod only once"):
            await env.api.patch(paths.named(env.pods, "b"), {"metadata": edit})


async def test_the_manual_s_job_runs(env):
    (job,) = (b for b in nodes(tree(ROOT / "docs/tasks/kueue.md"), "fence") if b.info == "yaml")
    await env.kubectl("apply", "--warnings-as-errors", "-f-", stdin=yaml.safe_load(job.content))
    await env.reaches(["", ""], 8192, 60)
