"""Prints what amdsmi knows of each GPU, and exits.

A process that has used amdsmi keeps the amdgpu module from being unloaded, so none stays.
"""

import contextlib
import json
import os
import sys
from collections.abc import Callable
from typing import Any


def _ask(call: Callable[..., Any], *arguments: Any) -> Any:
    with contextlib.suppress(Exception):
        return call(*arguments)


def describe() -> dict[int, dict[str, Any]]:
    """Describes each GPU, by the number of its render node."""
    import amdsmi

    amdsmi.amdsmi_init()
    gpus = {}
    for handle in amdsmi.amdsmi_get_processor_handles():
        if nodes := _ask(amdsmi.amdsmi_get_gpu_enumeration_info, handle):
            name = (_ask(amdsmi.amdsmi_get_gpu_asic_info, handle) or {}).get("market_name", "N/A")
            vram = _ask(amdsmi.amdsmi_get_gpu_memory_total, handle, amdsmi.AmdSmiMemoryType.VRAM)
            unnamed = name == "N/A" or name.startswith("0x")
            gpus[nodes["drm_render"]] = {"name": "" if unnamed else name, "vram": vram or 0}
    return gpus


if __name__ == "__main__":
    # The wrapper must match the library, so ROCm's own copy comes first.
    sys.path.insert(0, f"{os.environ['ROCM_HOME']}/share/amd_smi")
    answer = os.fdopen(os.dup(1), "w")
    # amdsmi prints its complaints to standard output.
    os.dup2(2, 1)
    with answer:
        json.dump(describe(), answer)
