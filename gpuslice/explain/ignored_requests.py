"""Finds what looks like a GPU request and is not honoured.

deploy/base/warnings.yaml does the same inside the API server, and a test keeps the two alike.
"""

import functools
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence

from gpuslice.gpus.request import RequestError
from gpuslice.objects import names
from gpuslice.objects.pod import Metadata, Pod
from gpuslice.requests.gangs import KUEUE_COUNT, stated_size
from gpuslice.requests.pod_groups import COSCHEDULING_LABEL
from gpuslice.requests.statements import EXAMPLES, MAX_WARNINGS, value_of
from gpuslice.teams.entitlements import GUARANTEE_KEYS
from gpuslice.teams.kueue import QUEUE_NAME
from gpuslice.teams.quota import meaning_of, split_model

_AMOUNT = (
    r"v?gpu[-_.]?(mem(ory)?|ram|cores?|fraction)([-_.]?(limit|percent(age)?|ratio|num-devices))?"
)
_OPTIONS = (
    "vendor|model|exclude-model|gpu-id|isolation|policy|limiter|container|links"
    "|gang|gang-size|gang-within|gang-near|gang-timeout"
)
# Of an annotation or a label, in lower case.
_LIKE_A_KEY = re.compile(
    rf"(.*[/.])?{_AMOUNT}|(nvidia|amd)[.]com/v?gpus?"
    rf"|gpu[-_]?slices?([.-][a-z]+)?[/.]((gpu|mem|core|gang).*|{_OPTIONS})"
)
_GUARANTEE, _WEIGHT, _PARENT = "g[ua]+r+[ae]+nt", "w[ei]+[gh]+t", "par+[ae]nt|department"
_LIKE_A_TEAM_KEY = re.compile(
    rf"gpu[-_]?slice.*({_GUARANTEE}|{_WEIGHT}|{_PARENT})|{_GUARANTEE}[a-z]*[-_.]?{_AMOUNT}([.].+)?$"
)
_LIKE_A_RESOURCE = re.compile(
    rf".*/({_AMOUNT}|vgpus?|gpus)|(.*[.])?gpu-?slices?[.][a-z]+/(gpu|mem|core).*"
    r"|(.*[.])?(volcano[.]sh|koordinator[.]sh|aliyun[.]com|tencent[.]com)/.*(gpu|vcuda).*"
)
_ACCELERATOR = re.compile(
    r".*(gpu|vcuda|nvidia[.]com/mig-|amd[.]com/[cdqst]px|ascend|/v?mlu|/dcu).*"
)
_AMOUNT_KEY = re.compile(r"(gpuslice[.]io/(?:gpumem|gpumem-limit|gpucores|gpus))(?:[.].+)?")
_READ = frozenset((*EXAMPLES, *names.AMOUNT_ALIASES, *names.PERCENTAGES))
_MANAGED = frozenset((*names.MOVABLE, names.SLOT, names.STEERED))
_ASKING = frozenset((names.SLOT, *names.OWN_LIMITS, *names.SHARE_LIMITS))
# The first whose pattern is found in the key.
_SPELLINGS = (
    ("gang.*name", f'{names.GANG}: "train"'),
    ("gang", f'{names.GANG_SIZE}: "6"'),
    ("num|count|gpus?([.-][a-z]*[0-9].*)?$", f'{names.GPUS}: "2"'),
    ("fraction|percent|ratio", f'{names.GPUMEM}: "50%"'),
    ("mem.*limit", f'{names.GPUMEM_LIMIT}: "8Gi"'),
    ("mem|ram", f'{names.GPUMEM}: "4Gi"'),
    ("core", f'{names.GPUCORES}: "30"'),
)


