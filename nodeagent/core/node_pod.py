"""A pod of this node, with the fields that only the agent reads."""

import msgspec

from gpuslice.objects.environment import PodWithEnv, StatusWithClaims
from gpuslice.objects.pod import ContainerStatus, Fields


class _State(Fields):
    running: msgspec.Raw = msgspec.Raw()


class _ContainerStatus(ContainerStatus):
    container_id: str = msgspec.field(name="containerID", default="")
    state: _State = msgspec.field(default_factory=_State)

    @property
    def id(self) -> str:
        return self.container_id.rpartition("/")[2]


class _Status(StatusWithClaims):
    container_statuses: list[_ContainerStatus] = []
    init_container_statuses: list[_ContainerStatus] = []


class NodePod(PodWithEnv):
    status: _Status = msgspec.field(default_factory=_Status)

    @property
    def container_ids(self) -> dict[str, str]:
        """By name, the runtime's id of each container that has been created."""
        return {each.name: each.id for each in self._statuses if each.id}

    @property
    def running_ids(self) -> dict[str, str]:
        return {each.name: each.id for each in self._statuses if each.state.running}

    @property
    def _statuses(self) -> list[_ContainerStatus]:
        return self.status.init_container_statuses + self.status.container_statuses
