"""What the webhook does to a pod, as a JSON patch."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from extender.admission.rules.gangs import cannot_hold_back, has_own_marks, is_member, name_gang
from extender.admission.rules.queues import with_charge
from extender.admission.rules.request import NO_CONTEXT, Context, NewPod, Settled
from extender.admission.rules.spare import spare_patch
from extender.admission.rules.tickets import MOST_CONTAINERS, ticket_patch
from gpuslice.explain.ignored_requests import in_new_pod
from gpuslice.gpus.request import Request, RequestError
from gpuslice.hami import options as hami_options
from gpuslice.objects import names
from gpuslice.objects.pod import Container, Pod, Quantity
from gpuslice.objects.pod_details import ContainerWithEnv, PodDetails
from gpuslice.objects.resources import footprint_of, number_in
from gpuslice.requests import kai
from gpuslice.requests.admission_record import moved_limits
from gpuslice.requests.conventions import DEFAULT_SCHEDULERS, Conventions
from gpuslice.requests.other_gangs import restated, restated_topology
from gpuslice.requests.parsing import is_for_gpuslice
from gpuslice.requests.statements import MAX_WARNINGS, Warn

Patch = list[dict[str, Any]]

_NO_GPUS = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}
_VARIABLE_PREFIXES = tuple(hami_options.VARIABLES)


class Admitted(NamedTuple):
    patch: Patch
    warnings: list[str]
    gpu_containers: tuple[str, ...] = ()


class Additions(NamedTuple):
    """What the platform needs of every GPU pod."""

    runtime_class: str = ""
    tolerated_taints: tuple[str, ...] = ()

    def patch(self, pod: PodDetails, gpu_containers: tuple[str, ...]) -> Patch:
        patch = []
        if self.runtime_class and not pod.spec.runtime_class_name:
            patch.append(_add("/spec/runtimeClassName", self.runtime_class))
            # A vendor's runtime would give every GPU to a sidecar whose image names them all.
            asking = set(gpu_containers)
            for path, container in _containers(pod, lambda each: each.name not in asking):
                assert isinstance(container, ContainerWithEnv)
                named = [variable.name for variable in container.env]
                if _NO_GPUS["name"] not in named:
                    at_end = _add(f"{path}/env/-", _NO_GPUS)
                    patch.append(at_end if named else _add(f"{path}/env", [_NO_GPUS]))
        own = pod.spec.tolerations
        wanted = (
            {"key": key, "operator": "Exists", "effect": "NoSchedule"}
            for key in self.tolerated_taints
        )
        if missing := [each for each in wanted if each not in own]:
            patch.append(_add("/spec/tolerations", own + missing))
        return patch


def admit(
    pod: Pod,
    *,
    manage_whole_gpus: bool,
    variables: Iterable[str] = (),
    context: Context = NO_CONTEXT,
    ticket: str = "",
) -> Admitted:
    """Admits a new pod, or raises RequestError. Admitting the result changes nothing.

    variables: the names in its containers' environments.
    ticket: a name for its ticket, if it can have one.
    """
    warnings: list[str] = []
    own, written = pod.spec.scheduler_name, pod.metadata.annotations
    conventions = context.conventions
    scheduler, goes_to_us = conventions.scheduler, conventions.takes(own)
    is_taken_over = goes_to_us and not (conventions.is_ours(own) or own in DEFAULT_SCHEDULERS)
    if goes_to_us and (marks := restated(pod, is_taken_over=is_taken_over)):
        pod = replace(pod, metadata=replace(pod.metadata, annotations=written | marks))
    annotations = dict(pod.metadata.annotations)
    annotations.pop(names.WOKEN, None)
    annotations.pop(names.NOMINATED, None)
    if annotations.pop(names.ALLOCATION, None) is not None:
        warnings.append(f"{names.ALLOCATION} was dropped: gpuslice writes it when it places a pod")

    patch: Patch = []
    request, has_alias = None, _has_alias(pod, context)
    has_ticket = False
    is_for_kai = goes_to_us and bool(kai.keys_in(written))
    if is_for_gpuslice(pod, manage_whole_gpus or has_alias or is_for_kai):
        new = NewPod(pod, context)
        gang = name_gang(pod, annotations)
        settled = with_charge(pod, new.settle(warnings.append, gang=gang), context)
        request = settled.request
        is_recorded = names.ADMISSION in annotations or has_own_marks(pod.metadata)
        if request or context.ranges or is_recorded or has_alias or pod.ticket:
            slots = [*new.slots, *settled.record.slots]
            # An author who writes the limit keeps the device plugin.
            has_ticket = bool(ticket and request and goes_to_us and not new.slots)
            has_ticket = has_ticket and len(slots) <= MOST_CONTAINERS
            patch += rewrite(
                pod, settled, context, annotations, slots, ticket if has_ticket else ""
            )
            warnings += in_new_pod(pod, conventions, asks=bool(request))

    in_gang = is_member(pod.metadata, asks=bool(request))
    if goes_to_us and (request or in_gang):
        annotations |= restated_topology(
            pod, replace(pod.metadata, annotations=annotations), warnings.append
        )
    if request:
        if pod.spec.node_name:
            raise RequestError(
                "a GPU pod cannot set spec.nodeName, since only the scheduler allocates GPUs. "
                "Remove it and write "
                f"nodeSelector: {{kubernetes.io/hostname: {pod.spec.node_name}}}"
            )
        warnings += _cautions(pod, request) + _hami_cautions(pod, scheduler, variables)
        if request.is_spare:
            patch += spare_patch(pod, warnings.append, in_gang=in_gang)
        for key in hami_options.WRITTEN:
            annotations.pop(key, None)
        profile = scheduler + names.TICKET_PROFILE if has_ticket else scheduler
        if has_ticket:
            patch += _have_steered(pod, patch)
        if own != profile and goes_to_us:
            patch.append(_add("/spec/schedulerName", profile))
        elif own != profile:
            warnings.append(
                f"the pod keeps the scheduler {own}; it gets a GPU only if that scheduler calls "
                "the gpuslice extender. The value takeOverSchedulers sends such pods to gpuslice"
            )
    elif in_gang and _can_hold_back(pod, conventions, warnings.append):
        if own != scheduler:
            patch.append(_add("/spec/schedulerName", scheduler))
        patch += _have_steered(pod, patch)
    elif own == scheduler and not pod.spec.node_name and any(footprint_of(pod)):
        patch += _have_steered(pod, patch)
    if annotations != written:
        patch.append(_add("/metadata/annotations", annotations))
    asking = tuple(container.name for container in request.containers) if request else ()
    return Admitted(patch, list(dict.fromkeys(warnings))[:MAX_WARNINGS], asking)


def readmit(pod: Pod, before: Pod, context: Context) -> Patch:
    """Takes out again what admission took out of the pod, when its manifest is applied anew."""
    old = {each.name: each.resources for each in before.all_containers}
    patch = []
    for path, container in _containers(pod, lambda c: c.resources != old.get(c.name, c.resources)):
        moved = moved_limits(before).get(container.name, {})
        for (field, amounts), (_, had) in zip(
            container.resources.by_field(), old[container.name].by_field(), strict=True
        ):
            restored = {key: amounts[key] for key in amounts if key not in context.movable}
            restored |= {key: had[key] for key in had if key in context.movable}
            for key, value in amounts.items() - restored.items():
                was = moved.get(context.conventions.aliases.get(key, key))
                if was is None or number_in(was) != number_in(value):
                    return []
            if restored != amounts:
                patch.append(_add(f"{path}/resources/{field}", restored))
    return patch


def rewrite(
    pod: Pod,
    settled: Settled,
    context: Context,
    annotations: dict[str, str],
    slots: list[str],
    ticket: str = "",
) -> Patch:
    """Moves the GPU limits into those annotations, and gives those containers a slot or the ticket.

    A kubelet that once had the vendor's plugin lists the resource as 0, and fails the pod. And when
    a node appears, kube-scheduler does not retry a pod with a resource that it lacks, even one that
    it was told to ignore.
    """
    annotations[names.ADMISSION] = msgspec.json.encode(settled.record).decode()
    annotations.pop(names.MOVED_LIMITS, None)
    if settled.limits:
        annotations[names.MOVED_LIMITS] = msgspec.json.encode(
            settled.limits, order="sorted"
        ).decode()
    ours, placeholders = context.movable | {names.SLOT}, settled.record.placeholders
    if slots and pod.ticket and not ticket:
        ours |= {names.STEERED}
    touched = {*slots, *placeholders}
    patch = []
    for path, container in _containers(
        pod, lambda each: each.name in touched or each.resources.names_any(ours)
    ):
        wanted: dict[str, Quantity] = {**placeholders.get(container.name, {})}
        if container.name in slots and not ticket:
            wanted[names.SLOT] = "1"
        for field, amounts in container.resources.by_field():
            new = {key: amounts[key] for key in amounts if key not in ours} | wanted
            if new != amounts:
                patch.append(_add(f"{path}/resources/{field}", new))
    if ticket or pod.spec.resource_claims:
        patch += ticket_patch(pod, _containers(pod, lambda _: True), ticket, slots)
    return patch


def _can_hold_back(pod: Pod, conventions: Conventions, warn: Warn) -> bool:
    """Judges a gang's member that asks for no share."""
    own = pod.spec.scheduler_name
    if own != conventions.scheduler and not conventions.replaces(own):
        if has_own_marks(pod.metadata):
            warn(
                f"the pod keeps the scheduler {own}, so it does not wait for the rest of its gang. "
                "The value takeOverSchedulers sends such pods to gpuslice"
            )
        return False
    if pod.spec.node_name:
        cannot_hold_back(pod.metadata, "spec.nodeName", warn)
    elif pod.uses_claims:
        # Two schedulers could give the same device to two claims.
        cannot_hold_back(pod.metadata, "a ResourceClaim", warn)
    return not (pod.spec.node_name or pod.uses_claims)


