"""What a pod has yet to be given, by share or by claim."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from gpuslice.allocations.claims import ResourceClaim
from gpuslice.gpus.inventory import Mode
from gpuslice.gpus.request import ContainerRequest, Request, RequestError
from gpuslice.kube import paths
from gpuslice.kube.client import Api, ignoring
from gpuslice.objects import names
from gpuslice.objects.pod import Container, PodClaim
from gpuslice.objects.pod_details import PodDetails
from gpuslice.objects.resources import number_in
from gpuslice.objects.units import MIB, WHOLE_GPU, Memory
from gpuslice.requests.claim_spec import Choice, ClaimSpec, ClaimTemplate, DeviceClass, WrittenClaim
from gpuslice.requests.parsing import read_request
from gpuslice.runtime.errors import Failure

_MOST_ALTERNATIVES = 64


class Wanted(NamedTuple):
    request: Request | None
    mode: Mode
    remarks: list[str]
    # Claims, templates and classes that it names, and that do not exist.
    missing: Sequence[str] = ()
    # Whether further replicas would join the same claims.
    is_shared: bool = False
    # What would do if the request does not, by firstAvailable.
    alternatives: Sequence[Request] = ()
    # The node of a claim that it joins, and the claims that it would be the first to use.
    node: str = ""
    claims: tuple[str, ...] = ()
    # By a ResourceQuota's key, what the claims that have yet to be made for it count.
    claims_usage: Mapping[str, int] = {}

    @property
    def requests(self) -> list[Request]:
        return [self.request, *self.alternatives] if self.request else []


async def wanted_by(api: Api, pod: PodDetails, unapplied: Sequence[dict[str, Any]]) -> Wanted:
    """`unapplied` has manifests among which its claims may be."""
    if not pod.has_slot:
        claims = _Claims(api, pod, unapplied)
        try:
            for entry in pod.spec.resource_claims:
                await claims.read(entry)
            for container in pod.all_containers:
                await claims.read_limits(container)
        except msgspec.ValidationError as error:
            raise Failure(f"cannot read the claim {entry.name}: {error}") from None
        if claimed := claims.wanted():
            return claimed
    try:
        request = read_request(pod)
    except RequestError as cause:
        raise Failure(str(cause)) from None
    return Wanted(request, "shares", [] if request else ["It asks gpuslice for no GPU"])


async def wanted_or_cause(api: Api, pod: PodDetails) -> Wanted:
    """Counts a request that cannot be read as missing."""
    try:
        return await wanted_by(api, pod, ())
    except Failure as cause:
        return Wanted(None, "shares", [], missing=[str(cause)])


class _Claims:
    def __init__(self, api: Api, pod: PodDetails, unapplied: Sequence[dict[str, Any]]) -> None:
        self._api, self._pod, self._unapplied = api, pod, unapplied
        # For each request, the ways to meet it.
        self._ways: list[list[ContainerRequest]] = []
        self._remarks: list[str] = []
        self._missing: list[str] = []
        self._named: list[str] = []
        self._usage = Counter[str]()
        self._node = ""

    def wanted(self) -> Wanted | None:
        if not (self._ways or self._remarks or self._missing):
            return None
        every = itertools.product(*self._ways) if self._ways else ()
        requests = [
            Request(parts, (frozenset(each.name for each in parts),))
            for parts in itertools.islice(every, _MOST_ALTERNATIVES)
        ]
        return Wanted(
            next(iter(requests), None),
            "dra",
            list(dict.fromkeys(self._remarks)),
            list(dict.fromkeys(self._missing)),
            is_shared=not self._usage,
            alternatives=requests[1:],
            node=self._node,
            claims=tuple(self._named),
            claims_usage=self._usage,
        )

    async def read(self, entry: PodClaim) -> None:
        claim = self._pod.claim_names.get(entry.name)
        kind = "ResourceClaim" if claim else "ResourceClaimTemplate"
        name = claim or entry.resource_claim_template_name or ""
        collection = paths.namespaced(self._pod.metadata.namespace, f"{kind.lower()}s", paths.DRA)
        if not (found := await self._find(collection, kind, name)):
            return
        if results := msgspec.convert(found, ResourceClaim).results:
            self._node = results[0].pool
            self._remarks.append(
                f"It joins the claim {name}, which has {results[0].device} of {self._node}"
            )
        elif claim:
            if await self._add(entry.name, name, msgspec.convert(found, WrittenClaim).spec):
                self._named.append(claim)
        else:
            spec = msgspec.convert(found, ClaimTemplate).spec.spec
            if await self._add(entry.name, name, spec):
                self._usage.update(_usage_of(spec))

    async def read_limits(self, container: Container) -> None:
        """Reads the limits for which the scheduler will make a claim."""
        for resource, count in container.resources.limits.items():
            if resource.startswith(names.CLASS_RESOURCE) and number_in(count):
                choice = Choice(resource.removeprefix(names.CLASS_RESOURCE), int(number_in(count)))
                spec = ClaimSpec.of(choice)
                if await self._add(container.name, f"of container {container.name}", spec):
                    self._usage.update(_usage_of(spec))

    async def _add(self, own_name: str, name: str, spec: ClaimSpec) -> bool:
        """Tells whether the claim is for our GPUs."""
        ours = {each for each in sorted(spec.classes) if await self._is_ours(each)}
        for request in spec.devices.requests or ():
            if not (choices := [c for c in request.choices if c.device_class_name in ours]):
                continue
            if len(choices) < len(request.choices):
                self._remarks.append(f"Other drivers' devices for the claim {name} are not checked")
            if spec.devices.constraints or any(each.selectors for each in choices):
                self._remarks.append(f"The selectors of the claim {name} are not checked")
            if any(each.allocation_mode == "All" for each in choices):
                self._remarks.append(f"The claim {name} asks for all GPUs; one is checked")
            if any(each.admin_access for each in choices):
                self._remarks.append(f"The claim {name} has adminAccess, which takes no room")
            else:
                self._ways.append([_as_container(f"{own_name}/{request.name}", c) for c in choices])
        return bool(ours)

    async def _is_ours(self, name: str) -> bool:
        if name == names.DRIVER:
            return True
        with ignoring(403):
            found = await self._find(paths.DEVICE_CLASSES, "DeviceClass", name) or {}
            if is_ours := DeviceClass(found.get("spec", {})).is_ours:
                self._remarks.append(f"The selectors of the DeviceClass {name} are not checked")
            return is_ours
        self._remarks.append(f"The DeviceClass {name} is left out, since you may not read it")
        return False

    async def _find(self, collection: str, kind: str, name: str) -> dict[str, Any] | None:
        written = (
            each
            for each in self._unapplied
            if (each.get("kind"), each.get("metadata", {}).get("name")) == (kind, name)
        )
        stored = await self._api.find(paths.named(collection, name), dict[str, Any])
        if not (found := stored or next(written, None)):
            self._missing.append(f"the {kind} {name} does not exist")
        return found


def _usage_of(spec: ClaimSpec) -> Counter[str]:
    """Of alternatives, Kubernetes counts the largest for each class."""
    usage = Counter({"count/resourceclaims.resource.k8s.io": 1})
    for request in spec.devices.requests or ():
        choices = sorted(request.choices, key=lambda each: each.count)
        usage.update(
            {f"{c.device_class_name}.deviceclass.resource.k8s.io/devices": c.count for c in choices}
        )
    return usage


def _as_container(name: str, choice: Choice) -> ContainerRequest:
    amounts = (choice.capacity and choice.capacity.requests) or {}
    size = math.ceil(number_in(amounts.get("memory", 0)) / MIB)
    return ContainerRequest(
        name=name,
        gpus=max(choice.count, 1),
        memory=Memory(size) if size else WHOLE_GPU,
        cores=math.ceil(number_in(amounts.get("cores", 0))) if amounts else None,
    )
