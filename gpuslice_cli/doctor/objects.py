"""The fields of pods that the checks read."""

import msgspec

from gpuslice.objects.pod import Fields
from gpuslice.objects.pod_details import ContainerWithEnv, PodDetails, SpecDetails

APP = "app.kubernetes.io/name"


class _Variable(Fields):
    name: str
    value: str = ""


class PodContainer(ContainerWithEnv):
    image: str = ""
    env: list[_Variable] = []  # type: ignore[assignment]


class _Spec(SpecDetails):
    containers: list[PodContainer] = []  # type: ignore[assignment]
    init_containers: list[PodContainer] = []  # type: ignore[assignment]


class Pod(PodDetails):
    spec: _Spec = msgspec.field(default_factory=_Spec)

    @property
    def subject(self) -> str:
        return f"pod/{self.full_name}"

    @property
    def why_not_ready(self) -> str:
        if self.condition("Ready").status == "True":
            return ""
        for name, waiting in self.waiting_containers.items():
            return f"container {name} waits: {waiting.get('reason')}"
        return self.refusal or "it is not ready"
