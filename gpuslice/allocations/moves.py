"""Which pods may be moved, and the ConfigMap in which moves are asked for and recorded."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import TypeVar

import msgspec

from gpuslice.gpus.allocation import Load, UnreadableAllocation, read_allocation
from gpuslice.gpus.fit import need_of
from gpuslice.gpus.inventory import Gpu
from gpuslice.gpus.request import Request, RequestError
from gpuslice.objects import names
from gpuslice.objects.pod import Metadata, Object, Pod
from gpuslice.objects.resources import Footprint
from gpuslice.objects.units import truth_in
from gpuslice.requests.gangs import gang_of
from gpuslice.requests.parsing import read_request
from gpuslice.teams import kueue
from gpuslice.teams.accounts import Account

T = TypeVar("T")

# A pod that has replaced a moved one stays where it is for this long.
REST_SECONDS = 3600
# These two keep the ConfigMap under its limit of 1 MiB. The first is for one request.
MOST_MOVES = 1000
MOST_MOVES_A_MINUTE = 120
# The ConfigMap's keys. gpuslice defrag writes the first, and the leading extender the others.
REQUEST, PROGRESS, PLANS = "request", "progress", "plans"

# Why a pod is not moved.
PROTECTED = "its disruption budget allows no eviction"
NOT_MOVABLE = "it is not movable"
RESTING = "it has replaced a moved pod within the last hour"

# Their pods come back on the same node, or not at all.
_TIED_TO_A_NODE = ("DaemonSet", "Node")
_QUEUED = (kueue.MANAGED, kueue.POD_SET)


def stated_movable(about: Metadata) -> bool | None:
    """Returns what a pod or a namespace says. What is unclear allows nothing."""
    text = about.annotations.get(names.MOVABLE_POD) or about.labels.get(names.MOVABLE_POD)
    return bool(truth_in(text)) if text else None


def lasting_obstacle(pod: Pod) -> str:
    """Returns why the pod cannot be moved even if it has opted in, or nothing."""
    about = pod.metadata
    if not (controller := about.controller):
        return "it has no controller"
    if controller.kind in _TIED_TO_A_NODE:
        return f"it belongs to a {controller.kind}"
    if names.RESIZE in about.annotations:
        return "it was resized, and its replacement would not be"
    if gang_of(about):
        return "it is in a gang"
    if any(key in about.labels for key in _QUEUED):
        return "Kueue would queue its replacement"
    return "" if names.ALLOCATION in about.annotations else "gpuslice did not place it"


def request_as_allocated(pod: Pod, gpus: Sequence[Gpu]) -> Request | None:
    """Returns what its replacement will ask for. None if it was edited, so that we cannot know."""
    try:
        request, allocation = read_request(pod), read_allocation(pod)
    except (RequestError, UnreadableAllocation):
        return None
    if not request or not allocation or len(request.containers) != len(allocation.containers):
        return None
    by_id = {gpu.id: gpu for gpu in gpus}
    for container in request.containers:
        grants = allocation.containers.get(container.name, [])
        needs = [need_of(container, by_id[e.gpu]) if e.gpu in by_id else None for e in grants]
        if len(grants) != container.gpus or any(
            not need or need[:2] != (grant.memory_mib, grant.cores)
            for need, grant in zip(needs, grants, strict=True)
        ):
            return None
    return request


class WantedMove(msgspec.Struct, frozen=True, rename="camel"):
    uid: str
    node: str
    gpus: list[str]
    # The moves of one group together empty a GPU or a node.
    group: int = 0


class MoveRequest(msgspec.Struct, frozen=True):
    id: str = ""
    moves: list[WantedMove] = []


class StoredMove(msgspec.Struct, frozen=True, rename="camel", kw_only=True):
    """All that the next leader needs to keep the room for the replacement."""

    uid: str
    namespace: str
    name: str
    controller: str
    # Whether the replacement will have the same name.
    keeps_name: bool = False
    grace_seconds: int = 30
    node: str
    loads: dict[str, Load]
    footprint: Footprint
    # What else it takes of a node, such as another vendor's devices.
    other_requests: dict[str, int] = {}
    account: Account
    # The controller's pods that were on that node before.
    siblings: list[str] = []
    is_requested: bool = False


class Progress(msgspec.Struct, rename="camel"):
    version: int = 1
    active: list[StoredMove] = []
    # By the uid of a replacement, the Unix time until which it stays.
    resting: dict[str, int] = {}
    # The Unix times of the last minute's evictions.
    started: list[int] = []
    # The id of a request, and by uid what came of its moves: nothing if it moved, or the cause.
    request: str = ""
    outcomes: dict[str, str] = {}


class StoredRoom(msgspec.Struct, frozen=True):
    """What is held for the pending pod with that uid."""

    uid: str
    node: str
    loads: dict[str, Load]


class StoredPlan(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """All that the next leader needs to keep a plan's room, and to finish its evictions."""

    cause: str
    rooms: list[StoredRoom]
    # The uids of the victims, in one list for each gang and for each other pod.
    victims: list[list[str]]
    # A Unix time.
    expires: int
    overrides_budgets: bool = False


class MovesConfigMap(Object):
    data: Mapping[str, str] = {}

    @property
    def request(self) -> MoveRequest:
        return self._part(REQUEST, MoveRequest)

    @property
    def progress(self) -> Progress:
        return self._part(PROGRESS, Progress)

    @property
    def plans(self) -> list[StoredPlan]:
        return self._part(PLANS, list[StoredPlan])

    def _part(self, key: str, kind: type[T]) -> T:
        with contextlib.suppress(KeyError, msgspec.DecodeError):
            return msgspec.json.decode(self.data[key], type=kind)
        return kind()
