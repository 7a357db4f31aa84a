"""Judges resizes from the API, with no code of the product's."""

import json
from collections.abc import Mapping

from benchmarks.recount import Count, GpuKey, Json

RESIZED = "admission.gpuslice.io/resized"


def stuck_resizes(
    pods: list[Json],
    allocated: Count,
    reserved: set[GpuKey],
    quota_left: Mapping[str, tuple[int, int]],
) -> set[str]:
    """The running pods whose share is not what they ask for, although it could be."""
    findings = set()
    for pod in pods:
        about, node = pod["metadata"], pod["spec"].get("nodeName")
        written = about.get("annotations", {})
        is_live = pod["status"]["phase"] == "Running" and "deletionTimestamp" not in about
        if not is_live or "admission.gpuslice.io/resize" not in written:
            continue
        grants = json.loads(written["gpuslice.io/allocation"])["containers"]["app"]
        memory = int(written["gpuslice.io/gpumem"]) - grants[0]["memoryMiB"]
        cores = int(written["gpuslice.io/gpucores"]) - grants[0]["cores"]
        left = quota_left.get(about["namespace"], (1 << 40, 1 << 40))
        gpus = [(node, grant["gpu"]) for grant in grants]
        has_room = (
            memory * len(gpus) <= left[0]
            and cores * len(gpus) <= left[1]
            and all(
                gpu not in reserved
                and allocated.memory[gpu] + memory <= allocated.capacity[gpu]
                and allocated.cores[gpu] + cores <= 100
                for gpu in gpus
            )
        )
        if min(memory, cores) < 0 or (max(memory, cores) > 0 and has_room):
            findings.add(f"pod {about['name']} could be resized, but was not")
    return findings
