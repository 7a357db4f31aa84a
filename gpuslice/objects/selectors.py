"""Kubernetes' selectors."""

import re
from collections.abc import Mapping

from gpuslice.objects.pod import Fields

# As kube-scheduler, which matches nothing if either side is not an integer of 64 bits.
_INTEGER = re.compile(r"[+-]?0{0,63}[0-9]{1,19}")


class Requirement(Fields, omit_defaults=True):
    """On a label, or on a quota's scope."""

    operator: str
    key: str = ""
    scope_name: str = ""
    values: list[str] = []

    def accepts(self, value: str | None) -> bool:
        if self.operator in ("In", "NotIn"):
            return (value in self.values) == (self.operator == "In")
        if self.operator in ("Gt", "Lt"):
            bound = self.values[0] if len(self.values) == 1 else ""
            if not (value and _INTEGER.fullmatch(value) and _INTEGER.fullmatch(bound)):
                return False
            difference = int(value) - int(bound)
            return difference > 0 if self.operator == "Gt" else difference < 0
        return (value is not None) == (self.operator == "Exists")


class NodeTerm(Fields, omit_defaults=True):
    match_expressions: list[Requirement] = []
    match_fields: list[Requirement] = []

    def selects(self, name: str, labels: Mapping[str, str]) -> bool:
        return (
            bool(self.match_expressions or self.match_fields)
            and all(each.accepts(labels.get(each.key)) for each in self.match_expressions)
            and all(each.accepts(name) for each in self.match_fields)
        )


class NodeSelector(Fields):
    node_selector_terms: list[NodeTerm] = []

    def selects(self, name: str, labels: Mapping[str, str]) -> bool:
        return any(term.selects(name, labels) for term in self.node_selector_terms)


class LabelSelector(Fields):
    match_labels: dict[str, str] = {}
    match_expressions: list[Requirement] = []

    def selects(self, labels: Mapping[str, str]) -> bool:
        return self.match_labels.items() <= labels.items() and all(
            each.accepts(labels.get(each.key)) for each in self.match_expressions
        )
