"""Reads gpuslice's own annotations and resource limits."""

import difflib
from collections.abc import Collection, Iterator, Mapping

from msgspec.structs import replace

from gpuslice.gpus.request import MAX_GPU_CONTAINERS, RequestError
from gpuslice.objects import names
from gpuslice.objects.pod import Pod
from gpuslice.requests import kai
from gpuslice.requests.compute_priority import stated_priority
from gpuslice.requests.idle_timeout import IDLE_KEYS, stated_timeout
from gpuslice.requests.statements import (
    EXAMPLES,
    MAX_CONTAINERS_WITH_LIMITS,
    Filter,
    Options,
    Statement,
    Warn,
    quote,
    stated_truth,
    stated_word,
    switched_on,
    unclear,
    value_of,
)

_PLAIN_AMOUNTS = {key: key for key in names.AMOUNTS} | names.AMOUNT_ALIASES
# A guarantee has no effect on a pod, and draws a warning.
_GUARANTEES = names.GUARANTEED_GPUMEM, names.GUARANTEED_GPUCORES
_NO_AMOUNTS = frozenset((*EXAMPLES, *names.WRITTEN, *_GUARANTEES)).difference(names.AMOUNTS)
_FILTERS = dict(zip(names.SELECTORS, ("vendors", "models", "excluded_models", "ids"), strict=True))
_POLICIES = {policy: policy for policy in names.POLICIES}
_REQUIRED = dict.fromkeys(("required", "require", "true", "yes", "on"), True)
_ISOLATION = _REQUIRED | dict.fromkeys(("excluded", "exclude", "false", "no", "off"), False)
_LINKS = _REQUIRED | dict.fromkeys(("preferred", "prefer", "false", "no", "off"), False)
_ON = dict.fromkeys(("on", "true", "yes", "enabled", "1"), True)
_LIMITER = _ON | dict.fromkeys(("off", "false", "no", "disabled", "0"), False)
# Tekton puts this before the name of a step.
_STEP = "step-"


class NoSuchContainer(RequestError):
    """A later webhook may yet add it."""


def annotated_amounts(pod: Pod) -> Iterator[Statement]:
    if not (
        IDLE_KEYS.isdisjoint(pod.metadata.annotations) and IDLE_KEYS.isdisjoint(pod.metadata.labels)
    ):
        _check_idle_timeout(pod)
    containers: dict[str, None] = {}
    named: set[str] = set()
    for key, text in pod.metadata.annotations.items():
        if key in _PLAIN_AMOUNTS:
            amount, container = _PLAIN_AMOUNTS[key], ""
        elif not key.lower().startswith(names.PREFIX) or key in _NO_AMOUNTS:
            continue
        else:
            containers = containers or {each.name: None for each in pod.all_containers}
            amount, container = _split_key(key, text, containers)
            named.add(container)
            if len(named) > MAX_CONTAINERS_WITH_LIMITS:
                raise RequestError(
                    f"more than {MAX_CONTAINERS_WITH_LIMITS} containers ask for a GPU; "
                    f"the most in one pod is {MAX_GPU_CONTAINERS}"
                )
        if not pod.spec.containers:
            raise RequestError("the pod has no container")
        if (value := value_of(amount, key, text)) == 0 and amount == names.GPUS:
            why = "must be at least 1; a pod with no GPU needs no annotation"
            raise unclear(key, text, why, amount)
        yield Statement(container, amount, value, key, text)


def limit_amounts(container: str, limits: Mapping[str, str], warn: Warn) -> list[Statement]:
    found = [
        Statement(container, key, value_of(key, key, limits[key]), key, limits[key], is_limit=True)
        for key in names.OWN_LIMITS
        if key in limits
    ]
    return switched_on(found, warn)


def options(annotations: dict[str, str]) -> Options:
    wants_limiter(annotations)
    stated_priority(annotations)
    stated_truth(annotations, names.MOVABLE_POD)
    filters = [
        Filter(field, key, key, annotations[key])
        for key, field in _FILTERS.items()
        if key in annotations
    ]
    isolated = stated_word(
        annotations, names.ISOLATION, _ISOLATION.get, "neither required nor excluded"
    )
    policy = stated_word(annotations, names.POLICY, _POLICIES.get, "unknown policy")
    links = stated_word(annotations, names.LINKS, _LINKS.get, "neither required nor preferred")
    return Options(tuple(filters), isolated, policy, requires_links=bool(links))


def named_container(pod: Pod, *, reads_kai: bool = False) -> str:
    """Returns nothing if the pod names none."""
    annotations = pod.metadata.annotations
    key = kai.CONTAINER if reads_kai and names.CONTAINER not in annotations else names.CONTAINER
    text = annotations.get(key, "")
    if not (name := text.strip().lower()):
        return ""
    containers = [each.name for each in pod.spec.containers + pod.spec.init_containers]
    if not (found := _container_called(name, containers)):
        raise NoSuchContainer(
            f"{quote(key, text)}: the pod has no such container. "
            f"Write one of {', '.join(containers[:8])}"
        )
    return found


def wants_limiter(annotations: dict[str, str]) -> bool:
    return stated_word(annotations, names.LIMITER, _LIMITER.get, "neither on nor off") is not False


def _check_idle_timeout(pod: Pod) -> None:
    about = pod.metadata
    # No webhook sees a bound pod's labels change, and its request must stay readable.
    if fault := stated_timeout(replace(about, labels={}) if pod.spec.node_name else about).fault:
        raise RequestError(fault)


def _container_called(name: str, containers: Collection[str]) -> str:
    return next((each for each in (name, _STEP + name) if each in containers), "")


def _split_key(key: str, text: str, containers: Collection[str]) -> tuple[str, str]:
    word, _, name = key[len(names.PREFIX) :].partition(".")
    amount = key[: len(names.PREFIX)] + word
    if amount not in names.AMOUNTS:
        if amount in EXAMPLES:
            raise RequestError(f"{quote(key, text)}: applies to the whole pod. Write {amount}")
        known = [each.removeprefix(names.PREFIX) for each in EXAMPLES]
        nearest = names.PREFIX + difflib.get_close_matches(word.lower(), known, 1, 0)[0]
        raise RequestError(
            f"{quote(key, text)}: unknown annotation. Did you mean {nearest}: {EXAMPLES[nearest]}?"
        )
    if not (container := _container_called(name, containers)):
        choices = ", ".join(f"{amount}.{each}" for each in list(containers)[:8])
        raise NoSuchContainer(f"{quote(key, text)}: the pod has no such container. Write {choices}")
    return amount, container
