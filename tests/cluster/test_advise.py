"""gpuslice advise, on a real Prometheus that has been given six hours of history."""

import time

import pytest

from tests.cluster.environment import gpus, shares
from tests.debian import debian_source
from tests.prometheus import backfill, prometheus

pytestmark = pytest.mark.skipif(not debian_source(), reason="Prometheus comes from Debian")

MIB = 1 << 20
MINUTES = 360


def history(namespace):
    """By pod: its namespace, GPU, share, first and last minute, and its use at each."""
    idle = {
        f"notebook-7bc9b8498d-wp8q{n}": (namespace, f"gpu-{n}", 20000, 0, MINUTES, lambda _: 2000)
        for n in (4, 5, 6, 7)
    }
    return idle | {
        "notebook-5d8f7c6b9-bcdfg": (
            namespace,
            "gpu-4",
            20000,
            0,
            60,
            lambda at: 4000 * (at == 30),
        ),
        "trainer-0": (namespace, "gpu-0", 8000, 0, MINUTES, lambda at: 7990 if at >= 180 else 6000),
        "steady": (namespace, "gpu-0", 8000, 0, MINUTES, lambda _: 6500),
        "new": (namespace, "gpu-1", 20000, MINUTES - 10, MINUTES, lambda _: 100),
        "theirs": ("other", "gpu-2", 20000, 0, MINUTES, lambda _: 100),
    }


def as_lines(pods):
    now, series = int(time.time()), {}
    for pod, (namespace, gpu, share, first, last, used) in pods.items():
        labels = f'{{namespace="{namespace}",pod="{pod}",container="app",node="a",gpu="{gpu}"}}'
        minutes = range(first, last + 1)
        series[f"gpuslice_container_memory_used_bytes{labels}"] = {at: used(at) for at in minutes}
        for name in ("share", "limit"):
            series[f"gpuslice_container_memory_{name}_bytes{labels}"] = dict.fromkeys(
                minutes, share
            )
        series[f'gpuslice_gpu_memory_capacity_bytes{{node="a",gpu="{gpu}"}}'] = {MINUTES: 24000}
    return (
        f"{name} {mib * MIB} {now - (MINUTES - at) * 60}\n"
        for name in sorted(series)
        for at, mib in series[name].items()
    )


async def test_what_to_shrink_what_to_grow_and_what_that_frees(env, tmp_path):
    await backfill(tmp_path, as_lines(history(env.namespace)))
    port = env.cluster.ports.take()
    server = await env.stack.enter_async_context(prometheus(tmp_path, port, {}))
    await env.add_nodes(a=gpus(2))
    await env.run("notebook-7bc9b8498d-wp8q4", gpumem=20000)
    await env.run("trainer-0", gpumem=8000)
    await env.run("steady", gpumem=8000)
    applied = await env.answer("advise", f"--prometheus={server.url}", "--since=6h", "--apply")
    assert [each["workload"] for each in applied["items"]] == ["notebook", "trainer"]
    assert [shares(pod)["app"] for pod in await env.all()] == [[4864], [8000], [10240]]

    user = await env.user()
    await env.stop_extender()

    advice = await env.answer(
        "advise", f"--prometheus={server.url}/graph", "--since=6 Hours", kubeconfig=user
    )
    assert [
        (e["workload"], e["finding"], e["pods"], e["peakMiB"], e["suggestedMiB"])
        for e in advice["items"]
    ] == [
        ("notebook", "oversized", 4, 4000, 4864),
        ("trainer", "at-limit", 1, 7990, 10240),
    ]
    assert advice["items"][1]["atLimitRatio"] == pytest.approx(0.5, abs=0.02)
    assert (advice["cardsFreed"], advice["workloadsJudged"], advice["workloadsTooYoung"]) == (
        3,
        3,
        1,
    )

    # The pod "new" is ten minutes old, and the default is to look back for a week.
    for least, too_young in (("1m", 0), ("8m", 0), ("12m", 1)):
        young = await env.answer("advise", f"--prometheus={server.url}", f"--min-history={least}")
        assert (young["workloadsJudged"], young["workloadsTooYoung"]) == (4 - too_young, too_young)

    shown = await env.gpuslice("advise", "-A", GPUSLICE_PROMETHEUS=f"127.0.0.1:{port}")
    assert "theirs" in shown
    assert "that would free 4 GPUs" in shown
    for arguments, cause in (
        ([], "name your Prometheus"),
        ([f"--prometheus={server.url}"], "in the namespace default; try -A"),
        ([f"--prometheus={server.url}/wrong"], "answers 404"),
        ([f"--prometheus=http://me:secret@127.0.0.1:{env.cluster.ports.take()}"], "no answer"),
    ):
        refusal = await env.gpuslice("advise", *arguments, status=1)
        assert (cause in refusal, "secret" in refusal, refusal.count("\n")) == (True, False, 1)
    assert "7d" in await env.gpuslice("advise", "--since=7", status=2)
