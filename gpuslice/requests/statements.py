"""What a pod states, in the one form that the readers of each syntax give it."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from gpuslice.gpus.inventory import MAX_GPUS
from gpuslice.gpus.request import ANY_GPU, RequestError, Selector
from gpuslice.objects import names
from gpuslice.objects.units import Memory, parse_cores, parse_count, parse_memory, truth_in

T = TypeVar("T")
Warn = Callable[[str], None]

MAX_SELECTOR_LENGTH = 16_384
# That name a GPU resource. With a count of 0, they are more than those that get a GPU.
MAX_CONTAINERS_WITH_LIMITS = 256
MAX_WARNINGS = 32

EXAMPLES = {
    names.GPUMEM: '"4000" (MiB), "4Gi" or "25%"',
    names.GPUMEM_LIMIT: '"8000" (MiB), "8Gi" or "50%"',
    names.GPUCORES: '"30" (percent)',
    names.GPUS: '"2"',
    names.CONTAINER: '"main"',
    names.VENDOR: '"nvidia" or "amd"',
    names.MODEL: '"A100,H100"',
    names.EXCLUDE_MODEL: '"T4"',
    names.GPU_ID: '"GPU-8f6c1b2e-0d5a-4c3b-9e7f-2a1d4b6c8e90"',
    names.POLICY: '"binpack", "spread" or "packed"',
    names.ISOLATION: '"required" or "excluded"',
    names.LIMITER: '"off" or "on"',
    names.SPARE: '"true" or "false"',
    names.COMPUTE_PRIORITY: '"high", "normal" or "low"',
    names.GANG: '"train"',
    names.GANG_SIZE: '"6"',
    names.GANG_WITHIN: '"nvidia.com/gpu.clique", which is the key of a node label',
    names.GANG_NEAR: '"nvidia.com/gpu.clique", which is the key of a node label',
    names.GANG_TIMEOUT: '"10m" or "2h"',
    names.LINKS: '"required" or "preferred"',
    names.MOVABLE_POD: '"true" or "false"',
    names.IDLE_TIMEOUT: '"2h", "30m" or "1d"',
    names.IDLE_ACTION: '"evict" or "when-needed"',
}

_NO_LETTER_OR_DIGIT = re.compile(r",(?:[^\w,]|_)++,")
_LONGEST_CACHED = 32


class Statement(msgspec.Struct, frozen=True):
    """One amount for one container, with the words that it was written in."""

    # Empty for a plain amount, which is the main container's.
    container: str
    amount: str
    value: Memory | int
    key: str
    text: str
    vendor: str = ""
    is_limit: bool = False
    # It counts only if nothing else states that amount.
    is_weak: bool = False

    def __str__(self) -> str:
        return quote(self.key, self.text)


class Filter(NamedTuple):
    """A list, not yet read, that narrows one field of the Selector."""

    field: str
    # Our own annotation that is most like it.
    meaning: str
    key: str
    text: str
    # If set, it counts only where that vendor is allowed.
    vendor: str = ""

    def items(self) -> tuple[str, ...]:
        key, text, meaning = self.key, self.text, self.meaning
        if len(text) > MAX_SELECTOR_LENGTH:
            raise unclear(key, text, f"longer than {MAX_SELECTOR_LENGTH} characters", meaning)
        items = tuple(filter(None, map(str.strip, text.casefold().split(","))))
        joined = f",{','.join(items)},"
        if ";" in text or "|" in text or "\n" in joined:
            raise unclear(key, text, "separate the values with commas", meaning)
        if _NO_LETTER_OR_DIGIT.search(joined):
            raise unclear(key, text, "a value has no letter or digit", meaning)
        if key == names.VENDOR and not set(items) <= set(names.VENDORS):
            raise unclear(key, text, "unknown vendor", meaning)
        return items


class Options(NamedTuple):
    """What applies to every GPU container of the pod."""

    filters: tuple[Filter, ...] = ()
    isolated: bool | None = None
    policy: str | None = None
    node_policy: str = ""
    binds_numa: bool = False
    requires_links: bool = False


def quote(key: str, text: str) -> str:
    shown = text if len(text) <= 60 else text[:57] + "..."
    return f"{key}: {msgspec.json.encode(shown).decode()}"


def unclear(key: str, text: str, why: object, meaning: str) -> RequestError:
    return RequestError(f"{quote(key, text)}: {why}. Write, for example, {EXAMPLES[meaning]}")


def stated_word(
    annotations: Mapping[str, str], key: str, meaning_of: Callable[[str], T | None], fault: str
) -> T | None:
    """Returns what that annotation's word means, or None if it has none. Raises RequestError."""
    if key not in annotations or not (word := annotations[key].strip().lower()):
        return None
    if (meaning := meaning_of(word)) is None:
        raise unclear(key, annotations[key], fault, key)
    return meaning


def stated_truth(annotations: Mapping[str, str], key: str) -> bool | None:
    return stated_word(annotations, key, truth_in, "neither true nor false")


def value_of(amount: str, key: str, text: str) -> Memory | int:
    try:
        return (_cached_value if len(text) <= _LONGEST_CACHED else _value)(amount, text)
    except ValueError as why:
        raise unclear(key, text, why, amount) from None


def _value(amount: str, text: str) -> Memory | int:
    if amount == names.GPUCORES:
        return parse_cores(text)
    if amount != names.GPUS:
        return parse_memory(text)
    if (count := parse_count(text)) > MAX_GPUS:
        raise ValueError(f"a node has at most {MAX_GPUS} GPUs")
    return count


_cached_value = functools.lru_cache(4096)(_value)


def switched_on(limits: list[Statement], warn: Warn) -> list[Statement]:
    """Takes one container's limits. A count of 0 is how charts turn a vendor off."""
    off = {each.vendor: each for each in limits if each.amount == names.GPUS and not each.value}
    for each in limits:
        if each.vendor in off and each.amount != names.GPUS:
            warn(f"{each} is ignored: {off[each.vendor].key} is 0")
    return [each for each in limits if each.vendor not in off]


# So the containers of a pod, and its replicas, share one Selector and what that remembers.
# The cache is small because one entry can take megabytes.
@functools.lru_cache(32)
def selector_of(filters: tuple[Filter, ...], isolated: bool | None, vendor: str = "") -> Selector:
    """The vendor is the one that the container's limits fix."""
    fields = {each.field: each.items() for each in filters if not each.vendor}
    fields["vendors"] = (vendor,) if vendor else tuple(dict.fromkeys(fields.get("vendors", ())))
    selector = _narrowed(Selector(**fields, isolated=isolated), filters)
    return ANY_GPU if selector == ANY_GPU else selector


def _narrowed(selector: Selector, filters: Iterable[Filter]) -> Selector:
    """Applies the filters of the vendors that the selector allows."""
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
