"""The options that the user gives to the local cluster's extender."""

import asyncio
import itertools
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import typer

from gpuslice.requests.conventions import Conventions
from gpuslice.runtime.errors import Failure
from gpuslice.runtime.options import parse_conventions, parse_seconds_or_never
from gpuslice.runtime.yamlfile import read_yaml
from gpuslice_cli.localcluster.manifests import Manifest, for_autoscaling
from gpuslice_cli.localcluster.processes import python_module

ALWAYS = "--manage-whole-gpu-pods"
OPEN, CLOSED = "--open-metrics", "--no-open-metrics"
_SPARE_WINDOW = "--spare-window-seconds"
_USAGE_ERROR = 2
_REFUSED = {
    "--kubeconfig": "the extender gets the credentials of its service account",
    **dict.fromkeys(
        ("--listen", "--metrics-listen", "--webhook-listen"),
        "it picks free ports, and ready.json names them",
    ),
    **dict.fromkeys(
        ("--tls-cert", "--tls-key", "--client-ca"),
        "its scheduler calls the extender over loopback, without TLS",
    ),
    "--namespace": "its roles and its Secret are in gpuslice-system",
    "--scheduler-name": "its scheduler's profile is named gpuslice",
    "--scheduler-lease": "its one scheduler holds no Lease",
    "--help": "run gpuslice-extender --help",
}


async def check(options: Sequence[str]) -> None:
    """Raises Failure for a bad option, before anything is downloaded or started."""
    for text in _values(options, _SPARE_WINDOW):
        try:
            parse_seconds_or_never(text)
        except typer.BadParameter as error:
            raise Failure(f"{_SPARE_WINDOW}: {error}") from None
    if not (options := for_the_extender(options)):
        return
    for word in options:
        if (name := word.partition("=")[0]) in _REFUSED:
            raise Failure(f"the local cluster cannot pass {name} to the extender: {_REFUSED[name]}")
    # Only the extender knows its options. With an empty kubeconfig it ends once it has read them.
    command = python_module("extender", f"--kubeconfig={os.devnull}", ALWAYS, *options)
    trial = await asyncio.to_thread(
        subprocess.run,
        [str(word) for word in command],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
    )
    if trial.returncode == _USAGE_ERROR:
        message = trial.stderr.split("Error: ", 1)[-1].strip()
        raise Failure(f"the extender refuses its options: {message}")


def objects_for(options: Sequence[str]) -> list[Manifest]:
    """Returns what the options name, and an administrator would have created."""
    classes = {name.strip() for name in _values(options, "--runtime-class")}
    kind = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "simulated"}
    objects: list[Manifest] = [{**kind, "metadata": {"name": name}} for name in classes]
    if file := pools_file_in(options):
        objects += for_autoscaling(read_yaml(file, dict[str, Any]))
    return objects


def pools_file_in(options: Sequence[str]) -> Path | None:
    return next(map(Path, reversed(_values(options, "--autoscaling-config"))), None)


def are_metrics_open(options: Sequence[str]) -> bool:
    """The extender and the simulated agents listen on loopback, so they are open by default."""
    return [OPEN, *(word for word in options if word in (OPEN, CLOSED))][-1] == OPEN


def for_the_agents(options: Sequence[str]) -> list[str]:
    shared = (_SPARE_WINDOW, "--metrics-config")
    given = (f"{name}={text}" for name in shared for text in _values(options, name))
    return [OPEN if are_metrics_open(options) else CLOSED, *given]


def for_the_extender(options: Sequence[str]) -> list[str]:
    """With no value, the agents' option stays, so that the extender refuses it."""
    return [
        word
        for before, word, after in zip(["", *options], options, [*options[1:], None], strict=False)
        if before != _SPARE_WINDOW
        and not (word.startswith(f"{_SPARE_WINDOW}=") or (word == _SPARE_WINDOW and after))
    ]


def conventions_in(options: Sequence[str]) -> Conventions:
    return parse_conventions(
        schedulers=_values(options, "--take-over-schedulers"),
        aliases=_values(options, "--resource-aliases"),
        time_slicing=_values(options, "--time-slicing"),
    )


def _values(options: Sequence[str], name: str) -> list[str]:
    words = [part for word in options for part in word.split("=", word.startswith("--"))]
    return [value for key, value in itertools.pairwise(words) if key == name]
