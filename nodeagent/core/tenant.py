"""A pod of this node, with the fields that only the agent reads."""

import msgspec

from gpuslice.model.pod import Container, Fields, Pod, PodSpec, PodStatus


class Variable(Fields):
    name: str


class TenantContainer(Container):
    env: list[Variable] = []
    env_from: list[msgspec.Raw] = []


class _Spec(PodSpec):
    containers: list[TenantContainer] = []  # type: ignore[assignment]
    init_containers: list[TenantContainer] = []  # type: ignore[assignment]


class _ContainerStatus(Fields):
    name: str
    container_id: str = msgspec.field(name="containerID", default="")


class _Status(PodStatus):
    container_statuses: list[_ContainerStatus] = []
    init_container_statuses: list[_ContainerStatus] = []


class Tenant(Pod):
    spec: _Spec = msgspec.field(default_factory=_Spec)
    status: _Status = msgspec.field(default_factory=_Status)

    def container(self, name: str) -> TenantContainer:
        containers = self.spec.init_containers + self.spec.containers
        return next(each for each in containers if each.name == name)

    @property
    def container_ids(self) -> dict[str, str]:
        """By name, the runtime's id of each container that has been created."""
        statuses = self.status.init_container_statuses + self.status.container_statuses
        return {
            each.name: each.container_id.rpartition("/")[2]
            for each in statuses
            if each.container_id
        }
