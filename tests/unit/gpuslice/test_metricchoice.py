import os

import pytest
from prometheus_client import CollectorRegistry, Counter, Gauge

from gpuslice.runtime.errors import Failure
from gpuslice.runtime.metricchoice import ChosenMetrics


def test_the_longest_pattern_decides_and_a_bad_change_keeps_the_choice(tmp_path):
    registry, file = CollectorRegistry(), tmp_path / "metrics.yaml"
    Counter("a_calls", "-", registry=registry)
    Gauge("a_size", "-", registry=registry)
    Gauge("b", "-", registry=registry)
    file.write_bytes(b'\xef\xbb\xbfmetrics:\r\n  "a_*": false\r\n  a_calls_total: True\r\n')
    chosen = ChosenMetrics(registry, file)

    def after(text, time):
        file.write_text(text)
        os.utime(file, (time, time))
        return [family.name for family in chosen.collect()]

    assert after("metrics: {b: maybe}", 1) == ["a_calls", "b"]
    assert after("metrics: {b: false}", 2) == ["a_calls", "a_size"]


@pytest.mark.parametrize(
    "text", ["podLabels: {pod: app}", "podLabels: {a.b/c: a}", "podlabels: {}"]
)
def test_a_slip_is_named_at_the_start(tmp_path, text):
    (tmp_path / "file").write_text(text)
    with pytest.raises(Failure, match=r"(?i)podLabels"):
        ChosenMetrics(CollectorRegistry(), tmp_path / "file")
