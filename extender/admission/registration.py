"""The parts of the webhooks' configuration that no manifest sets."""

import logging
from typing import Any

from gpuslice.hami.options import OPT_OUT
from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError
from gpuslice.objects import names
from gpuslice.objects.pod import Fields, Object
from gpuslice.objects.pod_details import PodDetails

_NOT_OPTED_OUT = {"key": OPT_OUT[0], "operator": "NotIn", "values": [OPT_OUT[1]]}
log = logging.getLogger(__name__)

LAST_VERB = "admit-last"
_OURS = frozenset((names.SLOT, names.STEERED))
# A pod that was only steered has no record, and one from a backup may have a slot without one.
_IS_NOT_ADMITTED = f"""\
!object.metadata.?annotations[?'{names.ADMISSION}'].hasValue() &&
!(object.spec.?schedulerName.orValue('') != 'default-scheduler' &&
  (object.spec.containers + object.spec.?initContainers.orValue([])).exists(container,
    container.?resources.?limits.orValue({{}}).exists(key, key in {sorted(_OURS)})))"""


class _ClientConfig(Fields):
    ca_bundle: bytes = b""


class _Webhook(Fields):
    name: str
    client_config: _ClientConfig
    namespace_selector: dict[str, Any] = {}


class _Configuration(Object):
    webhooks: list[_Webhook] = []


async def register(api: Api, trusted_certificates: bytes) -> None:
    """Writes the certificates and our term of the namespace selector.

    A platform may add its own terms to that selector. The API server keeps a selector as one value,
    so a manifest that had one would undo those terms each time it was applied.
    """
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


def reaches_the_last_webhook(pod: PodDetails) -> bool:
    """Tells whether the copy is called for this pod, if nothing changes the pod."""
    return not (
        names.ADMISSION in pod.metadata.annotations
        or any(each.resources.names_any(_OURS) for each in pod.all_containers)
    )


async def keep_last_webhook(api: Api) -> bool:
    """Keeps a copy of the webhook that is called after all others. Tells whether it is in place.

    The API server calls a webhook again only if it has called it before. So without this copy, a
    pod to which a later webhook adds its whole request would never reach us. The original owns the
    copy, so deleting the one deletes the other.
    """
    try:
        wanted = _copy_of(await api.get(paths.WEBHOOKS, dict[str, Any]))
        found = await api.find(paths.LAST_WEBHOOKS, dict[str, Any])
        if not found or _essentials(found) != _essentials(wanted):
            await api.call(
                "PATCH",
                paths.LAST_WEBHOOKS,
                wanted,
                query={"fieldManager": "gpuslice-extender", "force": "true"},
                content_type="application/apply-patch+yaml",
            )
    except ApiError as error:
        log.warning("cannot keep the webhook that is called last: %s", error)
        return False
    return bool(wanted["webhooks"])


def _essentials(configuration: dict[str, Any]) -> object:
    return configuration["metadata"].get("ownerReferences"), configuration.get("webhooks", [])


def _copy_of(original: dict[str, Any]) -> dict[str, Any]:
    kind = {key: original[key] for key in ("apiVersion", "kind")}
    owner = kind | {key: original["metadata"][key] for key in ("name", "uid")}
    webhooks = [each for each in original.get("webhooks", ()) if each["name"] == names.WEBHOOK]
    for webhook in webhooks:
        client = webhook["clientConfig"]
        holder, field = (client, "url") if "url" in client else (client["service"], "path")
        holder[field] = holder.get(field, "").removesuffix("/admit") + f"/{LAST_VERB}"
        # The API server evaluates every condition, but within one it stops at the first false.
        terms = (
            _IS_NOT_ADMITTED,
            *(c["expression"] for c in webhook.get("matchConditions", ())),
        )
        expression = " && ".join(f"({term}\n)" for term in terms)
        webhook["matchConditions"] = [{"name": "is-not-admitted", "expression": expression}]
    about = {"name": paths.LAST_WEBHOOKS.rpartition("/")[2], "ownerReferences": [owner]}
    return kind | {"metadata": about, "webhooks": webhooks}
