"""Reads the autoscaling file."""

from pathlib import Path
from typing import Any

from gpuslice.autoscaling.pools import Pools
from gpuslice.runtime.errors import Failure
from gpuslice.runtime.yamlfile import read_yaml


def read_pools(path: Path) -> Pools:
    try:
        return Pools(read_yaml(path, dict[str, Any]))
    except ValueError as error:
        raise Failure(f"{path}: {error}") from None
