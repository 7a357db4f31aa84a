"""Makes sure that a pod in one of Kueue's queues gets no more than Kueue charges for it.

Where Kueue reads the stored pod, admission states the request in limits. Where it has read a
template, admission can only check the request. deploy/base/policy.yaml refuses later edits.
"""

from msgspec.structs import replace

from extender.admission.rules.authorship import authored_annotations, authored_in
from extender.admission.rules.request import Context, Settled
from gpuslice.gpus.request import Request, RequestError
from gpuslice.objects import names
from gpuslice.objects.pod import Pod
from gpuslice.objects.resources import number_in
from gpuslice.objects.units import ALL_CORES
from gpuslice.requests.admission_record import MovedLimits, admission_record
from gpuslice.requests.gangs import KUEUE_COUNT
from gpuslice.teams import kueue
from gpuslice.teams.accounts import Use


def with_charge(pod: Pod, settled: Settled, context: Context) -> Settled:
    """Raises RequestError if the pod could get more than it is charged."""
    about, (request, limits, record) = pod.metadata, settled
    if not request:
        return settled
    by_template = kueue.is_charged_by_template(about)
    is_read = {"name": kueue.GATE} in pod.spec.scheduling_gates or kueue.MANAGED in about.labels
    if not (by_template or is_read):
        # Kueue's webhook comes after ours. It sorts a group's pods into roles by their limits, and
        # charges all pods of a role alike, so these cannot wait until we are called again.
        is_early = KUEUE_COUNT in about.annotations and not _why_no_charge(request)
        return _with_limits(settled, request) if is_early else settled
    if why := _why_no_charge(request):
        raise RequestError(why)
    if by_template:
        # A template can hold a record of its author's making. Only the limits are proof then,
        # so they must stay for the next call.
        is_forged = names.ADMISSION in authored_annotations(context.managed_fields)
        earlier = None if is_forged else admission_record(pod).charged
        charge = Use(*earlier) if earlier else kueue.charge_for(pod, _of_template(pod, context))
        _check(request, charge, context)
        record, is_read = replace(record, charged=charge), is_read or is_forged
    # With no cores stated, a size that happens to be a whole GPU's would take all of them.
    limits = limits | {
        each.name: limits.get(each.name, {}) | {names.GPUCORES: "0"}
        for each in request.containers
        if each.cores is None
    }
    settled = Settled(request, limits, replace(record, queued=True))
    return _with_limits(settled, request) if is_read else settled


def _why_no_charge(request: Request) -> str:
    for each in request.containers:
        start = f"Kueue cannot charge container {each.name} for"
        if not each.memory.mib:
            return (
                f"{start} {each.memory} of a GPU, whose size is not known yet. "
                f"State the memory as a size, such as {names.GPUMEM}: 4Gi"
            )
        if each.memory_limit not in (None, each.memory):
            return f"{start} memory above its share. Remove {names.GPUMEM_LIMIT}"
        if each.selector.isolated and each.cores != ALL_CORES:
            return (
                f"{start} a whole MIG instance or partition, unless the container asks for all "
                f"of it. State its exact size, and {names.GPUCORES}: {ALL_CORES}"
            )
    return ""


def _of_template(pod: Pod, context: Context) -> MovedLimits:
    """Returns the least that Kueue can have seen: the author's limits and a LimitRange's.

    Kueue prefers a LimitRange's default request to a template's limit. The pod no longer shows
    whether the template had a request too.
    """
    authored, aliases = authored_in(context.managed_fields), context.conventions.aliases
    return {
        each.name: {
            aliases.get(key, key): min(
                [str(value), *context.ranges.default_requests(key)], key=number_in
            )
            for key, value in each.resources.limits.items()
            if not authored
            or ("limits", key) in authored[each.name]
            or context.ranges.could_have_set(key, value)
        }
        for each in pod.all_containers
        if not authored or each.name in authored
    }


def _check(request: Request, charge: Use, context: Context) -> None:
    most = kueue.most_allocated(request)
    if most.memory_mib <= charge.memory_mib and most.cores <= charge.cores:
        return
    if defaulted := [key for key in names.LIMIT_AMOUNTS if context.ranges.default_requests(key)]:
        remedy = (
            f"It charges the LimitRange's default for {defaulted[0]} even if the limit is higher, "
            "so state the limits in a spelling that the LimitRange does not have"
        )
    elif len(request.containers) > 1:
        remedy = "docs/tasks/kueue.md says how to state those of several containers"
    else:
        ((name, own),) = kueue.limits_for(request).items()
        written = ", ".join(f"{key}: {text}" for key, text in ({names.GPUS: "1"} | own).items())
        remedy = f"Give container {name} these and no other amounts: {{{written}}}"
    raise RequestError(
        f"the pod can get {most.memory_mib} MiB and {most.cores} cores, but Kueue has charged "
        f"{charge.memory_mib} MiB and {charge.cores} cores, since it reads only the resource "
        f"limits in the template. {remedy}"
    )


def _with_limits(settled: Settled, request: Request) -> Settled:
    """They are for Kueue alone, so they are recorded as placeholders."""
    placeholders = dict(settled.record.placeholders)
    for number, (name, own) in enumerate(kueue.limits_for(request).items()):
        of_range = placeholders.get(name, {})
        # Kueue would multiply by a LimitRange's count of 0, so the counts must add up to 1.
        count = {names.GPUS: "1"} if not number and of_range.get(names.GPUS) == "0" else {}
        placeholders[name] = of_range | count | own
    return settled._replace(record=replace(settled.record, placeholders=placeholders))
