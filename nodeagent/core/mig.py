"""Which GPUs have dynamic MIG, and what an operator should know about them."""

from collections.abc import Iterator, Sequence

from gpuslice.gpus.inventory import Finding
from nodeagent.core.device import Device
from nodeagent.core.offer import is_named
from nodeagent.core.settings import NodeSettings, listed

_CHECK = "dynamic-mig"


def is_dynamic(gpu: Device, settings: NodeSettings) -> bool:
    return settings.mode == "shares" and _is_listed(gpu, settings)


def _is_listed(gpu: Device, settings: NodeSettings) -> bool:
    return any(is_named(gpu, name) for name in listed(settings.dynamic_mig))


def mig_findings(devices: Sequence[Device], settings: NodeSettings) -> Iterator[Finding]:
    named = [each for each in devices if _is_listed(each, settings)]
    if named and settings.mode != "shares":
        yield Finding(_CHECK, "the setting dynamicMig is ignored in the mode dra")
    elif whole := ", ".join(each.id for each in named if not each.isolation):
        yield Finding(_CHECK, f"the setting dynamicMig lists GPU {whole}, but its MIG mode is off")
    for each in devices:
        if each.placement and each.placement.failure:
            yield Finding(_CHECK, f"MIG instance {each.id}: {each.placement.failure}")
