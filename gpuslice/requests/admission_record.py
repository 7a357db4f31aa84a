"""What admission has settled for a pod, and the GPU limits that it has taken out of it."""

import functools

import msgspec

from gpuslice.gpus.request import MAX_GPU_CONTAINERS, RequestError
from gpuslice.objects import names
from gpuslice.objects.pod import Container, Pod, Quantity
from gpuslice.objects.resources import number_in
from gpuslice.requests.statements import MAX_CONTAINERS_WITH_LIMITS, quote

# By container and resource.
MovedLimits = dict[str, dict[str, str]]

_LONGEST_CACHED = 200


class AdmissionRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    # The main container, which the plain amounts apply to.
    container: str = ""
    # The containers that admission has given a slot.
    slots: list[str] = []
    # By container, those of its moved limits that are a LimitRange's defaults.
    defaults: dict[str, list[str]] = {}
    # Limits that are in the pod only for a LimitRange or for Kueue, and ask for nothing.
    placeholders: MovedLimits = {}
    # By resource, the other name under which the pod stated it.
    aliases: dict[str, str] = {}
    # The name of the pod's gang, if admission has taken it from the pod's controller.
    gang: str = ""
    # The MiB and the cores that Kueue has charged for the limits in the pod's template.
    charged: tuple[int, int] | None = None
    # Whether the pod is in one of Kueue's queues.
    queued: bool = False
    # Whether KAI's annotations count.
    kai: bool = False
    # By container, the gpumem that its count of GPUs stood for under --time-slicing.
    slices: dict[str, str] = {}

    def is_placeholder(self, container: str, key: str, value: Quantity) -> bool:
        text = self.placeholders.get(container, {}).get(key)
        return text is not None and number_in(text) == number_in(value)


NO_RECORD = AdmissionRecord()


def admission_record(pod: Pod) -> AdmissionRecord:
    if (text := pod.metadata.annotations.get(names.ADMISSION)) is None:
        return NO_RECORD
    try:
        return (_cached_record if len(text) <= _LONGEST_CACHED else _record)(text)
    except msgspec.DecodeError as error:
        raise _unreadable(names.ADMISSION, text, error) from None


_record = msgspec.json.Decoder(AdmissionRecord).decode
_cached_record = functools.lru_cache(1024)(_record)


def moved_limits(pod: Pod) -> MovedLimits:
    """Returns the limits that admission took out of the pod's containers."""
    if (text := pod.metadata.annotations.get(names.MOVED_LIMITS)) is None:
        return {}
    try:
        return msgspec.json.decode(text, type=MovedLimits)
    except msgspec.DecodeError as error:
        raise _unreadable(names.MOVED_LIMITS, text, error) from None


def gpu_limits(pod: Pod, record: AdmissionRecord) -> MovedLimits:
    """Returns those that are still in the pod, and those that were moved."""
    moved, limits = moved_limits(pod), {}
    for each in limited_containers(pod, moved, names.MOVABLE):
        written = each.resources.requests | each.resources.limits
        limits[each.name] = moved.get(each.name, {}) | {
            key: str(written[key])
            for key in names.MOVABLE.intersection(written)
            if not record.is_placeholder(each.name, key, written[key])
        }
    return limits


def limited_containers(pod: Pod, moved: MovedLimits, keys: frozenset[str]) -> list[Container]:
    limited = [c for c in pod.all_containers if c.name in moved or c.resources.names_any(keys)]
    if len(limited) > MAX_CONTAINERS_WITH_LIMITS:
        raise RequestError(
            f"{len(limited)} containers name a GPU resource; the most in one pod is "
            f"{MAX_CONTAINERS_WITH_LIMITS}, of which {MAX_GPU_CONTAINERS} may get a GPU"
        )
    return limited


def _unreadable(key: str, text: str, error: Exception) -> RequestError:
    return RequestError(f"{quote(key, text)}: {error}. Remove it; gpuslice writes it itself")
