"""Gives a pass to someone whose rights the API server has checked.

The API server's proxy does not say who calls, but its admission does. The webhook's match condition
is the check of her rights. Anyone can call this port, but only the API server knows the stored key.
"""

import hmac
import re

from aiohttp import web

from extender.admission.webhook import review_of
from extender.metrics.registry import Metrics
from extender.web.json_routes import route
from gpuslice.access import passes
from gpuslice.access.key import AccessKey, StoredKey
from gpuslice.objects.pod import Fields, Object


class _Request(Fields):
    uid: str
    object: Object
    old_object: StoredKey


class _Review(Fields):
    request: _Request


def pass_route(key: AccessKey, metrics: Metrics) -> web.RouteDef:
    async def review(call: _Review) -> tuple[str, object]:
        asked, shown = call.request.object.metadata.annotations, call.request.old_object.spec.key
        namespace, holder = asked.get(passes.NAMESPACE, ""), asked.get(passes.HOLDER, "")
        result, message = "refused", "the key is not the one that this extender knows"
        if not re.fullmatch("[a-z0-9-]{0,63}", namespace):
            message = "that is no name of a namespace"
        elif key.value and hmac.compare_digest(shown.encode(), key.value.encode()):
            result = "ok"
            message = passes.GRANTED + passes.issue(key.value, namespace or passes.FLEET, holder)
        # Also with a pass, since an update that went through would show her the key.
        status = {"code": 400, "message": message}
        return result, review_of({"uid": call.request.uid, "allowed": False, "status": status})[1]

    return route("pass", _Review, review, metrics)
