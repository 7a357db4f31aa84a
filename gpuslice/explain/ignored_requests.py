"""Finds what looks like a GPU request and is not honoured.

deploy/base/warnings.yaml does the same inside the API server, and a test keeps the two alike.
"""

import functools
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from gpuslice.explain.respelling import OPTIONS, respelt
from gpuslice.gpus.request import RequestError
from gpuslice.objects import names
from gpuslice.objects.pod import Metadata, Pod, Quantity
from gpuslice.objects.resources import number_in
from gpuslice.objects.vendors import NVIDIA
from gpuslice.requests import kai
from gpuslice.requests.conventions import NO_CONVENTIONS, Conventions
from gpuslice.requests.gangs import KUEUE_COUNT, stated_size
from gpuslice.requests.pod_groups import COSCHEDULING_LABEL
from gpuslice.requests.statements import EXAMPLES, MAX_WARNINGS, value_of
from gpuslice.teams.entitlements import GUARANTEE_KEYS
from gpuslice.teams.kueue import QUEUE_NAME
from gpuslice.teams.quota import meaning_of, split_model

_AMOUNT = (
    r"v?gpu[-_.]?(mem(ory)?|ram|cores?|fraction)([-_.]?(limit|percent(age)?|ratio|num-devices))?"
)
# Of an annotation or a label, in lower case.
_LIKE_A_KEY = re.compile(
    rf"(.*[/.])?{_AMOUNT}|(nvidia|amd)[.]com/v?gpus?"
    rf"|gpu[-_]?slices?([.-][a-z]+)?[/.]((gpu|mem|core|gang).*|{OPTIONS})"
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
_READ = frozenset(
    (*EXAMPLES, *names.AMOUNT_ALIASES, *names.PERCENTAGES, *kai.AMOUNTS, kai.CONTAINER)
)
_MANAGED = frozenset((*names.MOVABLE, names.SLOT, names.STEERED))
_ASKING = frozenset((names.SLOT, *names.OWN_LIMITS, *names.SHARE_LIMITS))


def in_workload(
    kind: str,
    outer: Sequence[Metadata],
    templates: Sequence[Pod],
    conventions: Conventions = NO_CONVENTIONS,
) -> list[str]:
    """`outer` is the metadata of the object, and of any templates in it but a pod's."""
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
        if any(_is_ours(template, conventions) for template in templates):
            found += _kai_queues(about.labels)
    for template in templates:
        found += _unclear_values(template, conventions) + _faults_of_gang(template.metadata)
        found += _faults_of_kai(template, conventions)
        found += in_new_pod(template, conventions, asks=_asks(template))
    if kind not in ("Pod", "Deployment") and any(QUEUE_NAME in about.labels for about in outer):
        found += filter(None, (_not_charged(kind, each, conventions) for each in templates))
    return list(dict.fromkeys(found))[:MAX_WARNINGS]


def in_pod(
    pod: Pod, conventions: Conventions = NO_CONVENTIONS, *, has_claims: bool = False
) -> list[str]:
    found = _unclear_values(pod, conventions) + _faults_of_kai(pod, conventions)
    found += in_new_pod(pod, conventions, asks=_asks(pod))
    is_admitted = names.ADMISSION in pod.metadata.annotations or names.SLOT in _resources(pod)
    if not (is_admitted or has_claims):
        amounts = _amounts(pod, conventions)
        found += [
            f"the annotation {key} has no effect, since gpuslice did not admit the pod. "
            "Create the pod with it, outside ignoredNamespaces and without hami.io/webhook: ignore"
            for key in pod.metadata.annotations
            if key in amounts or key == names.GANG_SIZE
        ]
    return list(dict.fromkeys(found))[:MAX_WARNINGS]


def in_new_pod(pod: Pod, conventions: Conventions, *, asks: bool) -> list[str]:
    """Finds what admission does not refuse. `asks` tells if it has a request that we read."""
    return list(itertools.islice(_in_new_pod(pod, conventions, asks), MAX_WARNINGS))


def _in_new_pod(pod: Pod, conventions: Conventions, asks: bool) -> Iterator[str]:
    yield from _misplaced_team_keys(pod.metadata)
    yield from _in_labels(pod.metadata.labels)
    if (queues := _kai_queues(pod.metadata.labels)) and _is_ours(pod, conventions):
        yield from queues
    for key, text in pod.metadata.annotations.items():
        if key not in _READ and "gpu" in key.lower() and _is_unread(key):
            yield f"gpuslice does not read the annotation {key}. Write {respelt(key, text)}"
    for key, value in _resources(pod).items():
        if "/" not in key or key in _MANAGED or key in conventions.aliases:
            continue
        if key == names.SHARED_GPU:
            yield (
                f"gpuslice does not manage {key}, so only NVIDIA's device plugin can serve the "
                "pod. List the resource in the value timeSlicing, or replace it with the pod "
                f"annotation {names.GPUMEM}"
            )
        elif _is_like_a_resource(key):
            yield (
                f"gpuslice does not read the resource {key}. "
                f"Write the pod annotation {respelt(key, str(value))}"
            )
        elif asks and _ACCELERATOR.fullmatch(key.lower()):
            yield (
                f"gpuslice does not manage {key}, so the pod waits for a node that offers both it "
                "and a share. Keep one of them"
            )


def in_policy(kind: str, keys: Iterable[str], aliases: Collection[str] = ()) -> list[str]:
    """Takes a ResourceQuota or a LimitRange."""
    is_quota = kind == "ResourceQuota"
    found = []
    for key in dict.fromkeys(keys):
        resource = re.sub(r"^(limits|requests)[.]", "", key) if is_quota else key
        is_enforced = resource in aliases or (meaning_of(key) if is_quota else key in _MANAGED)
        is_on_a_model = is_quota and re.search("/gpu(mem|cores)[.]", key)
        is_alike = is_on_a_model or _is_like_a_resource(resource) or _is_like_a_key(resource)
        if is_alike and not is_enforced:
            right = re.split("-limit|[:,]", respelt(key, ""))[0]
            right = f"limits.{right}{_model_in(key)}" if is_quota else right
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
    model = re.search("[a-z]*[0-9][^/]*$", key.lower())
    return f".{model[0]}" if model else ""


def _is_ours(pod: Pod, conventions: Conventions) -> bool:
    has_gpu = any("gpu" in key for key in (*pod.metadata.annotations, *_resources(pod)))
    return has_gpu and conventions.takes(pod.spec.scheduler_name)


def _kai_queues(labels: Mapping[str, str]) -> list[str]:
    return [
        f"gpuslice does not read the label {key}, since its teams are namespaces. Run the pod in "
        f"a namespace for {labels[key]}, and write that queue's quota as "
        f"{names.GUARANTEED_GPUMEM} on a ResourceQuota there"
        for key in kai.QUEUE_LABELS
        if key in labels
    ]


def _faults_of_kai(pod: Pod, conventions: Conventions) -> list[str]:
    keys, limits = kai.keys_in(pod.metadata.annotations), _resources(pod)
    if not keys or names.ADMISSION in pod.metadata.annotations:
        return []
    if why := kai.why_unread(pod, limits, conventions):
        return [why]
    if (kai.FRACTION in keys) == (kai.MEMORY in keys) or number_in(limits.get(NVIDIA.count, 0)):
        return [f"{kai.ONE_SIZE}, so the pod is refused"]
    return []


def _not_charged(kind: str, template: Pod, conventions: Conventions) -> str:
    amounts, aliases = _amounts(template, conventions), conventions.aliases
    if not amounts or any(k.endswith("/gpumem") or k in aliases for k in _resources(template)):
        return ""
    sizes = (text for key, text in amounts.items() if re.search("mem(ory)?([.]|$)", key))
    # Kueue cannot charge a percentage either.
    size = next((text for text in sizes if re.fullmatch("[0-9.]+([MG]i?)?", text.strip())), "")
    return (
        f"Kueue does not charge a {kind} for annotations, so its pods are refused. "
        f"Write the resource limit {respelt(names.GPUMEM, size)}"
    )


def _faults_of_gang(template: Metadata) -> list[str]:
    annotations = template.annotations
    if names.GANG_SIZE in annotations:
        try:
            stated_size(template)
        except RequestError:
            return [_unclear(names.GANG_SIZE, annotations[names.GANG_SIZE])]
    elif names.GANG in annotations and not (
        KUEUE_COUNT in annotations or COSCHEDULING_LABEL in template.labels
    ):
        return [f"the gang has no size, so the pod is refused. Add {names.GANG_SIZE}"]
    return []


def _unclear(key: str, text: str) -> str:
    return f"the value of {key} is unclear, so the pod is refused. Write {respelt(key, text)}"


def _unclear_values(pod: Pod, conventions: Conventions) -> list[str]:
    amounts = _amounts(pod, conventions).items()
    return [_unclear(key, text) for key, text in amounts if not _is_clear(key, text)]


def _amounts(pod: Pod, conventions: Conventions) -> dict[str, str]:
    """Returns the annotations that state an amount, with KAI's if admission would read them."""
    annotations = pod.metadata.annotations
    skips_kai = names.ADMISSION in annotations or kai.why_unread(pod, _resources(pod), conventions)
    return {
        key: text
        for key, text in annotations.items()
        if _amount_of(key) or (key in kai.AMOUNTS and not skips_kai)
    }


def _is_unread(key: str) -> bool:
    if _is_read(key) or key in names.WRITTEN or _is_like_a_team_key(key):
        return False
    return _is_like_a_key(key) or key.lower().startswith(names.PREFIX)


def _in_labels(labels: Mapping[str, str]) -> Iterator[str]:
    for key, text in labels.items():
        if "gpu" in key.lower() and _is_like_a_key(key):
            yield f"the label {key} asks for no GPU. Write the pod annotation {respelt(key, text)}"


def _asks(pod: Pod) -> bool:
    return any(map(_is_read, pod.metadata.annotations)) or not _ASKING.isdisjoint(_resources(pod))


def _resources(pod: Pod) -> dict[str, Quantity]:
    """Returns each limit with the first value that a container gives it."""
    limits: dict[str, Quantity] = {}
    for container in (*pod.spec.containers, *pod.spec.init_containers):
        for key, value in container.resources.limits.items():
            limits.setdefault(key, value)
    return limits


def _is_read(key: str) -> bool:
    return key in _READ or bool(_amount_of(key))


def _amount_of(key: str) -> str:
    return match[1] if (match := _AMOUNT_KEY.fullmatch(key)) else names.AMOUNT_ALIASES.get(key, "")


def _is_clear(key: str, text: str) -> bool:
    amount = _amount_of(key)
    try:
        if key in kai.AMOUNTS:
            return bool(kai.amount_in(key, text))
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
