"""A bad setting stops a service at once, with the cause."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from tests.cli import forked

BIN = Path(sys.executable).parent


@pytest.fixture(autouse=True)
def bad_files(tmp_path):
    (tmp_path / "broken").write_text("clusters: [")
    (tmp_path / "prose").write_text("some words")


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("--policy=tight", "'tight' is not one of 'binpack', 'spread'"),
        ("--listen=8888", "--listen: '8888' is not HOST:PORT"),
        ("--listen=:8888", "give all of --tls-cert, --tls-key and --client-ca"),
        ("--client-ca=prose", "give all of --tls-cert, --tls-key and --client-ca"),
        ("--scheduler-lease=kube-scheduler", "is not NAMESPACE/NAME"),
        ("--metrics-listen=127.0.0.1:99999", "is not HOST:PORT"),
        ("--hold-seconds=30s", "'30s' is not a number of seconds"),
        ("--hold-seconds=0", "above 0"),
        ("--scheduler-name=My Scheduler", "is not a name"),
        ("--kubeconfig=missing", "cannot use the kubeconfig missing"),
        ("--kubeconfig=broken", "cannot use the kubeconfig broken"),
        ("--kubeconfig=prose", "cannot use the kubeconfig prose"),
        ("--policy=Spread", "not in a pod"),
    ],
)
async def test_the_extender(tmp_path, argument, cause):
    words = "gpuslice-extender", argument
    stopped_with(cause, *await forked("extender", words, {}, prepare=partial(os.chdir, tmp_path)))


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("--config=missing", "cannot read missing"),
        ("--config=broken", "broken, line 1"),
        ("--host-root=missing", "does not exist"),
        ("--read-seconds=0", "above 0"),
        ("--kubeconfig=prose", "cannot use the kubeconfig prose"),
    ],
)
async def test_the_agent(tmp_path, argument, cause):
    words = "gpuslice-agent", "--node=a", argument
    stopped_with(cause, *await forked("nodeagent", words, {}, prepare=partial(os.chdir, tmp_path)))


@pytest.mark.parametrize("program", ["gpuslice-extender", "gpuslice-agent --node=a"])
def test_the_installed_programs(tmp_path, program):
    name, *options = program.split()
    command = BIN / name, *options, "--kubeconfig=prose"
    done = subprocess.run(command, cwd=tmp_path, env={}, capture_output=True)
    stopped_with("cannot use the kubeconfig prose", done.returncode, done.stdout, done.stderr)


def stopped_with(cause, status, _, errors):
    assert status
    assert cause in errors.decode()
    assert b"Traceback" not in errors
