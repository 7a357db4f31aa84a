"""The replay of memory in use, on a trace that is small enough to work out."""

import tarfile

import pytest

from benchmarks.spare import Replay, read_trace

GIB = 1 << 30


def test_spare_pods_fill_a_lull_and_leave_at_the_peak(tmp_path):
    rows = [f"{60 * n}.0,{(20 if n in (0, 71) else 2) * GIB}.0,pod" for n in range(73)]
    (series := tmp_path / "a.csv").write_text(
        "\n".join(["timestamp_anon,value,container_ip", *rows])
    )
    with tarfile.open(tmp_path / "pod_gpu_memory_used_bytes_anon.tar.gz", "w:gz") as archive:
        archive.add(series, series.name)

    found = Replay(read_trace(tmp_path), 81920, 4096, window_seconds=600).run()
    # The first peak leaves the window after the twelfth minute. 17 GiB then take four pods.
    assert found.spare_pod_hours == pytest.approx(4 * 58 / 60)
    assert (found.spare_evictions, found.owner_evictions, found.shortages) == (4, 0, 0)
    assert found.used_by_owners / found.allocated == pytest.approx((2 * 20 + 70 * 2) / 72 / 20)
