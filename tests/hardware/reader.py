"""The agent's process that reads the GPUs."""

import contextlib
import ctypes
import json
import re
import subprocess
import sys
from pathlib import Path


@contextlib.contextmanager
def readings(every_seconds=1):
    """Gives an endless series of rounds, each a dictionary of the GPUs by their ids."""
    ctypes.CDLL("libnvidia-ml.so.1")
    nvml = re.search(r"/\S*/libnvidia-ml\.so", Path("/proc/self/maps").read_text())[0]
    settings = {"nvidiaDriverRoot": str(Path(nvml).parent)}
    order = {"backend": "nvidia", "settings": settings, "host_root": "/"}
    command = [sys.executable, "-m", "nodeagent.devices.child"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdin.write(json.dumps(order | {"every_seconds": every_seconds}).encode())
        child.stdin.close()
        try:
            yield (_gpus(each) for each in map(json.loads, child.stdout) if isinstance(each, dict))
        finally:
            child.kill()


def _gpus(reading):
    assert (reading["problem"], reading["incidents"]) == ("", {})
    return {gpu["id"]: gpu for gpu in reading["gpus"].values()}
