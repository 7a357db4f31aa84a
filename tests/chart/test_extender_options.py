"""Each option of the extender is a value of the chart."""

import re

import pytest
import typer.main

from extender.options import Options
from gpuslice.runtime.program import command
from tests.autoscaling.environment import POOLS

# They join the chart's own parts, so no value may change them.
FIXED = {
    "--kubeconfig",
    "--scheduler-name",
    "--listen",
    "--tls-cert",
    "--tls-key",
    "--client-ca",
    "--client-name",
    "--own-user-only",
    "--metrics-listen",
    "--webhook-host",
}
NONE_BY_DEFAULT = {
    "manageWholeGpuPods": True,
    "preemption": False,
    "directBind": False,
    "page": False,
    "openMetrics": True,
    "gpuPods": {"runtimeClassName": "nvidia", "tolerations": {"gpu": True}},
    "monitoring": {"hamiMetrics": True},
    "sidecarContainers": ["my-proxy"],
    "takeOverSchedulers": {"*-user-scheduler": True},
    "resourceAliases": {"nvidia.com/vgpu": "nvidia.com/gpu"},
    "timeSlicing": {"nvidia.com/gpu": 4, "nvidia.com/gpu.shared": "6Gi"},
    "autoscaling": {"pools": POOLS},
}


async def test_the_values_reach_every_option_and_the_extender_takes_them(helm):
    arguments = (await helm.render(None, NONE_BY_DEFAULT)).arguments
    program = typer.main.get_command(command(Options))
    given = {each.partition("=")[0] for each in arguments} | FIXED
    assert [p.opts for p in program.params if not given & {*p.opts, *p.secondary_opts}] == []
    program.make_context("gpuslice-extender", arguments)


async def test_the_defaults_are_the_extenders(helm):
    arguments = (await helm.render()).arguments
    program = typer.main.get_command(command(Options))
    with_chart, alone = (program.make_context("", each).params for each in (arguments, []))
    differing = {name for name in alone if with_chart[name] != alone[name]}
    assert differing == {"scheduler_lease", "linger_seconds", "metrics_config", "tickets"}


@pytest.mark.parametrize(
    ("values", "arguments"),
    [
        ({"reserveAfterSeconds": 0}, ["--reserve-after-seconds=0"]),
        ({"reserveAfterSeconds": 2_000_000}, ["--reserve-after-seconds=2000000"]),
        ({"reserveAfterSeconds": None}, []),
        ({"order": "oldest"}, ["--order=oldest"]),
        ({"order": None}, []),
        ({"topology": ["zone", "example.com/rack"]}, ["--topology=zone,example.com/rack"]),
        ({"topology": "zone,rack"}, ["--topology=zone,rack"]),
        ({"topology": []}, ["--topology="]),
        ({"topology": None}, []),
        ({"usageHalfLife": "12h"}, ["--usage-half-life=12h"]),
        ({"usageHalfLife": 0}, ["--usage-half-life=0"]),
        ({"minRunSeconds": 0}, ["--min-run-seconds=0"]),
        ({"reclaimPastBudgetsAfterSeconds": 0}, ["--reclaim-past-budgets-after-seconds=0"]),
        ({"movesPerMinute": 0}, ["--moves-per-minute=0"]),
        ({"autoscaling": None}, []),
        ({"autoscaling": {"pools": {"t4": False}}}, []),
        ({"holdSeconds": 0.5}, ["--hold-seconds=0.5"]),
        ({"certificateSeconds": 86400}, ["--certificate-seconds=86400"]),
        ({"lingerSeconds": 0}, []),
        ({"lingerSeconds": None}, ["--linger-seconds=5"]),
        ({"directBind": False}, ["--no-direct-bind"]),
        ({"directBind": None}, []),
        ({"sidecarContainers": ["a", "b-*"]}, [f"--sidecar-containers={n}" for n in ("a", "b-*")]),
        ({"sidecarContainers": {"a": True, "b": False}}, ["--sidecar-containers=a"]),
        ({"takeOverSchedulers": ["*"]}, ["--take-over-schedulers=*"]),
        ({"resourceAliases": {"a.io/b": "amd.com/gpu"}}, ["--resource-aliases=a.io/b=amd.com/gpu"]),
        ({"resourceAliases": {"a.io/b": False}}, []),
        ({"timeSlicing": {"nvidia.com/gpu": 4}}, ["--time-slicing=nvidia.com/gpu=4"]),
        ({"timeSlicing": None}, []),
    ],
)
async def test_a_value_becomes_its_option(helm, values, arguments):
    """None is also what an upgrade with --reuse-values gives for a newer value."""
    (word,) = [re.sub("[A-Z]", "-", name[:4]) for name in values]
    assert [
        each for each in (await helm.render(None, values)).arguments if word in each
    ] == arguments
