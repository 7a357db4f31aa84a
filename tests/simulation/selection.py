"""Kubernetes' selectors, written apart from the product's own."""

import re


def selects(selector, labels):
    """Applies a label selector. One that is missing selects nothing."""
    if selector is None or not selector.get("matchLabels", {}).items() <= labels.items():
        return False
    return all(_holds(rule, labels) for rule in selector.get("matchExpressions") or ())


def selects_node(node_selector, labels):
    return any(selects(term, labels) for term in node_selector["nodeSelectorTerms"])


def _holds(rule, labels):
    value, values = labels.get(rule["key"]), rule.get("values") or ()
    return {
        "In": value in values,
        "NotIn": value not in values,
        "Exists": value is not None,
        "DoesNotExist": value is None,
    }[rule["operator"]]


def query_filter(namespace, query):
    """Returns a test for the objects that a list or a watch asks for."""
    rules = [(("metadata", "namespace"), True, namespace)] if namespace else []
    for field, operator, value in _terms(query.get("fieldSelector", "")):
        rules.append((field.split("."), operator != "!=", value))
    for label, operator, value in _terms(query.get("labelSelector", "")):
        rules.append((("metadata", "labels", label), operator not in ("!=", ""), value))

    def accepts(content):
        if not content:
            return False
        for path, is_equal, value in rules:
            found = content
            for field in path:
                found = found.get(field, "") if found else ""
            if (found == value) != is_equal:
                return False
        return True

    return accepts


def _terms(text):
    return [
        re.fullmatch("([^!=]+)(!=|==?|)(.*)", term).groups() for term in text.split(",") if term
    ]
