import shutil
import subprocess

import pytest


@pytest.fixture(scope="session")
def smi():
    """Asks nvidia-smi for fields, and gives a row for each card."""

    def query(fields, **options):
        command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
        done = subprocess.run(command, capture_output=True, text=True, **options)
        return [] if done.returncode else [row.split(", ") for row in done.stdout.splitlines()]

    if not shutil.which("nvidia-smi") or not query("uuid"):
        pytest.skip("needs an NVIDIA card")
    return query
