"""The API paths that the extender reads for someone who may list a namespace's pods."""

import re

_NAME = "[a-z0-9][a-z0-9.-]*"
NODE_PATH = rf"/api/v1/nodes(/(?P<name>{_NAME}))?"
_COLLECTIONS = {
    "/api/v1": "resourcequotas|limitranges",
    "/apis/policy/v1": "poddisruptionbudgets",
    "/apis/scheduling.x-k8s.io/v1alpha1": f"podgroups/{_NAME}",
    "/apis/resource.k8s.io/v1": f"resourceclaims|(resourceclaims|resourceclaimtemplates)/{_NAME}",
}


def namespace_in(path: str) -> str:
    """Returns the namespace of such a path, and nothing for any other path."""
    for group, resources in _COLLECTIONS.items():
        if match := re.fullmatch(
            rf"{re.escape(group)}/namespaces/([a-z0-9-]+)/({resources})", path
        ):
            return match[1]
    return ""
