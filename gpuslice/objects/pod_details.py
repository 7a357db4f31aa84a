"""A pod with the fields that would slow the extender's lists, such as variables and states."""

from typing import Any

import msgspec

from gpuslice.objects.pod import (
    Container,
    ContainerStatus,
    Fields,
    Pod,
    PodClaim,
    PodSpec,
    PodStatus,
)


class Variable(Fields):
    name: str


class ContainerWithEnv(Container):
    env: list[Variable] = []


class SpecDetails(PodSpec):
    containers: list[ContainerWithEnv] = []  # type: ignore[assignment]
    init_containers: list[ContainerWithEnv] = []  # type: ignore[assignment]
    runtime_class_name: str = ""


class Condition(Fields):
    type: str
    status: str = ""
    reason: str = ""
    message: str = ""
    last_transition_time: str | None = None


class _ContainerStatus(ContainerStatus):
    container_id: str = msgspec.field(name="containerID", default="")
    state: dict[str, dict[str, Any]] = {}

    @property
    def id(self) -> str:
        return self.container_id.rpartition("/")[2]


class _Status(PodStatus):
    nominated_node_name: str = ""
    resource_claim_statuses: list[PodClaim] = []
    conditions: list[Condition] = []  # type: ignore[assignment]
    container_statuses: list[_ContainerStatus] = []
    init_container_statuses: list[_ContainerStatus] = []


class PodDetails(Pod):
    spec: SpecDetails = msgspec.field(default_factory=SpecDetails)
    status: _Status = msgspec.field(default_factory=_Status)

    @property
    def containers_with_env(self) -> list[ContainerWithEnv]:
        return self.spec.init_containers + self.spec.containers

    def condition(self, kind: str) -> Condition:
        return next((each for each in self.status.conditions if each.type == kind), Condition(""))

    @property
    def variables(self) -> list[str]:
        return [variable.name for each in self.containers_with_env for variable in each.env]

    @property
    def claim_names(self) -> dict[str, str]:
        """Returns by the pod's own name for it each ResourceClaim that has been named or made."""
        entries = self.claims + self.status.resource_claim_statuses
        if made := self.status.extended_resource_claim_status:
            entries.append(PodClaim("", made.resource_claim_name))
        return {each.name: each.resource_claim_name for each in entries if each.resource_claim_name}

    def users_of(self, claim: str, request: str) -> list[str]:
        """Returns the containers that get the devices of that request."""
        made = self.status.extended_resource_claim_status
        if made and made.resource_claim_name == claim:
            return [m.container_name for m in made.request_mappings if m.request_name == request]
        claims = self.claim_names
        return [
            container.name
            for container in self.containers_with_env
            if container.resources.claims
            and any(
                claims.get(use.name) == claim and use.request in ("", request)
                for use in container.resources.claims
            )
        ]

    @property
    def refusal(self) -> str:
        """Returns why no node takes the pod, without the remarks on claims and preemption."""
        scheduled = self.condition("PodScheduled")
        message = scheduled.message if scheduled.reason == "Unschedulable" else ""
        for remark in (". no new claims", ". still not schedulable", ". preemption:"):
            message = message.partition(remark)[0]
        return message

    @property
    def waiting_containers(self) -> dict[str, dict[str, Any]]:
        """Returns by name each one's reason and message."""
        return {c.name: c.state["waiting"] for c in self._statuses if "waiting" in c.state}

    @property
    def container_ids(self) -> dict[str, str]:
        """Returns by name the runtime's id of each container that has been created."""
        return {each.name: each.id for each in self._statuses if each.id}

    @property
    def running_ids(self) -> dict[str, str]:
        return {each.name: each.id for each in self._statuses if "running" in each.state}

    @property
    def _statuses(self) -> list[_ContainerStatus]:
        return self.status.init_container_statuses + self.status.container_statuses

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
