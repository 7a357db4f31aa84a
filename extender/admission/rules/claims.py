"""A pod whose GPUs come from a ResourceClaim. Its gpumem is a part of the claim, not a share."""

from collections.abc import Mapping

from extender.admission.rules.gangs import cannot_hold_back, is_member
from extender.admission.rules.pods import Admitted, rewrite
from extender.admission.rules.request import Context, NewPod
from gpuslice.explain.ignored_requests import in_new_pod
from gpuslice.gpus.request import ANY_GPU, RequestError
from gpuslice.objects import names
from gpuslice.objects.pod_details import PodDetails
from gpuslice.requests.main_container import matches
from gpuslice.requests.spare import conflict_with, is_spare
from gpuslice.requests.statements import MAX_WARNINGS


def admit_on_claim(
    pod: PodDetails, claims: Mapping[str, bool], context: Context
) -> Admitted | None:
    """`claims` has those for our GPUs, False if one does not exist. Returns None with none."""
    if not claims:
        return None
    users = {
        container.name: name
        for container in pod.all_containers
        for name in (
            *(use.name for use in container.resources.claims),
            *(resource for resource in container.resources.limits if "/" in resource),
        )
        if name in claims
    }
    new = NewPod(pod, context)
    has_limits = new.slots or any(own.keys() & names.LIMIT_AMOUNTS for own in new.limits.values())
    if not users or (has_limits and not any(claims.values())):
        return None
    if has_limits:
        raise RequestError(
            "the pod has both a GPU claim and a GPU limit, and no node serves both. "
            f"Remove the limit; {names.GPUMEM} states its part of the claim"
        )
    if is_spare(pod.metadata.annotations):
        raise conflict_with("a GPU claim", "a claim is allocated its memory")
    warnings: list[str] = []
    settled = new.settle(warnings.append, is_on_claim=True)
    for each in settled.request.containers if settled.request else ():
        if each.name not in users:
            user = next(iter(users))
            raise RequestError(
                f"container {each.name} asks for a GPU, but it is {user} that has the claim. "
                f"Write {names.GPUMEM}.{user}"
            )
        if each.cores is not None or each.gpus > 1 or each.selector != ANY_GPU:
            warnings.append(
                f"with a claim, only {names.GPUMEM} and {names.GPUMEM_LIMIT} have an effect: "
                "the claim chooses the GPUs and allocates their cores"
            )
        if not claims[users[each.name]]:
            warnings.append(
                f"the claim {users[each.name]} does not exist yet, and is taken to be for a GPU. "
                f"For a share beside another kind of claim, add the limit {names.SLOT}: 1"
            )
    if is_member(pod.metadata, asks=False):
        cannot_hold_back(pod.metadata, "a ResourceClaim", warnings.append)
    annotations = dict(pod.metadata.annotations)
    annotations.pop(names.ALLOCATION, None)
    patch = rewrite(pod, settled, context, annotations, [])
    warnings += in_new_pod(pod, context.conventions, asks=False)
    own, conventions = pod.spec.scheduler_name, context.conventions
    is_replaced = conventions.is_ours(own) or matches(own, conventions.taken_over_schedulers)
    if own != "default-scheduler" and is_replaced:
        # Two schedulers could give the same device to two claims.
        patch.append({"op": "add", "path": "/spec/schedulerName", "value": "default-scheduler"})
    if annotations != pod.metadata.annotations:
        patch.append({"op": "add", "path": "/metadata/annotations", "value": annotations})
    return Admitted(patch, list(dict.fromkeys(warnings))[:MAX_WARNINGS], tuple(users))
