"""The checks find what would break a user, and let additions pass."""

import enum
import json
from typing import Annotated

import pytest
import typer
from prometheus_client import CollectorRegistry, Counter, Gauge

from gpuslice.objects import names
from gpuslice.runtime.program import command
from tests.released import (
    chart_values,
    commands,
    facts,
    kubernetes_names,
    limiter_layout,
    metrics,
    read_samples,
)

RELEASE = facts.FROZEN / "0.1.0"
LATEST = facts.FROZEN / "0.1.0-9c35157"


def test_a_changed_annotation(monkeypatch):
    monkeypatch.setattr(names, "DRAIN", "gpuslice.io/empty")
    frozen = facts.load((RELEASE / "names.txt").read_text())
    assert facts.breaks(frozen, kubernetes_names.current()) == ["gpuslice.io/drain is gone"]


def test_changed_options():
    two, one = enum.StrEnum("Two", "text json"), enum.StrEnum("One", "text")

    def old(pod: str, output: two = "text", wide: bool = False, count: int = 1): ...
    def more(pod: str, output: two = "text", wide: bool = False, count: int = 1, new: int = 1): ...
    def less(pod: str, node: str, count: Annotated[int, typer.Option()], output: one = "text"): ...

    old, more, less = (commands.of_application("x", command(each)) for each in (old, more, less))
    assert facts.breaks(facts.load(facts.dump(old)), more) == []
    assert facts.breaks(old, less) == [
        "x has lost --output=json",
        "x has lost --wide",
        "x has lost --no-wide",
        "x now requires ARGUMENT2",
        "x now requires --count",
    ]


def test_changed_chart_values():
    schema = json.loads((chart_values.CHART / "values.schema.json").read_text())
    frozen = chart_values.of_schema(schema)
    del schema["properties"]["proxy"]["properties"]["http"]
    schema["properties"]["policy"]["enum"].remove("spread")
    schema["properties"]["new"] = {"type": "string"}
    schema["required"].append("page")
    assert facts.breaks(frozen, chart_values.of_schema(schema)) == [
        "values now requires page",
        "proxy.http is gone",
        'policy has lost "spread"',
    ]


def test_changed_metrics():
    old, new = CollectorRegistry(), CollectorRegistry()
    Counter("calls", "", ["verb"], registry=old)
    Gauge("pods", "", ["node"], registry=old)
    Gauge("calls_total", "", ["kind"], registry=new)
    assert facts.breaks(metrics.of_registry("x", old), metrics.of_registry("x", new)) == [
        "x calls_total has lost (counter)",
        "x calls_total has lost verb",
        "x pods is gone",
    ]


@pytest.mark.parametrize(
    ("old", "new", "found"),
    [
        ("limitMiB", "borrowMiB", "allocation.containers.app[0].borrowMiB is read as nothing"),
        (r"\"version\":1", r"\"version\":0", "allocation cannot be read"),
        ("pcieRoot", "switch", "GPUNode.spec.cards[0].switch is read as nothing"),
        ('"models"', '"kinds"', "GPUNode.status.kinds is not in the CRD"),
        ("v1alpha1", "v1alpha0", "gpuslice.io/v1alpha0 is not served"),
        ("cardMib", "sizeMib", "claim-uid.json.cards is read as []"),
        ('"at"', '"when"', "incidents.json cannot be read"),
        ("gpuslice_share-pod_", "gpuslice-share-pod-", "no longer shows that its pod has started"),
        (r"\"gang\"", r"\"group\"", "admission record.group is read as nothing"),
        ("gpuslice.io/moved-limits", "example.com/moved", "asks.app[0] is read as 1"),
        ("keepsName", "sameName", "progress.active[0].sameName is read as nothing"),
        ('"seconds"', '"idle"', "idle.json.share-pod is read as nothing"),
        ('"number"', '"index"', "1g.10gb@0.index is read as nothing"),
        ("migPlacements", "placements", "GPUNode.spec.placements is read as nothing"),
        ("app/units.json", "units.json", "units.json is read as None"),
        ("app/ledger", "app/account", "the ledger of share-pod is not read"),
        ('"104":', '"152":', "limits is now written otherwise"),
    ],
)
def test_a_sample_that_does_not_open_whole(tmp_path, old, new, found):
    """The samples are changed instead of the code, which comes to the same."""
    samples = json.loads((LATEST / "samples.json").read_text().replace(old, new))
    assert found in "\n".join(read_samples.breaks(samples, tmp_path))


def test_a_moved_field_of_the_limiter(tmp_path):
    header = tmp_path / "formats.h"
    header.write_text(limiter_layout.HEADER.read_text().replace("share, limit", "limit, share"))
    frozen = facts.load((RELEASE / "limiter.txt").read_text())
    assert facts.breaks(frozen, limiter_layout.current(tmp_path, header)) == [
        "allowance has lost share@104+8",
        "allowance has lost limit@112+8",
    ]
