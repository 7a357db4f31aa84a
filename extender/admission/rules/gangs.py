"""What admission does with the marks that make a pod a member of a gang."""

from gpuslice.gpus.request import RequestError
from gpuslice.objects import names
from gpuslice.objects.pod import Metadata, Owner, Pod
from gpuslice.requests.admission_record import admission_record
from gpuslice.requests.gangs import MAX_GANG_NAME, gang_of, stated_size, terms_of
from gpuslice.requests.other_gangs import NEEDS_A_GANG
from gpuslice.requests.statements import Warn, quote, unclear

_UID_CHARACTERS = 8


def has_own_marks(pod: Metadata) -> bool:
    return names.GANG in pod.annotations or names.GANG_SIZE in pod.annotations


def name_gang(pod: Pod, annotations: dict[str, str]) -> str:
    """Writes a name into those annotations if the pod has only a size, and gives that name."""
    if not has_own_marks(pod.metadata):
        _check_options(pod.metadata)
        return ""
    earlier = ""
    if (written := admission_record(pod).gang) and annotations.get(names.GANG) == written:
        # A copy may have another controller, and a later webhook may have named a group.
        earlier = annotations.pop(names.GANG)
    about = Metadata(annotations=annotations, labels=pod.metadata.labels)
    _check(about)
    if gang_of(about) or names.GANG_SIZE not in annotations:
        return ""
    controller = pod.metadata.controller
    if not (name := _name_of(controller) if controller else earlier):
        raise RequestError(
            f"{quote(names.GANG_SIZE, annotations[names.GANG_SIZE])}: the pod has no controller "
            f'to name its gang after. Give each member the same name, as {names.GANG}: "train"'
        )
    annotations[names.GANG] = name
    return name


def is_member(pod: Metadata, *, asks: bool) -> bool:
    """Judges a new pod. Another tool's group that needs no GPU is never refused for its size."""
    if not gang_of(pod):
        return has_own_marks(pod)
    try:
        stated_size(pod)
    except RequestError:
        if asks or has_own_marks(pod):
            raise
        return False
    return True


def cannot_hold_back(pod: Metadata, having: str, warn: Warn) -> None:
    """Another tool's marks may be meant for that tool alone, so they draw only a warning."""
    why = f"gpuslice cannot make a pod with {having} wait for the rest of its gang"
    if has_own_marks(pod):
        raise RequestError(f"{why}. Remove that, or {names.GANG_SIZE} and {names.GANG}")
    warn(why)


def judge_gang_edit(pod: Metadata, before: Metadata) -> list[str]:
    """Judges a pending pod's edit. The extender reads the marks anew at each try."""
    keys = names.GANG, names.GANG_SIZE, *names.GANG_OPTIONS
    if all(pod.annotations.get(key) == before.annotations.get(key) for key in keys):
        return []
    if gang_of(pod):
        try:
            terms_of(pod)
        except RequestError as cause:
            return [f"the pod will not be placed: {cause}"]
    elif has_own_marks(pod):
        return [f"the pod is in no gang unless it has both {names.GANG} and {names.GANG_SIZE}"]
    return []


def _check_options(pod: Metadata) -> None:
    for key in names.GANG_OPTIONS:
        if text := pod.annotations.get(key, "").strip():
            if not gang_of(pod):
                raise RequestError(f"{quote(key, text)}: {NEEDS_A_GANG}")
            terms_of(pod)


def _check(pod: Metadata) -> None:
    terms_of(pod)
    if (text := pod.annotations.get(names.GANG)) is None:
        return
    if not 0 < len(text.strip()) <= MAX_GANG_NAME:
        why = f"a name has from 1 to {MAX_GANG_NAME} characters"
        raise unclear(names.GANG, text, why, names.GANG)
    if not gang_of(pod):
        raise RequestError(
            f"{quote(names.GANG, text)}: the gang has no size. "
            f'Add, for example, {names.GANG_SIZE}: "6"'
        )


def _name_of(controller: Owner) -> str:
    """The name has a part of the UID, so a Job that is created again is another gang."""
    ending = f"-{controller.uid[:_UID_CHARACTERS]}"
    return f"{controller.kind.lower()}-{controller.name}"[: MAX_GANG_NAME - len(ending)] + ending
