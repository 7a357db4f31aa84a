"""AMD's masks of compute units. ROCm ignores one that is not valid, and says nothing."""

import json
import re

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuslice.gpus.inventory import Gpu
from gpuslice.objects.pod_details import PodDetails
from nodeagent.core.device import Device, Units
from nodeagent.core.masks import choose_parts, mask_variable
from nodeagent.core.settings import NodeSettings
from nodeagent.host.files import Host
from nodeagent.host.limiter_files import LimiterFiles
from nodeagent.host.preload_files import PreloadFiles
from nodeagent.loops.limit_injection import LimitInjector
from tests.builders import container, manifest
from tests.standins.host import MI300X, RX_7900_XTX, STRIX_HALO

HALO, SPX, CPX = Units(40, 2, 1), Units(304, 8, 1), Units(38, 1, 1)


def units_in(variable):
    ranges = re.fullmatch(r"0:(\d+(-\d+)?(,\d+(-\d+)?)*)", variable)[1].split(",")
    ends = [[int(end) for end in each.split("-")] for each in ranges]
    return [unit for each in ends for unit in range(each[0], each[-1] + 1)]


@pytest.mark.parametrize(
    ("model", "partitions", "wanted"),
    [(STRIX_HALO, 1, HALO), (MI300X, 1, SPX), (MI300X, 8, CPX), (RX_7900_XTX, 1, Units(96, 2, 1))],
)
async def test_the_steps_of_real_gpus(host, discover, model, partitions, wanted):
    host.add_amd(model, partitions=partitions)
    assert next(iter((await discover()).devices.values())).units == wanted


@given(
    st.sampled_from([HALO, SPX, CPX]),
    st.lists(st.integers(-8, 99).filter(lambda n: not 0 <= n < 5)),
)
def test_masks_stay_valid_and_disjoint_as_containers_come_and_go(units, changes):
    pod_cache = []
    for change in changes:
        if change < 0:
            del pod_cache[change : change + 1 or None]
        elif change + sum(cores for cores, _ in pod_cache) <= 100:
            taken = [part for _, parts in pod_cache for part in parts]
            pod_cache.append((change, choose_parts(units, change, taken)))
        masks = [units_in(mask_variable([(units, parts)])) for _, parts in pod_cache]
        every = [unit for mask in masks for unit in mask]
        assert len(every) == len(set(every) & set(range(units.count)))
        for (cores, _), mask in zip(pod_cache, masks, strict=True):
            assert 0 <= cores * units.count / 100 - len(mask) < units.step
            assert all(unit - unit % units.step in mask for unit in mask)


def test_very_small_shares_double_up_rather_than_run_unmasked():
    taken = []
    for _ in range(32):
        taken += choose_parts(HALO, 1, taken)
    assert taken == [*range(20), *range(12)]


def test_gpus_are_numbered_as_rocm_finds_them():
    gpus = [(Units(40, 2, 7), [0]), (Units(40, 2, 2), []), (Units(38, 1, 3), [1, 2, 9])]
    assert mask_variable(gpus) == "1:1-2,9;2:0-1"


@pytest.fixture
def mask_of(tmp_path):
    device = Device(id="gpu", vendor="amd", model="", memory_bytes=1 << 40, units=HALO)
    gpu = Gpu(id="gpu", vendor="amd", model="", memory_mib=96000)

    def mask_of(uid, name, **cores):
        record = {key: [{"gpu": "gpu", "memoryMiB": 1, "cores": n}] for key, n in cores.items()}
        content = manifest(
            annotations={
                "gpuslice.io/allocation": json.dumps({"version": 1, "containers": record})
            },
            spec={"initContainers": [container("init")]},
        )
        content["metadata"]["uid"] = uid
        files = LimiterFiles(Host(tmp_path), "/state")
        injector = LimitInjector(
            files, PreloadFiles(Host(tmp_path), "/state"), NodeSettings(limiter="off"), None
        )
        return injector.edits(msgspec.convert(content, PodDetails), name, [device], [gpu]).env

    return mask_of


def test_an_app_container_takes_over_from_its_init_container(mask_of):
    assert mask_of("a", "init", init=60, app=30) == ("HSA_CU_MASK=0:0-23",)
    assert mask_of("b", "app", app=40) == ("HSA_CU_MASK=0:24-39",)
    assert mask_of("a", "app", init=60, app=30) == ("HSA_CU_MASK=0:0-11",)
    assert mask_of("b", "app", app=40) == ("HSA_CU_MASK=0:24-39",)


def test_a_container_with_no_cores_keeps_off_the_units_of_others(mask_of):
    assert mask_of("a", "app", app=0) == ()
    assert mask_of("b", "app", app=30) == ("HSA_CU_MASK=0:0-11",)
    assert mask_of("c", "app", app=0) == ("HSA_CU_MASK=0:12-39",)
    assert mask_of("d", "app", app=70) == ("HSA_CU_MASK=0:12-39",)
    assert mask_of("e", "app", app=0) == ("HSA_CU_MASK=0:0-1",)
