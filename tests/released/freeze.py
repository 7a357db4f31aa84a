"""Freezes a release. From this repository's folder tests, with the Python of that release:

RELEASE/.venv/bin/python -m released.freeze VERSION
"""

import asyncio
import sys
import tempfile
from pathlib import Path

from . import (
    chart_values,
    commands,
    facts,
    kubernetes_names,
    limiter_layout,
    metrics,
    samples,
    services,
)


async def _routes(folder):
    async with services.started(folder) as urls:
        return await services.routes(urls, services.possible_routes())


def freeze(version, scratch):
    # The samples need the stand-in GPU from the release's own tests.
    sys.path.insert(0, str(facts.ROOT))
    from .write_samples import write_samples

    files = {
        "names.txt": facts.dump(kubernetes_names.current()),
        "commands.txt": facts.dump(commands.current()),
        "values.txt": facts.dump(chart_values.current()),
        "metrics.txt": facts.dump(metrics.current()),
        "routes.txt": facts.dump(asyncio.run(_routes(scratch))),
        "limiter.txt": facts.dump(limiter_layout.current(scratch)),
        "samples.json": samples.as_text(write_samples(scratch)),
    }
    (folder := facts.FROZEN / version).mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text)
    print(f"Froze {facts.ROOT} in {folder}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory(prefix="gpuslice-") as temporary:
        freeze(sys.argv[1], Path(temporary))
