"""Chooses the container that a pod's plain amounts apply to."""

import itertools
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase

from gpuslice.gpus.request import RequestError
from gpuslice.objects import names
from gpuslice.objects.pod import Pod
from gpuslice.requests.statements import Statement, Warn, quote

_INJECTED = ("istio-proxy", "linkerd-proxy", "vault-agent")
_ARGO = "workflows.argoproj.io/"
_OF_ARGO = ("wait", "supervisor")
_KUBECTL_DEFAULT = "kubectl.kubernetes.io/default-container"


def app_containers(
    pod: Pod, sidecars: Sequence[str] = (), authored: Collection[str] = ()
) -> list[str]:
    """Returns those that may be the main one, in order. There are none only if the pod has none.

    sidecars: patterns of further names to pass over.
    authored: the containers that the pod had before any webhook, if that is known.
    """
    every = [each.name for each in pod.spec.containers]
    if len(every) < 2:
        return every
    keys = itertools.chain(pod.metadata.labels, pod.metadata.annotations)
    injected = _INJECTED + _OF_ARGO * any(key.startswith(_ARGO) for key in keys)
    own = [name for name in every if name in authored] or every
    return [name for name in own if name not in injected and not matches(name, sidecars)] or own


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def main_container(
    apps: Sequence[str], amounts: Sequence[Statement], slots: Collection[str], warn: Warn
) -> str:
    """Returns the first, unless only another one has a GPU limit without the plain amounts."""
    first, *others = apps or [""]
    if not others or not (plain := [each for each in amounts if not each.container]):
        return first
    stated: dict[str, set[str]] = {name: set() for name in slots}
    for each in amounts:
        stated.setdefault(each.container, set()).add(each.amount)
    limited = {each.container for each in amounts if each.is_limit}
    lacking = [
        name
        for name in others
        if name in limited and names.GPUMEM not in stated[name] and stated[""] - stated[name]
    ]
    if first in stated or not lacking:
        return first
    if len(lacking) > 1:
        raise RequestError(
            f"{plain[0]} could be meant for container {lacking[0]} or {lacking[1]}, as each has a "
            f"GPU limit. Write {quote(names.CONTAINER, lacking[0])}, or "
            f"{plain[0].amount}.NAME for each"
        )
    warn(
        f"{plain[0]} goes to container {lacking[0]}, which has the GPU limit, and not to {first}. "
        f"To be sure, write {quote(names.CONTAINER, lacking[0])}"
    )
    return lacking[0]


def check_kubectl_default(pod: Pod, main: str, warn: Warn) -> None:
    default = pod.metadata.annotations.get(_KUBECTL_DEFAULT, main)
    if default != main and any(each.name == default for each in pod.all_containers):
        warn(
            f"the GPU goes to container {main}, though {_KUBECTL_DEFAULT} names {default}. "
            f"To choose, write {quote(names.CONTAINER, default)}"
        )
