"""Gives a pass to someone whose rights the API server has checked.

The API server's proxy does not say who calls, but its admission does. The webhook's match condition
is the check of her rights. Anyone can call this port, but only the API server knows the stored key.
"""

import hmac
import re

from aiohttp import web

from extender.admission.reviews import Review, Reviewed, Verdict, refused, review_route
from extender.metrics.registry import Metrics
from gpuslice.access import passes
from gpuslice.access.key import AccessKey, StoredKey
from gpuslice.objects.pod import Object


class _Request(Reviewed):
    object: Object
    old_object: StoredKey


def pass_route(key: AccessKey, metrics: Metrics) -> web.RouteDef:
    async def judge(request: _Request) -> Verdict:
        asked, shown = request.object.metadata.annotations, request.old_object.spec.key
        namespace, holder = asked.get(passes.NAMESPACE, ""), asked.get(passes.HOLDER, "")
        if not re.fullmatch("[a-z0-9-]{0,63}", namespace):
            return refused(400, "that is no name of a namespace")
        if not (key.value and hmac.compare_digest(shown.encode(), key.value.encode())):
            return refused(400, "the key is not the one that this extender knows")
        granted = passes.GRANTED + passes.issue(key.value, namespace or passes.FLEET, holder)
        # Also with a pass, since an update that went through would show her the key.
        return refused(400, granted, outcome="ok")

    return review_route("pass", Review[_Request], judge, metrics)
