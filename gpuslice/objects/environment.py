"""A pod with its containers' variables and other fields that would slow the extender's lists."""

import msgspec

from gpuslice.objects.pod import Container, Fields, Pod, PodClaim, PodSpec, PodStatus


class Variable(Fields):
    name: str


class ContainerWithEnv(Container):
    env: list[Variable] = []
    env_from: list[msgspec.Raw] = []


class SpecWithEnv(PodSpec):
    containers: list[ContainerWithEnv] = []  # type: ignore[assignment]
    init_containers: list[ContainerWithEnv] = []  # type: ignore[assignment]
    runtime_class_name: str = ""


class Condition(Fields):
    type: str
    status: str = ""
    reason: str = ""
    message: str = ""
    last_transition_time: str | None = None


class StatusWithClaims(PodStatus):
    resource_claim_statuses: list[PodClaim] = []
    conditions: list[Condition] = []  # type: ignore[assignment]


class PodWithEnv(Pod):
    spec: SpecWithEnv = msgspec.field(default_factory=SpecWithEnv)
    status: StatusWithClaims = msgspec.field(default_factory=StatusWithClaims)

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
        """By the pod's own name for it, each ResourceClaim that has been named or made."""
        entries = self.claims + self.status.resource_claim_statuses
        if made := self.status.extended_resource_claim_status:
            entries.append(PodClaim("", made.resource_claim_name))
        return {each.name: each.resource_claim_name for each in entries if each.resource_claim_name}

    def users_of(self, claim: str, request: str) -> list[str]:
        """The containers that get the devices of that request."""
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
