"""A pod's compute priority reaches its containers' files of limits."""

import json
import struct

import msgspec
import pytest

from gpuslice.gpus.inventory import Gpu
from gpuslice.objects import names
from gpuslice.objects.pod_details import PodDetails
from nodeagent.core.device import Device
from nodeagent.core.settings import NodeSettings
from nodeagent.core.shares import shares_of
from nodeagent.host.files import Host
from nodeagent.host.limiter_files import LimiterFiles
from nodeagent.host.preload_files import PreloadFiles
from nodeagent.loops.limit_injection import LimitInjector
from tests.builders import manifest

DEVICE = Device(id="gpu", vendor="nvidia", model="", memory_bytes=24000 << 20)
GPU = Gpu(id="gpu", vendor="nvidia", model="", memory_mib=24000)
RECORD = {"version": 1, "containers": {"app": [{"gpu": "gpu", "memoryMiB": 4000, "cores": 30}]}}


@pytest.mark.parametrize("claim", ["", "claim-uid"], ids=["share", "claim"])
@pytest.mark.parametrize(
    ("stated", "bits"),
    [
        ({}, 0),
        ({names.COMPUTE_PRIORITY: "high"}, 1),
        ({names.COMPUTE_PRIORITY: "low"}, 2),
        ({names.SPARE: "true"}, 2),
    ],
)
def test_the_priority_is_in_the_container_s_number(tmp_path, claim, stated, bits):
    content = manifest(annotations={names.ALLOCATION: json.dumps(RECORD), **stated})
    pod, host = msgspec.convert(content, PodDetails), Host(tmp_path)
    files = LimiterFiles(host, "/state"), PreloadFiles(host, "/state")
    injector = LimitInjector(*files, NodeSettings(), None)
    if claim:
        shares = [share._replace(claim=claim) for share in shares_of(pod)]
        injector.limit_claimant(pod, shares, [DEVICE], [GPU])
    else:
        injector.edits(pod, "app", [DEVICE], [GPU])
    (limits,) = tmp_path.rglob("limits")
    number, _, _, cores = struct.unpack_from("=4Q", limits.read_bytes(), 96)
    assert (number >> 62, cores) == (bits, 30)
