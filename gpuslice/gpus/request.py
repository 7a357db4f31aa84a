"""What a pod asks for, however it was spelt."""

import functools
import re
from collections.abc import Sequence

import msgspec

from gpuslice.gpus.inventory import Gpu
from gpuslice.objects.units import WHOLE_GPU, Memory

_WORD = re.compile(r"[^\W_]+")
_SEPARATOR = re.compile(r"[^\w, ]|_")
MAX_GPU_CONTAINERS = 64


def model_words(model: str) -> frozenset[str]:
    return frozenset(_WORD.findall(model.casefold()))


class WordLists:
    """Matches a model against thousands of entries, by whole words: A10 does not match A100."""

    def __init__(self, entries: Sequence[str]) -> None:
        text = ",".join(entries)
        if text.count(",") >= len(entries):
            text = ",".join(entry.replace(",", " ") for entry in entries)
        cleaned = _SEPARATOR.sub(" ", text.casefold()).split(",") if entries else []
        # Most entries are one word, which takes a single lookup.
        self._single = frozenset(cleaned)
        self._several = [entry.split() for entry in self._single if " " in entry or not entry]

    def any_within(self, words: frozenset[str]) -> bool:
        return not self._single.isdisjoint(words) or any(map(words.issuperset, self._several))


class Selector(msgspec.Struct, frozen=True, cache_hash=True, dict=True):
    """Which GPUs will do. Values are in lower case; an empty field allows any.

    The lists can be long, so it remembers its answers, and equal ones should be one object.
    """

    vendors: tuple[str, ...] = ()
    models: tuple[str, ...] = ()
    excluded_models: tuple[str, ...] = ()
    ids: tuple[str, ...] = ()
    excluded_ids: tuple[str, ...] = ()
    # As in HAMi, these may stand anywhere in the model's name.
    model_parts: tuple[str, ...] = ()
    excluded_model_parts: tuple[str, ...] = ()
    # Whether the hardware must keep it apart from other pods, or must not.
    isolated: bool | None = None

    def __str__(self) -> str:
        return self._text

    @functools.cached_property
    def _text(self) -> str:
        parts = (
            ("vendor", self.vendors),
            ("model", self.models),
            ("type", self.model_parts),
            ("a model other than", self.excluded_models + self.excluded_model_parts),
            ("isolation", {True: ("required",), False: ("excluded",), None: ()}[self.isolated]),
            ("id", self.ids),
            ("an id other than", self.excluded_ids),
        )
        text = " and ".join(f"{label} {' or '.join(values)}" for label, values in parts if values)
        return text if len(text) <= 160 else text[:157] + "..."

    def allows(self, gpu: Gpu) -> bool:
        own = gpu.id.casefold()
        ids, excluded_ids = self._id_sets
        is_named = (not ids or own in ids) and own not in excluded_ids
        return is_named and self.allows_model(gpu.vendor, gpu.model, gpu.isolation)

    def allows_model(self, vendor: str, model: str, isolation: str = "") -> bool:
        key = vendor, model, isolation
        if (answer := self._answers.get(key)) is None:
            answer = self._answers[key] = self._judge(*key)
        return answer

    @functools.cached_property
    def _answers(self) -> dict[tuple[str, str, str], bool]:
        return {}

    @functools.cached_property
    def _id_sets(self) -> tuple[frozenset[str], frozenset[str]]:
        return frozenset(self.ids), frozenset(self.excluded_ids)

    @functools.cached_property
    def _word_lists(self) -> tuple[WordLists, WordLists]:
        return WordLists(self.models), WordLists(self.excluded_models)

    def _judge(self, vendor: str, model: str, isolation: str) -> bool:
        if self.isolated not in (None, bool(isolation)):
            return False
        if self.vendors and vendor not in self.vendors:
            return False
        # HAMi puts the vendor before a name that lacks it.
        name = f"{vendor}-{model}".casefold()
        if any(map(name.__contains__, self.excluded_model_parts)):
            return False
        if self.model_parts and not any(map(name.__contains__, self.model_parts)):
            return False
        words, (wanted, excluded) = model_words(model), self._word_lists
        return not excluded.any_within(words) and (not self.models or wanted.any_within(words))


ANY_GPU = Selector()


class ContainerRequest(msgspec.Struct, frozen=True, cache_hash=True):
    name: str
    gpus: int = 1
    memory: Memory = WHOLE_GPU
    memory_limit: Memory | None = None
    # None is "not stated", which makes a whole GPU's memory exclusive.
    cores: int | None = None
    selector: Selector = ANY_GPU
    one_numa_node: bool = False
    # Whether its GPUs must be joined by NVLink or XGMI.
    is_linked: bool = False
    # Whether it must get no more than it states, because Kueue charges only that.
    is_exact: bool = False

    @property
    def needs_one_set(self) -> bool:
        return self.one_numa_node or self.is_linked


class Request(msgspec.Struct, frozen=True, cache_hash=True):
    containers: tuple[ContainerRequest, ...]
    # The sets of these containers that run at the same time; the lasting one comes last.
    phases: tuple[frozenset[str], ...]
    policy: str | None = None
    # If set, this chooses the node, and the policy only the GPUs on it.
    node_policy: str = ""
    # Whether the containers' memory is only a limit, on memory that nobody uses.
    is_spare: bool = False


class RequestError(ValueError):
    """The pod's request is unclear. The text is for the person who wrote it."""
