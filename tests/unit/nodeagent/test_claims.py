"""Dividing a claim, and what is published and stored for it."""

import os
import re

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuslice.allocations.claims import Claimed, device_name
from gpuslice.objects.pod_details import PodDetails
from gpuslice.objects.units import MIB
from nodeagent.core.claimed import Prepared, check_room, claim_shares, with_pools_divided
from nodeagent.core.slices import semver
from nodeagent.core.startcheck import Refusal
from nodeagent.core.usage import Usage, Use
from nodeagent.core.watchdog import excesses
from nodeagent.host.files import Host
from nodeagent.host.limiter_files import LimiterFiles
from nodeagent.host.state_files import ClaimRecords
from tests.builders import container, manifest, on_claim
from tests.unit.nodeagent.shares import GPU


def claim(mib, uid="uid", cores=0):
    return Prepared(1, "team", "claim", uid, (Claimed("gpu", GPU.id, mib, cores, GPU.memory_mib),))


def shares(mib, *stated):
    pods = [
        manifest(f"p{n}", spec=on_claim("claim"), **{"gpumem": each} if each else {})
        for n, each in enumerate(stated)
    ]
    for each in pods:
        each["metadata"] |= {"namespace": "team", "uid": each["metadata"]["name"]}
    return list(claim_shares([claim(mib)], msgspec.convert(pods, list[PodDetails])))


@pytest.mark.parametrize(
    ("version", "wanted"),
    [
        ("1", "1.0.0"),
        ("", "0.0.0"),
        ("535.104.05", "535.104.5"),
        ("6.8.5-2009582.22.04", "6.8.5"),
        ("v3.07", "3.7.0"),
    ],
)
def test_driver_versions(version, wanted):
    assert semver(version) == wanted


@given(st.text())
def test_any_text_gives_a_version_and_a_device_name(text):
    assert re.fullmatch(r"((0|[1-9][0-9]{0,17})\.){3}", semver(text) + ".")
    assert re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", device_name(text))


@given(st.integers(1, 24000), st.lists(st.integers(0, 30000), min_size=1, max_size=6))
def test_the_shares_of_a_claim_never_come_to_more_than_it(mib, stated):
    found = shares(mib, *stated)
    assert sum(each.memory for each in found) <= mib * MIB
    assert [each.limit for each in found] == [min(each or mib, mib) * MIB for each in stated]


@given(st.lists(st.integers(0, 9000), min_size=2, max_size=5))
def test_pods_that_state_nothing_are_over_only_by_what_they_exceed_together(used):
    pooled = shares(12000, *[0] * len(used))
    uses = [Use(share, mib * MIB, None) for share, mib in zip(pooled, used, strict=True)]
    over = excesses(with_pools_divided(Usage(GPU, 1, uses, 0, 0)), 0)
    assert round(sum(each.bytes for each in over) / MIB) == max(sum(used) - 12000, 0)
    assert not over or over[0].use.memory == max(used) * MIB


def test_a_claim_that_would_overbook_is_refused():
    check_room(claim(12000, cores=50), [claim(12000, "other", 50)])
    for other in (claim(12001, "other"), claim(1, "other", 51)):
        with pytest.raises(Refusal, match="would be overbooked"):
            check_room(claim(12000, cores=50), [other])


def test_a_damaged_record_is_kept(tmp_path):
    records = ClaimRecords(tmp_path)
    records.write(claim(1000))
    (tmp_path / "torn.json").write_text("{")
    assert {uid: each.gpus for uid, each in records.read().items()} == {
        "uid": claim(1000).gpus,
        "torn": (),
    }
    assert (tmp_path / "torn.json").read_text() == "{"


def test_the_agent_reads_a_ledger_inside_its_container_and_follows_no_link_there(tmp_path):
    files, (share,) = LimiterFiles(Host(tmp_path), "/state"), shares(4000, 1000)
    share = share._replace(container_id="c0ffee")
    assert files.account(share) is None
    for pid, cgroup in ((1, "crio-conmon-c0ffee.scope"), (2, "other"), (3, "crio-c0ffee.scope")):
        (tmp_path / f"proc/{pid}/root/.gpuslice/ledgers").mkdir(parents=True)
        (tmp_path / f"proc/{pid}/cgroup").write_text(f"0::/{cgroup}")
    (elsewhere := tmp_path / "elsewhere").write_bytes(bytes(10000))
    (ledger := tmp_path / "proc/3/root/.gpuslice/ledgers/p0_app").symlink_to(elsewhere)
    assert files.account(share) is None
    elsewhere.replace(ledger)
    assert files.account(share).bytes == 0
    ledger.unlink()
    os.mkfifo(ledger)
    assert files.account(share) is None


def test_a_claim_that_the_scheduler_has_made_for_a_limit_has_its_pod_and_containers():
    resource = "deviceclass.resource.kubernetes.io/gpu.gpuslice.io"
    containers = [container("plain"), container("app", {resource: 1})]
    written = manifest(spec={"containers": containers}, **{"gpumem.app": 1000})
    written["metadata"] |= {"namespace": "team", "uid": "p0"}
    made = claim(4000)
    mapping = {"containerName": "app", "resourceName": resource}
    written["status"] = {
        "extendedResourceClaimStatus": {
            "resourceClaimName": made.name,
            "requestMappings": [mapping | {"requestName": made.gpus[0].request}],
        }
    }
    pod = msgspec.convert(written, PodDetails)
    assert made.pods_among([pod]) == [pod]
    (share,) = claim_shares([made], [pod])
    assert (share.container, share.memory >> 20) == ("app", 1000)
