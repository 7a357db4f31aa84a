"""Merges a pod's filters into the Selector of a container."""

import functools
from collections.abc import Iterable

from msgspec.structs import replace

from gpuslice.gpus.request import ANY_GPU, RequestError, Selector
from gpuslice.objects import names
from gpuslice.requests.statements import Filter


# So the containers of a pod, and its replicas, share one Selector and what that remembers.
# The cache is small because one entry can take megabytes.
@functools.lru_cache(32)
def selector_of(filters: tuple[Filter, ...], isolated: bool | None, vendor: str = "") -> Selector:
    """vendor: the one that the container's limits fix."""
    fields = {each.field: each.items() for each in filters if not each.vendor}
    fields["vendors"] = (vendor,) if vendor else tuple(dict.fromkeys(fields.get("vendors", ())))
    selector = narrowed(Selector(**fields, isolated=isolated), filters)
    return ANY_GPU if selector == ANY_GPU else selector


def narrowed(selector: Selector, filters: Iterable[Filter]) -> Selector:
    """By the filters of the vendors that the selector allows."""
    allowed = selector.vendors or names.VENDORS
    fields: dict[str, tuple[str, ...]] = {}
    keys: dict[str, str] = {}
    for each in filters:
        if each.vendor in allowed and (items := each.items()):
            fields[each.field] = fields.get(each.field, ()) + items
            keys.setdefault(each.field, each.key)
    if selector.ids and "ids" in fields:
        fields["ids"] = tuple(filter(set(selector.ids).__contains__, fields["ids"]))
        if not fields["ids"]:
            raise RequestError(f"{names.GPU_ID} and {keys['ids']} have no GPU in common. Keep one")
    return replace(selector, **fields) if fields else selector
