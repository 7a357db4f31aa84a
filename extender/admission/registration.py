"""The two fields of the webhook's configuration that no manifest sets.

A platform may add its own terms to the namespace selector. The API server keeps a selector as
one value, so a manifest that had one would undo those terms each time it was applied.
"""

from typing import Any

from gpuslice.hami.options import OPT_OUT
from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.objects import names
from gpuslice.objects.pod import Fields, Object

_NOT_OPTED_OUT = {"key": OPT_OUT[0], "operator": "NotIn", "values": [OPT_OUT[1]]}


class _ClientConfig(Fields):
    ca_bundle: bytes = b""


class _Webhook(Fields):
    name: str
    client_config: _ClientConfig
    namespace_selector: dict[str, Any] = {}


class _Configuration(Object):
    webhooks: list[_Webhook] = []


async def register(api: Api, trusted_certificates: bytes) -> None:
    configuration = await api.get(paths.WEBHOOKS, _Configuration)
    outdated: dict[str, Any] = {}
    for index, webhook in enumerate(configuration.webhooks):
        if webhook.client_config.ca_bundle != trusted_certificates:
            outdated[f"/webhooks/{index}/clientConfig/caBundle"] = trusted_certificates
        terms = webhook.namespace_selector.get("matchExpressions", [])
        if webhook.name == names.WEBHOOK and _NOT_OPTED_OUT not in terms:
            selector = webhook.namespace_selector | {"matchExpressions": [*terms, _NOT_OPTED_OUT]}
            outdated[f"/webhooks/{index}/namespaceSelector"] = selector
    if outdated:
        await api.update(paths.WEBHOOKS, configuration.metadata.resource_version, outdated)
