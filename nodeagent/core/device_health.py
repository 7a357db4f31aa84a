"""Every GPU seen so far, and what is wrong with it."""

import msgspec

from nodeagent.core.device import Device, Gauges, PollResult
from nodeagent.core.vendors import vendor_read_by

_NEVER_READ = "unreadable-"


class Incident(msgspec.Struct, frozen=True):
    text: str
    at: float


class _Source:
    """The GPUs of one backend."""

    def __init__(self) -> None:
        self.devices: dict[str, Device] = {}
        self.ids: dict[str, str] = {}


class DeviceHealth:
    """A GPU that stops answering stays listed as unhealthy, so that people can see which it is."""

    def __init__(self, fault_seconds: float, incidents: dict[str, Incident]) -> None:
        self._fault_seconds = fault_seconds
        self._sources: dict[str, _Source] = {}
        self.incidents = incidents
        # By GPU id, and by backend, why it cannot be read.
        self.unreadable: dict[str, str] = {}
        self.problems: dict[str, str] = {}
        # The backends with a GPU whose first answer has yet to come.
        self.awaiting: set[str] = set()

    def update(self, backend: str, seen: PollResult, now: float) -> None:
        source = self._sources.setdefault(backend, _Source())
        self.problems[backend] = seen.problem
        self.awaiting.discard(backend)
        read = {key: each for key, each in seen.gpus.items() if isinstance(each, Device)}
        ids = {device.id for device in read.values()}
        # A library that is loaded afresh can number the GPUs differently.
        source.ids = {key: gpu for key, gpu in source.ids.items() if gpu not in ids}
        for key, answer in seen.gpus.items():
            if isinstance(answer, Device):
                source.ids[key] = answer.id
                source.devices[answer.id] = answer
                self.unreadable.pop(answer.id, None)
            elif answer:
                gpu = source.ids.setdefault(key, f"{_NEVER_READ}{backend}-{key}")
                source.devices.setdefault(gpu, _placeholder(gpu, backend))
                self.unreadable[gpu] = answer
            elif key not in source.ids:
                self.awaiting.add(backend)
        self._note_missing(source, seen, {device.pci_address for device in read.values()} - {""})
        for key, text in seen.incidents.items():
            if key in source.ids:
                self.incidents[source.ids[key]] = Incident(text, now)

    def devices(self, now: float) -> list[Device]:
        """Returns them in the order of their PCI addresses, which no restart changes."""
        devices = [each for source in self._sources.values() for each in source.devices.values()]
        devices.sort(key=lambda device: device.pci_address)
        return [part for device in devices for part in self._parts(self._judged(device, now))]

    def can_read(self, device: Device) -> bool:
        return (device.parent or device.id) not in self.unreadable

    def _parts(self, gpu: Device) -> list[Device]:
        """A GPU's fault is that of all its instances."""
        fault = {"problem": gpu.problem} | ({} if self.can_read(gpu) else {"gauges": Gauges()})
        return [msgspec.structs.replace(each, **fault) for each in gpu.instances] or [gpu]

    def _note_missing(self, source: _Source, seen: PollResult, addresses_in_use: set[str]) -> None:
        for gpu in source.devices.keys() - {source.ids.get(key) for key in seen.gpus}:
            # Another GPU, or another set of partitions, has taken its place.
            if gpu.startswith(_NEVER_READ) or source.devices[gpu].pci_address in addresses_in_use:
                del source.devices[gpu]
                self.unreadable.pop(gpu, None)
            else:
                self.unreadable[gpu] = seen.problem or "the driver no longer lists it"

    def _judged(self, device: Device, now: float) -> Device:
        if cause := self.unreadable.get(device.id):
            return msgspec.structs.replace(device, problem=cause, gauges=Gauges())
        incident = self.incidents.get(device.id)
        if incident and not device.problem and now < incident.at + self._fault_seconds:
            return msgspec.structs.replace(device, problem=incident.text)
        return device


def _placeholder(gpu: str, backend: str) -> Device:
    return Device(id=gpu, vendor=vendor_read_by(backend), model="unknown", memory_bytes=0)