def in_workload(
    kind: str, outer: Sequence[Metadata], templates: Sequence[Pod], aliases: Collection[str] = ()
) -> list[str]:
    """outer: the metadata of the object, and of any templates in it that are not a pod's."""
    found = [
        f"the annotation {key} has no effect on a {kind}. Put it on the pod or its template"
        for about in outer
        for key in about.annotations
        if (_is_like_a_key(key) or _is_read(key))
        and not _is_like_a_team_key(key)
        and not (kind == "Namespace" and key in names.FOR_NAMESPACES_TOO)
        and not any(key in each.metadata.annotations for each in templates)
    ]
    for about in outer:
        found += _misplaced_team_keys(about)
        found += _in_labels(about.labels)
    for template in templates:
        found += _unclear_values(template) + _faults_of_gang(template.metadata)
        found += in_new_pod(template, aliases, asks=_asks(template))
    if kind not in ("Pod", "Deployment") and any(QUEUE_NAME in about.labels for about in outer):
        found += [
            f"Kueue does not charge a {kind} for annotations, so its pods are refused. "
            f"Write the resource limit {names.GPUMEM}: 4Gi"
            for template in templates
            if any(map(_amount_of, template.metadata.annotations))
            and not any(key.endswith("/gpumem") or key in aliases for key in _resources(template))
        ]
    return list(dict.fromkeys(found))[:MAX_WARNINGS]


def in_pod(pod: Pod, aliases: Collection[str] = (), *, has_claims: bool = False) -> list[str]:
    found = [*_unclear_values(pod), *in_new_pod(pod, aliases, asks=_asks(pod))]
    is_admitted = names.ADMISSION in pod.metadata.annotations or names.SLOT in _resources(pod)
    if not (is_admitted or has_claims):
        found += [
            f"the annotation {key} has no effect, since gpuslice did not admit the pod. "
            "Create the pod with it, outside ignoredNamespaces and without hami.io/webhook: ignore"
            for key in pod.metadata.annotations
            if _amount_of(key) or key == names.GANG_SIZE
        ]
    return list(dict.fromkeys(found))[:MAX_WARNINGS]


def in_new_pod(pod: Pod, aliases: Collection[str], *, asks: bool) -> list[str]:
    """What admission does not refuse. asks: whether the pod has a request that we do read."""
    return list(itertools.islice(_in_new_pod(pod, aliases, asks), MAX_WARNINGS))


def _in_new_pod(pod: Pod, aliases: Collection[str], asks: bool) -> Iterator[str]:
    yield from _misplaced_team_keys(pod.metadata)
    yield from _in_labels(pod.metadata.labels)
    for key in pod.metadata.annotations:
        if key not in _READ and "gpu" in key.lower() and _is_unread(key):
            yield f"gpuslice does not read the annotation {key}. Write {_spelling(key)}"
    for key in _resources(pod):
        if "/" not in key or key in _MANAGED or key in aliases:
            continue
        if _is_like_a_resource(key):
            yield (
                f"gpuslice does not read the resource {key}. "
                f"Write the pod annotation {_spelling(key)}"
            )
        elif asks and _ACCELERATOR.fullmatch(key.lower()):
            yield (
                f"gpuslice does not manage {key}, so the pod waits for a node that offers both it "
                "and a share. Keep one of them"
            )


def in_policy(kind: str, keys: Iterable[str], aliases: Collection[str] = ()) -> list[str]:
    """Of a ResourceQuota or a LimitRange."""
    is_quota = kind == "ResourceQuota"
    found = []
    for key in dict.fromkeys(keys):
        resource = re.sub(r"^(limits|requests)[.]", "", key) if is_quota else key
        is_enforced = resource in aliases or (meaning_of(key) if is_quota else key in _MANAGED)
        is_on_a_model = is_quota and re.search("/gpu(mem|cores)[.]", key)
        is_alike = is_on_a_model or _is_like_a_resource(resource) or _is_like_a_key(resource)
        if is_alike and not is_enforced:
            right = re.split("-limit|[:,]", _spelling(key))[0]
            right = f"limits.{right}{_model_in(key.rpartition('/')[2])}" if is_quota else right
            found.append(f"gpuslice does not enforce {key}. Write {right}")
    return found[:MAX_WARNINGS]


def on_quota(annotations: Iterable[str]) -> list[str]:
    return [
        f"gpuslice does not read the annotation {key} on a ResourceQuota. Write {_team_key(key)}"
        for key in annotations
        if key not in (names.WEIGHT, names.PARENT)
        and split_model(key)[0] not in GUARANTEE_KEYS
        and (key.lower().startswith(names.PREFIX) or _is_like_a_team_key(key))
    ][:MAX_WARNINGS]


