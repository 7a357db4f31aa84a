"""What a ResourceClaim asks for, and whether that is one of our GPUs."""

from typing import Any

import msgspec

from gpuslice.objects import names
from gpuslice.objects.pod import Fields, Object, Quantity


class _Capacity(Fields):
    requests: dict[str, Quantity] | None = None


class Choice(Fields):
    """One way to meet a request."""

    device_class_name: str
    count: int = 1
    allocation_mode: str = ""
    admin_access: bool | None = None
    selectors: list[Any] | None = None
    capacity: _Capacity | None = None


class DeviceRequest(Fields):
    name: str = ""
    exactly: Choice | None = None
    first_available: list[Choice] | None = None

    @property
    def choices(self) -> list[Choice]:
        """Returns them in the order in which the scheduler tries them."""
        return [each for each in (self.exactly, *(self.first_available or ())) if each]


class _Devices(Fields):
    requests: list[DeviceRequest] | None = None
    constraints: list[Any] | None = None


class ClaimSpec(Fields):
    devices: _Devices = msgspec.field(default_factory=_Devices)

    @classmethod
    def of(cls, choice: Choice) -> "ClaimSpec":
        return cls(_Devices([DeviceRequest("gpu", choice)]))

    @property
    def classes(self) -> set[str]:
        requests = self.devices.requests or ()
        return {each.device_class_name for request in requests for each in request.choices}


class WrittenClaim(Fields):
    spec: ClaimSpec


class ClaimTemplate(Fields):
    spec: WrittenClaim


class DeviceClass(Object):
    spec: dict[str, Any] = {}

    @property
    def is_ours(self) -> bool:
        """An operator's own class counts if its selectors name our driver."""
        return names.DRIVER.encode() in msgspec.json.encode(self.spec)

    @property
    def resource_names(self) -> list[str]:
        """Returns the limits for which the scheduler makes a claim of this class."""
        stated = self.spec.get("extendedResourceName")
        return [names.CLASS_RESOURCE + self.metadata.name, *([stated] if stated else ())]
