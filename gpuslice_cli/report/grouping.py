"""What the report's rows are for: namespaces, departments, workloads, or the values of a label."""

import re
from collections.abc import Callable, Collection
from typing import NamedTuple

import typer

from gpuslice.runtime.errors import Failure
from gpuslice_cli.advice.history import Key
from gpuslice_cli.advice.resizing import workload_of
from gpuslice_cli.report.queries import Labels

_NOT_A_POD_S = frozenset((*Key._fields, "job", "instance"))


class Grouping(NamedTuple):
    columns: tuple[str, ...]
    # It takes a container, the labels of its series, and its department.
    group_of: Callable[[Key, Labels, str], tuple[str, ...]]
    # The metrics' label that is read.
    label: str = ""


def parse_by(text: str) -> str:
    if labelled := re.fullmatch(r"\s*labels?\s*[:=]\s*([\w./-]{1,317})\s*", text, re.I | re.A):
        return f"label:{labelled[1]}"
    word = text.strip().lower()
    word = "namespace" if word == "ns" else word.removesuffix("s")
    if word not in ("namespace", "department", "workload"):
        raise typer.BadParameter(
            f"{text!r} is not namespace, department, workload or label:KEY, such as label:team"
        )
    return word


def grouping_for(by: str, series: Collection[Labels]) -> Grouping:
    if by == "namespace":
        return Grouping(("namespace",), lambda key, *_: (key.namespace,))
    if by == "department":
        return Grouping(("department",), lambda _key, _own, department: (department,))
    if by == "workload":
        return Grouping(("namespace", "workload"), lambda key, *_: workload_of(key)[:2])
    key, exported = by.removeprefix("label:"), {name for each in series for name, _ in each}
    # A metric's label cannot have the dots and the slash of a pod's.
    whole, short = (re.sub(r"\W", "_", each) for each in (key, key.rpartition("/")[2]))
    if found := [each for each in (whole, short) if each in exported - (_NOT_A_POD_S - {key})]:
        return Grouping(("label",), lambda _key, own, _: (dict(own).get(found[0], ""),), found[0])
    name = short if short[:1].isalpha() and short not in _NOT_A_POD_S else f"pod_{short}"
    others = ", ".join(sorted(exported - _NOT_A_POD_S))
    raise Failure(
        f"no container's metrics have the pod label {key}. Set the chart value "
        f"monitoring.podLabels to {{{name}: {key}}}, and ask for label:{name}. "
        "It counts from then on" + (f". The metrics do have: {others}" if others else "")
    )
