"""The labels of the limiter's files. Root can store them even where no policy is loaded."""

import errno
import os

import pytest

from nodeagent.core.device import Device
from nodeagent.core.settings import NodeSettings
from nodeagent.host.files import Host
from nodeagent.host.limiter_files import LimiterFiles
from nodeagent.host.preload_files import PreloadFiles
from nodeagent.loops.limit_injection import LimitInjector
from tests.unit.nodeagent.shares import share
from tests.unit.nodeagent.test_claims import shares

GPU = Device(id="gpu", vendor="nvidia", model="A10", memory_bytes=24000 << 20)
LABEL = "system_u:object_r:container_file_t:s0"


def label_of(path):
    if "security.selinux" not in os.listxattr(path, follow_symlinks=False):
        return None
    return os.getxattr(path, "security.selinux", follow_symlinks=False).decode().rstrip("\0")


def files_in(host):
    return LimiterFiles(Host(host.root), "/var/lib/gpuslice")


def preload_in(host):
    return PreloadFiles(Host(host.root), "/var/lib/gpuslice")


def all_that_containers_get(host):
    files, claimants = files_in(host), shares(4000, 1000)
    files.install()
    edits = files.prepare([share("a")], [GPU]) + files.mounts_for_claim("team", GPU)
    preload_in(host).install()
    edits += preload_in(host).edits({"A": "1"}, has_limiter=True)
    files.prepare_claimant(claimants, [GPU], is_limited=True)
    mounted = [host.root / mount.host_path[1:] for mount in edits.mounts if not mount.type]
    paths = [*mounted, *(path for each in mounted for path in each.rglob("*"))]
    assert {"libgpuslice.so", "ledger", "limits", "libpreload.so"} <= {path.name for path in paths}
    return [host.root / "var/lib/gpuslice", *paths]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may set a label")
@pytest.mark.parametrize("enforce", [0, 1])
def test_all_that_a_container_gets_has_the_shared_label(host, enforce):
    host.write("sys/fs/selinux/enforce", enforce)
    before = label_of(host.root)
    assert {label_of(path) for path in all_that_containers_get(host)} == {LABEL}
    assert label_of(host.root / "var/lib") == before


def test_a_node_without_selinux_gets_no_label(host):
    assert {label_of(path) for path in all_that_containers_get(host)} == {label_of(host.root)}


@pytest.mark.parametrize(("enforce", "enforcement"), [(0, "limiter"), (1, "watchdog")])
def test_a_policy_that_lacks_the_type(host, monkeypatch, caplog, enforce, enforcement):
    def refuse(*_, **__):
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))

    monkeypatch.setattr(os, "setxattr", refuse)
    host.write("sys/fs/selinux/enforce", enforce)
    injector = LimitInjector(files_in(host), preload_in(host), NodeSettings(), None)
    assert injector.enforcement_on(GPU) == enforcement
    assert ("SELinux is enforcing" in caplog.text) == bool(enforce)
