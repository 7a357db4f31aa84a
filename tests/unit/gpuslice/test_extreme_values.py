"""Values that the API server stores, and that Python's numbers and decoders do not expect."""

import msgspec
import pytest

from gpuslice.allocations.claims import Result
from gpuslice.objects.decoding import decode
from gpuslice.objects.pod import Object
from gpuslice.objects.resources import footprint_of, number_in
from gpuslice.objects.selectors import Requirement
from gpuslice.teams.accounts import plugin_charges
from gpuslice.teams.quota import ResourceQuota, fault_of, limits_of
from nodeagent.limiter.formats import Limits, encode_limits
from tests.builders import container, inventory, pod

HUGE = pytest.mark.parametrize(
    "huge", ["9" * 310, "9" * 5000, "10e399", "9" * 300 + "Ei"], ids=lambda text: str(len(text))
)


@HUGE
def test_a_huge_quota_is_huge_and_says_so(huge):
    quota = msgspec.convert({"spec": {"hard": {"gpuslice.io/gpucores": huge}}}, ResourceQuota)
    assert [limit.most for limit in limits_of(quota)] == [2**63]
    assert "gpuslice.io/gpucores" in fault_of(quota)


@HUGE
def test_huge_limits_fit_the_extenders_arrays_and_metrics(huge):
    asks = {"cpu": huge, "memory": huge, "nvidia.com/gpu": huge}
    apps = [container(name, resources={"requests": asks, "limits": asks}) for name in "abc"]
    large = pod(spec={"containers": apps})
    assert footprint_of(large) == (2**30, 2**30)
    assert plugin_charges(large) == ((("nvidia", ""), (0, 0, 3 * 2**63)),)


@HUGE
def test_a_huge_claim_fills_its_gpu_and_fits_the_limiters_file(huge):
    result = Result("r", "driver", "a", "gpu-0", {"memory": huge, "cores": huge})
    claimed = result.on(inventory(24000).gpus)
    assert (claimed.memory_mib > 24000, claimed.cores) == (True, 100)
    assert encode_limits([Limits("gpu-0", claimed.memory_mib << 20, 0, claimed.cores)])


@pytest.mark.parametrize("text", ["-1", "1e-400", "inf", "nan", "²", "9" * 400 + "zz", ""])
def test_what_is_no_amount_is_0(text):
    assert number_in(text) == 0


@pytest.mark.parametrize(
    ("label", "values", "accepted"),
    [("5", ["4"], True), ("5", ["+5"], False), ("5", [], False), ("5", ["x"], False),
     ("9" * 5000, ["4"], False), ("5", ["-" + "9" * 5000], False), (None, ["4"], False)],
    ids=range(7),
)  # fmt: skip
def test_greater_than(label, values, accepted):
    assert Requirement("Gt", values=values).accepts(label) == accepted


@pytest.mark.parametrize(
    "skipped",
    [b"[" * 9000 + b"]" * 9000, b'{"]":[1,' * 4000 + b"2" + b"]}" * 4000, rb'"\ud800"', b'"\xff"'],
    ids=range(4),
)
def test_fields_that_cannot_be_skipped_spoil_no_other(skipped):
    name = rb'"[{\"\\ud800 \ud83d\ude00"'
    content = b'{"a":%s,"metadata":{"b":%s,"name":%s},"c":%s}' % (skipped, skipped, name, skipped)
    assert decode(content, Object).metadata.name == '[{"\\ud800 \U0001f600'


@pytest.mark.parametrize("content", [b"", b"[" * 9000, b'{"a":' + b"[" * 9000, b'{"a":"'], ids=len)
def test_what_is_not_json_is_still_an_error(content):
    with pytest.raises(msgspec.DecodeError):
        decode(content, Object)
