"""A pod with what people ask about: where it may run, and how it is getting on."""

from typing import Any

import msgspec

from gpuslice.objects.environment import PodWithEnv, SpecWithEnv, StatusWithClaims
from gpuslice.objects.pod import ContainerStatus


class _ContainerStatus(ContainerStatus):
    state: dict[str, dict[str, Any]] = {}


class _Status(StatusWithClaims):
    nominated_node_name: str = ""
    container_statuses: list[_ContainerStatus] = []
    init_container_statuses: list[_ContainerStatus] = []


class SpecDetails(SpecWithEnv):
    scheduling_gates: list[dict[str, str]] = []


class PodDetails(PodWithEnv):
    spec: SpecDetails = msgspec.field(default_factory=SpecDetails)
    status: _Status = msgspec.field(default_factory=_Status)

    @property
    def refusal(self) -> str:
        """Why no node takes the pod, less the scheduler's remarks on claims and preemption."""
        scheduled = self.condition("PodScheduled")
        message = scheduled.message if scheduled.reason == "Unschedulable" else ""
        for remark in (". no new claims", ". still not schedulable", ". preemption:"):
            message = message.partition(remark)[0]
        return message

    @property
    def waiting_containers(self) -> dict[str, dict[str, Any]]:
        """By name, each one's reason and message."""
        statuses = self.status.init_container_statuses + self.status.container_statuses
        return {each.name: each.state["waiting"] for each in statuses if "waiting" in each.state}

    @property
    def standing(self) -> str:
        if self.metadata.deletion_timestamp:
            return "Terminating"
        if not self.spec.node_name:
            return "Waiting"
        return "Starting" if self.status.phase == "Pending" else self.status.phase

    @property
    def schedulers_words(self) -> str:
        if gates := [each.get("name", "") for each in self.spec.scheduling_gates]:
            return f"It waits for the scheduling gates {', '.join(gates)} to be removed"
        untried = (
            f"Nothing: {self.spec.scheduler_name} has not tried it. gpuslice doctor may say why"
        )
        return self.refusal or self.condition("PodScheduled").message or untried
