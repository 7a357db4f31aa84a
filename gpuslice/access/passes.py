"""Passes: short-lived credentials that our own ports accept, and nothing else does."""

import hashlib
import hmac
import re
import time

# The API server's proxy drops Authorization, and its audit log keeps a query.
HEADER = "Gpuslice-Pass"
# As long as controller-runtime remembers that a caller was allowed.
SECONDS = 300

# A pass has one of these scopes, or else the name of a namespace.
FLEET = "*"
METRICS = "/metrics"
USAGE = "/usage"

# On the update by which a command asks for a pass. deploy/base/webhook.yaml reads the first.
NAMESPACE = "gpuslice.io/namespace"
HOLDER = "gpuslice.io/holder"
# In the webhook's refusal of that update, before the pass.
GRANTED = "granted: "

# The API paths that the extender reads for the holder of a namespace's pass.
_NAME = "[a-z0-9][a-z0-9.-]*"
NODE_PATH = rf"/api/v1/nodes(/(?P<name>{_NAME}))?"
_COLLECTIONS = {
    "/api/v1": "resourcequotas|limitranges",
    "/apis/policy/v1": "poddisruptionbudgets",
    r"/apis/scheduling\.(k8s\.io|x-k8s\.io|volcano\.sh|run\.ai)/v[a-z0-9]+": f"podgroups/{_NAME}",
    r"/apis/resource\.k8s\.io/v1": f"resourceclaims|resourceclaim(template)?s/{_NAME}",
}


def holder_of(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def issue(key: str, scope: str, holder: str = holder_of(""), expires: int = 0) -> str:
    """Returns a pass, which is valid once its holder has appended the secret."""
    claims = f"{scope},{expires or int(time.time()) + SECONDS}"
    return f"{claims},{_signature(key, claims, holder)},"


def is_pass(text: str) -> bool:
    """Tells a pass from any token of Kubernetes, by its form alone."""
    return text.isascii() and text.count(",") == 3


def scope_of(key: str, text: str) -> str | None:
    """Returns None unless the pass was made with that key, and is still valid."""
    if not key or not is_pass(text):
        return None
    scope, expires, signature, secret = text.split(",")
    is_ours = hmac.compare_digest(
        signature, _signature(key, f"{scope},{expires}", holder_of(secret))
    )
    return scope if is_ours and time.time() < int(expires) else None


def _signature(key: str, claims: str, holder: str) -> str:
    return hmac.new(key.encode(), f"{claims},{holder}".encode(), "sha256").hexdigest()


def namespace_in(path: str) -> str:
    """Returns the namespace of an API path that a pass opens, and nothing for any other."""
    for group, resources in _COLLECTIONS.items():
        if match := re.fullmatch(
            rf"{group}/namespaces/(?P<namespace>[a-z0-9-]+)/({resources})", path
        ):
            return match["namespace"]
    return ""
