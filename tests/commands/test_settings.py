"""A bad setting stops a service at once, with the cause."""

import subprocess
import sys
from pathlib import Path

import pytest

BIN = Path(sys.executable).parent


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
def test_the_extender(tmp_path, argument, cause):
    stops_with(cause, tmp_path, "gpuslice-extender", argument)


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
def test_the_agent(tmp_path, argument, cause):
    stops_with(cause, tmp_path, "gpuslice-agent", "--node=a", argument)


def stops_with(cause, tmp_path, program, *arguments):
    (tmp_path / "broken").write_text("clusters: [")
    (tmp_path / "prose").write_text("some words")
    done = subprocess.run(
        [BIN / program, *arguments], cwd=tmp_path, env={}, capture_output=True, text=True
    )
    assert done.returncode
    assert cause in done.stderr
    assert "Traceback" not in done.stderr
