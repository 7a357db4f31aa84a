"""The local cluster's Prometheus, from which report and advise read."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

from gpuslice_cli.localcluster.processes import flags
from gpuslice_cli.localcluster.programs import fetch

_NAME = "prometheus"
# A small fleet is scraped often, so that the demo soon has something to report.
_FEW_NODES, _QUICK_SECONDS, _USUAL_SECONDS = 50, 5, 30


async def find_program(beside: str) -> str:
    """Returns the one in that program's folder, on PATH or from conda-forge."""
    found = shutil.which(_NAME, path=Path(beside).parent) or shutil.which(_NAME)
    return found or str(await fetch(_NAME, [_NAME], lambda _: None, [_NAME]) / "bin" / _NAME)


def arguments(folder: Path, address: str, targets: Sequence[str], nodes: int) -> list[str]:
    """Writes its settings into that folder, and returns its command line."""
    config = folder / "prometheus.json"
    seconds = _QUICK_SECONDS if nodes <= _FEW_NODES else _USUAL_SECONDS
    settings = {
        "global": {"scrape_interval": f"{seconds}s", "scrape_timeout": f"{seconds}s"},
        "scrape_configs": [{"job_name": "gpuslice", "static_configs": [{"targets": targets}]}],
    }
    config.write_text(json.dumps(settings))
    return flags(
        {
            "config.file": config,
            "storage.tsdb.path": folder / "prometheus",
            "web.listen-address": address,
            # By default, any web page could read it through the user's browser.
            "web.cors.origin": "none",
        }
    )
