"""Reads the annotations with which KAI Scheduler's pods ask for a part of a GPU."""

import re
from collections.abc import Iterable, Mapping
from fractions import Fraction

from gpuslice.gpus.request import RequestError
from gpuslice.objects import names
from gpuslice.objects.pod import Pod
from gpuslice.objects.units import MILLION, Memory, parse_memory
from gpuslice.objects.vendors import NVIDIA
from gpuslice.requests.conventions import Conventions
from gpuslice.requests.statements import Statement, quote, value_of

FRACTION, MEMORY, COUNT = "gpu-fraction", "gpu-memory", "gpu-fraction-num-devices"
AMOUNTS = {FRACTION: names.GPUMEM, MEMORY: names.GPUMEM, COUNT: names.GPUS}
CONTAINER = "gpu-fraction-container-name"
QUEUE_LABELS = ("kai.scheduler/queue", "runai/queue")
ONE_SIZE = f"a pod in KAI's syntax needs one of {FRACTION} and {MEMORY}, and no {NVIDIA.count}"

_OTHER_MEMORY = re.compile(r"((gpuslice[.]io|nvidia[.]com|amd[.]com)/)?gpumem(-percentage|[.].+)?")
_DECIMAL = re.compile(r"\+?[0-9]{0,9}[.]?[0-9]{1,24}([eE]-?[0-9]{1,2})?")


def keys_in(annotations: Mapping[str, str]) -> list[str]:
    return [key for key in AMOUNTS if key in annotations]


def why_unread(pod: Pod, limits: Iterable[str], conventions: Conventions) -> str:
    """Returns a warning if a new pod with those limits has KAI's amounts and they do not count."""
    if not (keys := keys_in(pod.metadata.annotations)):
        return ""
    if not conventions.takes(scheduler := pod.spec.scheduler_name):
        return (
            f"gpuslice reads {keys[0]} only if the pod names no scheduler, or if the value "
            f"takeOverSchedulers lists {scheduler}"
        )
    if any(map(_OTHER_MEMORY.fullmatch, (*pod.metadata.annotations, *limits))):
        return f"{keys[0]} is ignored, since the pod also states a gpumem. Keep one of them"
    return ""


def annotated_amounts(annotations: Mapping[str, str]) -> list[Statement]:
    """Returns weak statements, so that a later resize can overrule them."""
    keys = keys_in(annotations)
    if keys and (FRACTION in keys) == (MEMORY in keys):
        written = " with ".join(quote(key, annotations[key]) for key in keys)
        raise RequestError(f"{written}: {ONE_SIZE}")
    # KAI shares only NVIDIA's GPUs, so that is what its pods' images need.
    vendor = "" if annotations.get(names.VENDOR, "").strip() else NVIDIA.name
    return [
        Statement("", AMOUNTS[key], amount_in(key, text), key, text, vendor, is_weak=True)
        for key, text in annotations.items()
        if key in AMOUNTS
    ]


def amount_in(key: str, text: str) -> Memory | int:
    plain = text.strip()
    try:
        if key == MEMORY:
            # However large it is, a plain number is in MiB.
            return parse_memory(f"{plain}Mi" if plain.isdecimal() else plain)
        if key == FRACTION:
            return parse_memory(plain) if plain.endswith("%") else _part(plain)
    except ValueError as why:
        example = '"0.5"' if key == FRACTION else '"4000" (MiB)'
        raise RequestError(f"{quote(key, text)}: {why}. Write, for example, {example}") from None
    if not (count := value_of(names.GPUS, key, text)):
        raise RequestError(f"{quote(key, text)}: must be at least 1")
    return count


def _part(text: str) -> Memory:
    if not _DECIMAL.fullmatch(text) or not 0 < Fraction(text) < 1:
        raise ValueError("not a number above 0 and below 1, with a decimal point")
    # KAI rounds down too, so that three thirds fit on one GPU.
    return Memory(millionths=max(1, int(Fraction(text) * MILLION)))
