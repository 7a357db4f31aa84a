"""Reads the autoscaling file."""

from pathlib import Path
from typing import Any

from gpuslice.errors import Failure
from gpuslice.model.pools import Pools
from gpuslice.yamlfile import read_yaml


def read_pools(path: Path) -> Pools:
    try:
        return Pools(read_yaml(path, dict[str, Any]))
    except ValueError as error:
        raise Failure(f"{path}: {error}") from None
