"""What why and fit say of one pod."""

from gpuslice.explain import changes
from gpuslice.explain.explanation import Blocker, Explanation
from gpuslice.explain.gangs import GangStatus
from gpuslice.explain.wanted import Wanted
from gpuslice.objects import names
from gpuslice.objects.pod import Fields
from gpuslice.objects.pod_details import PodDetails

MOST_REPLICAS = 1000
NO_QUOTAS = "Quotas are not checked, since you may not list them"


class NodeRequest(Fields):
    requested: bool
    reason: str
    message: str


class Answer(Explanation):
    asks: list[str] = []
    # Up to MOST_REPLICAS, or as many as were asked for. None: not counted.
    replicas_that_fit: int | None = None
    # What could not be taken into account.
    remarks: list[str] = []
    gang: GangStatus | None = None
    # How many pods were evicted for its namespace's guarantee, and are awaited.
    waits_for_borrowers: int = 0
    # Of a pending pod or its gang, counted from 1, and how many are in line.
    place_in_line: int | None = None
    line_length: int | None = None
    # What the extender has told the pod, if there are pools.
    node_request: NodeRequest | None = None

    @classmethod
    def about(cls, pod: PodDetails, wanted: Wanted) -> "Answer":
        """Says as much as can be said without the fleet."""
        answer = cls(remarks=list(wanted.remarks))
        if (told := pod.condition(names.NODE_REQUESTED)).reason:
            answer.node_request = NodeRequest(told.status == "True", told.reason, told.message)
        if wanted.missing:
            answer.obstacles = [Blocker("claim", text) for text in wanted.missing]
            answer.replicas_that_fit = 0
        ways: dict[str, dict[str, None]] = {}
        for request in wanted.requests:
            for each in request.containers:
                ways.setdefault(each.name, {})[changes.describe(each)] = None
        is_named = len(ways) > 1 or (wanted.mode == "shares" and len(pod.all_containers) > 1)
        answer.asks = [
            (f"{name}: " if is_named else "") + ", or else ".join(ways[name]) for name in ways
        ]
        return answer

    def take(self, found: Explanation) -> None:
        self.fits_on, self.obstacles = found.fits_on, found.obstacles
        self.nearest, self.changes = found.nearest, found.changes
        self.waits_for = found.waits_for

    def blame(self, cause: Explanation) -> None:
        """Puts a cause and its remedies before the others."""
        self.fits_on = []
        self.obstacles = cause.obstacles + self.obstacles
        self.changes = cause.changes + self.changes
        self.waits_for = cause.waits_for or self.waits_for
