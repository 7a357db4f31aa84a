import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuslice.objects.units import MAX_MEMORY_MIB, Memory, parse_cores, parse_memory


@pytest.mark.parametrize(
    ("text", "mib"),
    [
        ("4000", 4000),
        ("4k", 4000),
        ("1.5k", 1500),
        ("4e3", 4000),
        ("999999", 999_999),
        ("1000000", 1),
        ("4294967297", 4097),
        ("4Gi", 4096),
        ("512Mi", 512),
        ("4GiB", 4096),
        ("4 gi", 4096),
        ("4\N{NO-BREAK SPACE}GiB", 4096),
        ("1.5Gi", 1536),
        ("0.5Gi", 512),
        ("4GB", 3815),
        ("4G", 3815),
        ("4000M", 3815),
        ("4000 MiB", 4000),
        ("  4000\n", 4000),
    ],
)
def test_sizes(text, mib):
    assert parse_memory(text) == Memory(mib=mib)


@pytest.mark.parametrize(
    ("text", "mib"), [("25%", 6000), ("12.5 %", 3000), ("100%", 24001), ("0.001%", 1)]
)
def test_a_percentage_rounds_down_but_not_to_nothing(text, mib):
    assert parse_memory(text).on(24001) == mib


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("4000m", "thousandths"),
        ("0.5", "whole"),
        ("4.000", "whole"),
        ("1,5Gi", "comma"),
        ("4,000", "comma"),
        ("0", "more than 0"),
        ("0%", "more than 0"),
        ("101%", "whole GPU"),
        ("0.5Mi", "less than 1 MiB"),
        ("4000B", "less than 1 MiB"),
        ("4Xi", "unknown unit"),
        ("17Ti", "16 TiB"),
        ("-4Gi", "not a number"),
        ("", "not a number"),
        ("9" * 5000, "not a number"),
    ],
)
def test_unclear_sizes(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_memory(text)


@pytest.mark.parametrize("text", ["30", "30%", " 30 % "])
def test_cores(text):
    assert parse_cores(text) == 30


@pytest.mark.parametrize("text", ["0.3", "101", "300m", "30%%", "-1", ""])
def test_unclear_cores(text):
    with pytest.raises(ValueError, match=r"number|percent"):
        parse_cores(text)


@given(st.text("0123456789.,eE+-%kKmMgGiIbB ", max_size=12))
def test_any_text_is_a_size_in_range_or_refused(text):
    with contextlib.suppress(ValueError):
        assert 1 <= parse_memory(text).on(24000) <= MAX_MEMORY_MIB
