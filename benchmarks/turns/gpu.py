"""The real GPU that is measured."""

import subprocess


def first_gpu() -> list[str]:
    """Returns its UUID, its model and the driver's version."""
    fields = "--query-gpu=uuid,name,driver_version"
    asked = "nvidia-smi", "--id=0", fields, "--format=csv,noheader"
    return subprocess.check_output(asked, text=True).strip().split(", ")
