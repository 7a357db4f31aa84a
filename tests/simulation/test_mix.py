"""A few seeds of the mix. make test-simulation runs the rest."""

import subprocess
import sys
from pathlib import Path

from tests.simulation.mix import FEATURES


def simulate(*arguments):
    """Runs in a process of its own, since only that can fix the order of sets."""
    command = [sys.executable, "-m", "tests.simulation", "--workers=1", *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()


def test_every_check_holds_in_the_mix():
    reports = simulate("--seeds=4", "--placements=100")
    assert [report.partition(":")[0] for report in reports[:-1]] == [
        f"seed {seed} passed" for seed in range(4)
    ]


def test_a_seed_gives_the_same_run_each_time():
    arguments = "--seed=1", "--placements=30", "--only", *FEATURES
    first, second = simulate(*arguments)[0], simulate(*arguments)[0]
    assert "digest" in first
    assert first == second
