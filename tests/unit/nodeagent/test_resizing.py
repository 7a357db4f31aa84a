"""The agent lets a limit fall before it says so."""

import struct
import time

import msgspec
import pytest

from gpuslice.gpus.allocation import Allocation, Grant
from gpuslice.objects import names
from gpuslice.objects.pod_details import PodDetails
from gpuslice.objects.units import MIB
from nodeagent.core.usage import Usage, Use
from nodeagent.host.files import Host
from nodeagent.host.limiter_files import LimiterFiles
from nodeagent.limiter.formats import Limits, encode_limits
from nodeagent.loops.pod_cache import PodCache
from nodeagent.loops.resizing import Resizing
from tests.builders import inventory, manifest

GPUS = inventory(10000).gpus


class Node:
    def __init__(self, folder):
        self.file = folder / "state/containers/u/app/limits"
        self.file.parent.mkdir(parents=True)
        self.file.write_bytes(encode_limits([Limits("gpu-0", 8000 * MIB, 8000 * MIB, 30)]))
        self.files, self.pods = LimiterFiles(Host(folder), "/state"), PodCache()
        self.restart()

    def restart(self):
        self.resizing = Resizing(self.files, self.pods, stale_seconds=60)

    def edit(self, token, allocated=8000, **asks):
        record = Allocation(1, {"app": [Grant("gpu-0", allocated, 30)]}).encode()
        content = manifest(
            annotations={names.ALLOCATION: record, names.RESIZE: token},
            spec={"nodeName": "n"},
            **{"gpucores": 30} | asks,
        )
        content["metadata"]["uid"] = "u"
        running = {"name": "app", "containerID": "containerd://c", "state": {"running": {}}}
        content["status"] = {"phase": "Running", "containerStatuses": [running]}
        self.pods.changed(msgspec.json.decode(msgspec.json.encode(content), type=PodDetails))

    def read(self, mib, age=0):
        """Gives the share and the cores in the file, the cap, and what the extender is told."""
        uses = [Use(share, mib and mib * MIB, None) for share in self.pods.shares_on("gpu-0")]
        self.resizing.update(GPUS, {"gpu-0": Usage(GPUS[0], time.monotonic() - age, uses, 0, 0)})
        share, limit, cores = struct.unpack_from("=3q", self.file.read_bytes(), 104)
        assert share == limit
        (cap,) = self.resizing.with_own_caps([])
        return share // MIB, cores, cap.bytes // MIB, self.resizing.shrunk


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


def test_a_growth_counts_only_once_it_is_allocated(node):
    node.edit("1", gpumem=9000)
    assert node.read(100) == (8000, 30, 8000, ())
    node.edit("1", 9000, gpumem=9000)
    assert node.read(100) == (9000, 30, 9000, ())


def test_a_shrink_is_told_only_after_a_reading_that_follows_the_fall(node):
    node.edit("1", gpumem=4000, gpucores=10)
    for used, age in ((4001, 0), (None, 0), (100, 61)):
        assert node.read(used, age) == (8000, 30, 8000, ())
    assert node.read(4000) == (4000, 10, 4000, ())
    # It took more at the last moment.
    assert node.read(5000) == (4000, 10, 4000, ())
    assert node.read(4000) == (4000, 10, 4000, ("u 1",))


def test_a_new_agent_raises_no_limit_that_has_fallen_until_the_edit_is_undone(node):
    node.edit("1", gpumem=4000)
    node.read(100)
    node.restart()
    assert node.read(None)[0] == 4000
    node.edit("2", gpumem=8000)
    assert node.read(100) == (8000, 30, 8000, ())
