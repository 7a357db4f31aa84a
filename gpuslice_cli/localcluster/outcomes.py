"""What the scheduler made of a pod."""

from gpuslice.model.pod import Fields, Object


class _Condition(Fields):
    type: str
    reason: str = ""
    message: str = ""


class _Status(Fields):
    phase: str = ""
    conditions: list[_Condition] = []


class _Spec(Fields):
    node_name: str = ""


class PodOutcome(Object):
    spec: _Spec
    status: _Status

    @property
    def refusal(self) -> str:
        """Why no node takes the pod, less the scheduler's remarks on claims and preemption."""
        for condition in self.status.conditions:
            if (condition.type, condition.reason) == ("PodScheduled", "Unschedulable"):
                return condition.message.partition(". no new claims")[0].partition(". preemption:")[
                    0
                ]
        return ""