def _has_alias(pod: Pod, context: Context) -> bool:
    """An administrator who lists such a name wants us to serve it."""
    aliases = context.conventions.aliases
    return bool(aliases) and any(
        not aliases.keys().isdisjoint(each.resources.limits) for each in pod.all_containers
    )


def _cautions(pod: Pod, request: Request) -> list[str]:
    asking = {container.name for container in request.containers}
    return [
        f"container {each.name} is privileged, so it can see every GPU on its node"
        for each in pod.all_containers
        if each.name in asking and each.security_context and each.security_context.privileged
    ]


def _hami_cautions(pod: Pod, scheduler: str, variables: Iterable[str]) -> list[str]:
    cautions = [
        f"the variable {name} is HAMi's, and has no effect: {instead}"
        for name in variables
        if name.startswith(_VARIABLE_PREFIXES)
        and (instead := hami_options.VARIABLES.get(name.rstrip("_0123456789")))
    ]
    if pod.spec.scheduler_name == hami_options.SCHEDULER != scheduler:
        cautions.append(f"the pod goes to the scheduler {scheduler}, not {hami_options.SCHEDULER}")
    return cautions


def _have_steered(pod: Pod, so_far: Patch) -> Patch:
    patch, rewritten = [], {each["path"]: each["value"] for each in so_far}
    for container in pod.spec.containers[:1]:
        for field, amounts in container.resources.by_field():
            if names.STEERED not in amounts:
                path = f"/spec/containers/0/resources/{field}"
                patch.append(_add(path, rewritten.get(path, amounts) | {names.STEERED: "0"}))
    return patch


def _containers(pod: Pod, matters: Callable[[Container], bool]) -> list[tuple[str, Container]]:
    lists = {"initContainers": pod.spec.init_containers, "containers": pod.spec.containers}
    return [
        (f"/spec/{field}/{index}", container)
        for field, containers in lists.items()
        for index, container in enumerate(containers)
        if matters(container)
    ]


def _add(path: str, value: object) -> dict[str, Any]:
    return {"op": "add", "path": path, "value": value}