def _misplaced_team_keys(about: Metadata) -> Iterator[str]:
    for key in filter(_is_like_a_team_key, about.annotations):
        # A container may have any name.
        if not _AMOUNT_KEY.fullmatch(key):
            what = {names.WEIGHT: "weight", names.PARENT: "parent"}.get(_team_key(key), "guarantee")
            yield f"the annotation {key} has no effect here. A {what} belongs on a ResourceQuota"


def _team_key(key: str) -> str:
    """Returns the annotation of a ResourceQuota that was probably meant."""
    for pattern, right in ((_WEIGHT, names.WEIGHT), (_PARENT, names.PARENT)):
        if re.search(pattern, key.lower()):
            return right
    amount = names.GUARANTEED_GPUCORES if "core" in key.lower() else names.GUARANTEED_GPUMEM
    return amount + _model_in(key)


def _model_in(key: str) -> str:
    return ".MODEL" if re.search("[0-9]", key) else ""


def _faults_of_gang(template: Metadata) -> list[str]:
    annotations = template.annotations
    if names.GANG_SIZE in annotations:
        try:
            stated_size(template)
        except RequestError:
            return [_unclear(names.GANG_SIZE, f'{names.GANG_SIZE}: "6"')]
    elif names.GANG in annotations and not (
        KUEUE_COUNT in annotations or COSCHEDULING_LABEL in template.labels
    ):
        return [f"the gang has no size, so the pod is refused. Add {names.GANG_SIZE}"]
    return []


def _unclear(key: str, example: str) -> str:
    return f"the value of {key} is unclear, so the pod is refused. Write, for example, {example}"


def _unclear_values(pod: Pod) -> list[str]:
    return [
        _unclear(key, _spelling(amount))
        for key, text in pod.metadata.annotations.items()
        if (amount := _amount_of(key)) and not _is_clear(amount, key, text)
    ]


def _is_unread(key: str) -> bool:
    if _is_read(key) or key in names.WRITTEN or _is_like_a_team_key(key):
        return False
    return _is_like_a_key(key) or key.lower().startswith(names.PREFIX)


def _in_labels(labels: Iterable[str]) -> Iterator[str]:
    for key in labels:
        if "gpu" in key.lower() and _is_like_a_key(key):
            yield f"the label {key} asks for no GPU. Write the pod annotation {_spelling(key)}"


def _asks(pod: Pod) -> bool:
    return any(map(_is_read, pod.metadata.annotations)) or not _ASKING.isdisjoint(_resources(pod))


def _resources(pod: Pod) -> dict[str, None]:
    return {key: None for each in pod.all_containers for key in each.resources.limits}


def _is_read(key: str) -> bool:
    return key in _READ or bool(_amount_of(key))


def _amount_of(key: str) -> str:
    return match[1] if (match := _AMOUNT_KEY.fullmatch(key)) else names.AMOUNT_ALIASES.get(key, "")


def _is_clear(amount: str, key: str, text: str) -> bool:
    try:
        return value_of(amount, key, text) != 0 or amount != names.GPUS
    except RequestError:
        return False


@functools.lru_cache(1024)
def _is_like_a_key(key: str) -> bool:
    return bool(_LIKE_A_KEY.fullmatch(key.lower()))


def _is_like_a_team_key(key: str) -> bool:
    return "gpu" in (lower := key.lower()) and bool(_LIKE_A_TEAM_KEY.search(lower))


def _is_like_a_resource(key: str) -> bool:
    return "/" in key and bool(_LIKE_A_RESOURCE.fullmatch(key.lower()))


def _spelling(key: str) -> str:
    word = key.lower().rpartition("/")[2]
    if option := re.search(f"({_OPTIONS})$", word):
        return names.PREFIX + option[0]
    guesses = (right for pattern, right in _SPELLINGS if re.search(pattern, word))
    return next(guesses, f"{names.GPUMEM}, /gpucores, /gpus or /{_OPTIONS.replace('|', ', /')}")
