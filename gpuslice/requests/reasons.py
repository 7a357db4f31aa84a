"""Why a node cannot take a pod, as its FailedScheduling event tells it.

The scheduler counts equal strings, and retries a pod at once whenever its message changes.
So a reason is made of the request and fixed words: never a node's name, a free amount or a time.
"""

from gpuslice.gpus.request import ContainerRequest, Request
from gpuslice.objects.names import ISOLATION
from gpuslice.objects.units import WHOLE_GPU

NO_INVENTORY = "no GPUs reported by a gpuslice agent"
DRA_MODE = "GPUs are offered through ResourceClaims only"
AGENT_IS_AWAY = "its agent is down or is being replaced"
NO_TICKETS = "takes no pod with a ticket claim"
NOT_TOGETHER = "the pod's containers fit on the GPUs one by one, but not together"
NO_NUMA_NODE = "no NUMA node has enough GPUs with room"
NO_LINKED_SET = "not enough GPUs with room are joined by NVLink or XGMI"
NO_ROOM = "not enough GPU room is free, and many pods are pending"
PROMISED = "room is kept here for a pod that this one cannot run beside"
RESERVED = "the GPUs with room are reserved for a pod that is ahead in the queue"
BIND_UNSETTLED = "an earlier bind of this pod is being settled"
REPLACES_A_MOVED_POD = "room is reserved for it, and the moved pod that it replaces has yet to end"
OUTSIDE_THE_DOMAIN = "not in the domain to which the pod's gang must keep"
GANG_HAS_NO_ROOM = "the pod's gang does not fit as a whole"


def gang_is_incomplete(size: int) -> str:
    return f"the pod's gang has fewer than its {size} members"


def gang_is_too_large(most: int) -> str:
    return f"the pod's PodGroup has a minMember above {most}, the size of the largest gang"


def no_pod_group(name: str) -> str:
    return f"the pod's PodGroup {name} does not exist"


def unsupported_pod_group(requirement: str) -> str:
    return f"the pod's PodGroup requires {requirement}, which gpuslice does not support"


def node_problem(problem: str) -> str:
    return f"takes no GPU shares: {problem}"


def unreadable_inventory(cause: str) -> str:
    return f"GPUNode cannot be read: {cause}"


def unreadable_allocation(uid: str, cause: str) -> str:
    """Other namespaces' pods are told this, so it has no name."""
    return f"GPUs blocked: the allocation of pod {uid} cannot be read: {cause}"


GUARANTEED_TO_OTHERS = (
    "would take room that other namespaces are guaranteed, "
    "and its own states no guarantee or weight"
)


def over_quota(quota: str, key: str) -> str:
    return f"would exceed {key} of the ResourceQuota {quota}"


def over_departments_quota(key: str) -> str:
    return f"would exceed {key} of its department"


def unclear_request(cause: str) -> str:
    return f"unclear GPU request: {cause}"


class Shortfalls:
    """The ways in which a node's GPUs can fall short for one container."""

    def __init__(self, request: Request, container: ContainerRequest) -> None:
        single = container.gpus == 1
        suffix = f" (container {container.name})" if len(request.containers) > 1 else ""
        subject = "no GPU" if single else f"fewer than {container.gpus} GPUs"
        has, is_ = ("has", "is") if single else ("have", "are")
        wanted = str(container.selector)
        memory = container.memory

        self.unmatched = f"{subject} with {wanted}{suffix}" if wanted else subject + suffix
        self.too_small = f"{subject} {is_} as large as {memory}{suffix}"
        self.no_instance = (
            f"only MIG instances are large enough, and they lack the compute or need "
            f"{ISOLATION}: required{suffix}"
        )
        self.unhealthy = f"{subject} {is_} healthy{suffix}"
        self.cordoned = f"{subject} {is_} healthy and not cordoned{suffix}"
        self.not_idle = f"{subject} {is_} entirely free{suffix}"
        self.memory = (
            self.not_idle
            if memory == WHOLE_GPU
            else f"{subject} {has} {memory} of memory free{suffix}"
        )
        if request.is_spare:
            self.memory = f"{subject} {has} {memory} of memory to spare{suffix}"
        self.cores = f"{subject} with enough memory {has} {container.cores}% of cores free{suffix}"
        self.slots = f"{subject} with room can take another container (full or exclusive){suffix}"
