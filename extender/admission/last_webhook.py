"""A copy of the webhook for new pods, which the API server calls after all others.

The API server calls a webhook again only if it has called it before. So without this copy, a pod
to which a later webhook adds its whole request would never reach us. The original owns the copy,
so deleting the one deletes the other.
"""

import logging
from typing import Any

from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError
from gpuslice.objects import names
from gpuslice.objects.pod_details import PodDetails

log = logging.getLogger(__name__)

VERB = "admit-last"
_OURS = frozenset((names.SLOT, names.STEERED))
# A pod that was only steered has no record, and one from a backup may have a slot without one.
_IS_NOT_ADMITTED = f"""\
!object.metadata.?annotations[?'{names.ADMISSION}'].hasValue() &&
!(object.spec.?schedulerName.orValue('') != 'default-scheduler' &&
  (object.spec.containers + object.spec.?initContainers.orValue([])).exists(container,
    container.?resources.?limits.orValue({{}}).exists(key, key in {sorted(_OURS)})))"""


def reaches_the_last_webhook(pod: PodDetails) -> bool:
    """Tells whether the copy is called for this pod, if nothing changes the pod."""
    return not (
        names.ADMISSION in pod.metadata.annotations
        or any(each.resources.names_any(_OURS) for each in pod.all_containers)
    )


async def keep_last_webhook(api: Api) -> bool:
    """Whether it is in place."""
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
        holder[field] = holder.get(field, "").removesuffix("/admit") + f"/{VERB}"
        # The API server evaluates every condition, but within one it stops at the first false.
        terms = (
            _IS_NOT_ADMITTED,
            *(c["expression"] for c in webhook.get("matchConditions", ())),
        )
        expression = " && ".join(f"({term}\n)" for term in terms)
        webhook["matchConditions"] = [{"name": "is-not-admitted", "expression": expression}]
    about = {"name": paths.LAST_WEBHOOKS.rpartition("/")[2], "ownerReferences": [owner]}
    return kind | {"metadata": about, "webhooks": webhooks}
