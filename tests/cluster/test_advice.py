"""why and the page name the same causes, and the real scheduler takes each remedy."""

import asyncio

import pytest
from playwright.async_api import expect

from gpuslice.objects import names
from tests.browser import has_chromium
from tests.builders import container, manifest
from tests.cluster import fleets
from tests.cluster.advice import advice_for, follow, kinds_in, rows_on_the_page
from tests.cluster.environment import gpus
from tests.cluster.pages import needs_chromium, page_in_a_new_browser, tile
from tests.cluster.teams import new_team
from tests.waiting import eventually

GPUMEM_QUOTA = "limits.gpuslice.io/gpumem"


async def browser_shows(env, name, answer):
    causes = [obstacle["text"] for obstacle in answer["obstacles"]]
    async with page_in_a_new_browser() as page:
        await page.goto(env.cluster.page_url)
        row = page.locator("#waiting li", has_text=f"{env.namespace}/{name}")
        for text in filter(None, (*causes, *answer["changes"], answer["waitsFor"])):
            await expect(row).to_contain_text(text)


async def tried(env, *pods, row=None):
    """Returns the advice for the pods, after each of its remedies has placed them."""
    for pod in pods:
        await env.submit(pod)
    answer = await advice_for(env, pods[-1]["metadata"]["name"], row)
    assert list(await rows_on_the_page(env)).count(row or pods[0]["metadata"]["name"]) == 1
    if has_chromium():
        await browser_shows(env, row or pods[0]["metadata"]["name"], answer)
    await asyncio.gather(*(env.delete(pod["metadata"]["name"]) for pod in pods))
    for remedy in answer["changes"]:
        await follow(env, pods, remedy)
    return answer


def requesting(**requests):
    return {"containers": [container(resources={"requests": requests})]}


async def test_full_gpus_are_a_cause_and_it_says_what_the_pod_waits_for(env):
    await env.add_nodes(a=gpus())
    await env.running("first", gpus=1)
    answer = await tried(env, manifest(gpumem=4000))
    assert (kinds_in(answer), answer["changes"]) == ({"room"}, [])
    assert answer["waitsFor"] == "pods to end, such as those on gpu-0 of a"


async def test_too_large_and_over_its_quota(env):
    await env.add_nodes(a=gpus())
    await env.quota("team", {GPUMEM_QUOTA: "10000"})
    answer = await tried(env, manifest(gpumem=30000))
    assert kinds_in(answer) == {"cards", "quota"}
    assert answer["changes"] == [
        "set gpuslice.io/gpumem: 10000Mi",
        f"set gpuslice.io/gpumem: 24000Mi, and raise {GPUMEM_QUOTA} of team to 24000Mi",
    ]


async def test_only_the_quota_is_blamed_although_few_of_many_nodes_have_four_gpus(env):
    small = {f"small-{number}": gpus(model=f"Model {number}") for number in range(40)}
    await env.add_nodes(**small, wide=gpus(4))
    await env.quota("team", {"limits.gpuslice.io/gpus": "2"})
    answer = await tried(env, manifest(gpus=4))
    assert (kinds_in(answer), len(answer["changes"])) == ({"quota"}, 2)
    (cause,) = (await tried(env, manifest(gpumem=1000, model="B200")))["obstacles"]
    assert cause["text"].count("Model") == 40


async def test_no_size_is_advised_that_a_limit_range_refuses(env):
    await env.add_nodes(a=gpus())
    await env.running("first", gpumem=22000)
    pod = manifest(gpumem=8000)
    assert (await tried(env, pod))["changes"] == ["set gpuslice.io/gpumem: 2000Mi"]
    limits = [{"type": "Container", "min": {names.GPUMEM: "4Gi"}}]
    await env.add("v1", "LimitRange", "sizes", spec={"limits": limits})

    async def is_enforced():
        return not await env.admits(manifest(gpumem=2000))

    await eventually(is_enforced)
    answer = await tried(env, pod)
    assert (answer["changes"], bool(answer["waitsFor"])) == ([], True)


async def test_no_size_is_advised_that_only_a_reserved_gpu_has(env):
    await env.restart_extender("--reserve-after-seconds=1")
    await env.add_nodes(a=gpus())
    await env.running("first", gpumem=12000)
    await env.create("whole", gpus=1)
    await env.metric_reaches(1, "gpu_reserved")
    answer = await tried(env, manifest(gpumem=16000))
    assert (kinds_in(answer), answer["changes"]) == ({"room"}, [])
    answer = await tried(env, manifest(gpumem=4000))
    assert (kinds_in(answer), answer["changes"]) == ({"reservation"}, [])
    assert answer["waitsFor"] == "the pod for which the GPUs are reserved to start"


async def test_the_largest_size_is_advised_beside_a_cordoned_gpu(env):
    await env.add_nodes(h100=gpus(4, 81000), t4=gpus(1, 10816))
    for number, size in enumerate((70000, 49152, 60000)):
        await env.running(f"neighbour-{number}", gpumem=size, gpu_id=f"gpu-{number}")
    await env.gpuslice("cordon", "h100", "gpu-3")
    await fleets.extender_knows_all(env)
    answer = await tried(env, manifest(gpumem=200000))
    assert answer["changes"][0] == "set gpuslice.io/gpumem: 31848Mi"


@pytest.mark.parametrize(
    ("asks", "kind"),
    [
        ({"gpumem": 9000}, "quota"),
        ({"spec": requesting(cpu="40")}, "cpu"),
        ({"model": "B200"}, "cards"),
    ],
)
async def test_a_complete_gang_is_told_what_it_lacks_in_one_row(env, asks, kind):
    await env.add_nodes(a=gpus(2), b=gpus(2))
    await env.quota("team", {GPUMEM_QUOTA: "20000"})
    asks = {"gang": "train", "gang_size": 4, "gpumem": 1000} | asks
    answer = await tried(env, *(manifest(f"train-{n}", **asks) for n in range(4)), row="train")
    assert kinds_in(answer) == {"gang", kind}
    assert answer["changes"][0].startswith("for each member like")


@needs_chromium
async def test_the_page_says_that_a_pod_waits_because_of_its_guarantee(env):
    other = await new_team(env, gpumem=0)
    await env.add_nodes(a=gpus())
    await other.running("borrower", gpumem=20000)
    await env.create("pod", gpumem=8000)
    for number in range(2):
        await env.create(f"member-{number}", gang="pair", gang_size=2, gpumem=30000)
    assert "guarantee" in kinds_in(await advice_for(env, "pod"))
    async with page_in_a_new_browser() as page:
        await page.goto(env.cluster.page_url)
        rows = page.locator("#waiting li")
        own = rows.filter(has_text="its namespace has no guarantee")
        await expect(own).to_contain_text("gpuslice.io/guaranteed-gpumem: 8000Mi")
        await expect(rows.filter(has_text="/pair")).to_contain_text("2 members pending")
        await expect(rows).to_have_count(2)
        await expect(tile(page, "Pending")).to_have_text("3")
