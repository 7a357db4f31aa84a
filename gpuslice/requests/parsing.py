"""Reads a pod's Request. The one place that decides whether a pod is ours.

Each syntax has a reader that turns what the pod says into statements. This merges and checks them.
"""

from collections.abc import Collection, Mapping, Sequence

from msgspec.structs import replace

from gpuslice.gpus.request import (
    ANY_GPU,
    MAX_GPU_CONTAINERS,
    ContainerRequest,
    Request,
    RequestError,
    Selector,
)
from gpuslice.hami import options as hami_options
from gpuslice.hami import syntax as hami_syntax
from gpuslice.objects import names
from gpuslice.objects.pod import Pod
from gpuslice.objects.units import WHOLE_GPU, Memory
from gpuslice.requests import kai
from gpuslice.requests import syntax as request_syntax
from gpuslice.requests.admission_record import NO_RECORD, MovedLimits, admission_record, gpu_limits
from gpuslice.requests.conventions import NO_CONVENTIONS
from gpuslice.requests.main_container import app_containers, main_container
from gpuslice.requests.spare import as_spare, is_spare
from gpuslice.requests.statements import Statement, Warn, quote, selector_of

# No GPU program starts in less, so the writer probably meant GiB.
_SUSPICIOUSLY_FEW_MIB = 200
_NOT_FOR_A_PLUGIN = frozenset((names.SLOT, *names.OWN_LIMITS, *names.SHARE_LIMITS))
_OTHER_ANNOTATIONS = frozenset((*names.AMOUNT_ALIASES, *names.PERCENTAGES))


def read_request(
    pod: Pod, *, manage_whole_gpus: bool = False, warn: Warn = lambda _: None
) -> Request | None:
    """Returns None if the pod asks gpuslice for nothing. Raises RequestError if it is unclear."""
    if not is_for_gpuslice(pod, manage_whole_gpus):
        return None
    request = merge(pod, *stated_by(pod, warn), warn)
    if request and admission_record(pod).queued:
        exact = (replace(container, is_exact=True) for container in request.containers)
        return replace(request, containers=tuple(exact))
    return request


def is_for_gpuslice(pod: Pod, manage_whole_gpus: bool) -> bool:
    """Tells whether it says more than a vendor's own device plugin understands, or need not."""
    if hami_options.OPT_OUT in pod.metadata.labels.items():
        return bool(slots_of(pod))
    if manage_whole_gpus or pod.ticket:
        return True
    for key in pod.metadata.annotations:
        if key in _OTHER_ANNOTATIONS or (
            key.lower().startswith(names.PREFIX) and key not in (names.ALLOCATION, names.WOKEN)
        ):
            return True
    has_limits = any(each.resources.names_any(_NOT_FOR_A_PLUGIN) for each in pod.all_containers)
    return has_limits or _would_read_kai(pod)


def _would_read_kai(pod: Pod) -> bool:
    """Tells whether admission, with no settings, would read KAI's amounts in this pod."""
    if pod.spec.node_name or not kai.keys_in(pod.metadata.annotations):
        return False
    limits = (key for each in pod.all_containers for key in each.resources.limits)
    return not kai.why_unread(pod, limits, NO_CONVENTIONS)


def stated_by(pod: Pod, warn: Warn) -> tuple[list[Statement], str, list[str]]:
    """Returns its amounts, its main container, and the containers that have a slot."""
    record, slots = admission_record(pod), slots_of(pod)
    reads_kai = record.kai or (record is NO_RECORD and not slots and _would_read_kai(pod))
    amounts = read_amounts(pod, gpu_limits(pod, record), warn, record.defaults, reads_kai=reads_kai)
    if record is NO_RECORD and (slots or pod.spec.node_name):
        # Admitted with no record: the first container has the amounts, and no percentage counts.
        amounts = [each for each in amounts if not each.is_weak]
        main = "".join(each.name for each in pod.spec.containers[:1])
    else:
        main = (
            record.container
            or request_syntax.named_container(pod, reads_kai=reads_kai)
            or main_container(app_containers(pod), amounts, slots, warn)
        )
    if pod.spec.node_name and names.RESIZE in pod.metadata.annotations:
        amounts = _as_resized(amounts, main)
    return amounts, main, slots


def _as_resized(amounts: list[Statement], main: str) -> list[Statement]:
    """A pod's resource limits cannot be edited, so our annotations replace any other spelling."""
    own = [each for each in amounts if each.key.startswith(names.PREFIX) and not each.is_limit]
    stated = {(each.container or main, each.amount) for each in own}
    return own + [each for each in amounts if (each.container or main, each.amount) not in stated]


def slots_of(pod: Pod) -> list[str]:
    return [
        each.name
        for each in pod.all_containers
        if each.resources.limits.get(names.SLOT, "0") not in ("0", 0) or each.has_ticket
    ]


def read_amounts(
    pod: Pod,
    limits: MovedLimits,
    warn: Warn,
    defaults: Mapping[str, Collection[str]] = {},
    *,
    reads_kai: bool = False,
) -> list[Statement]:
    """`defaults` has by container the limits that a LimitRange or time-slicing has set."""
    amounts = list(request_syntax.annotated_amounts(pod))
    amounts += hami_syntax.annotated_amounts(pod.metadata.annotations, warn)
    if reads_kai:
        amounts += kai.annotated_amounts(pod.metadata.annotations)
    for container, own in limits.items():
        weak = defaults.get(container, ())
        for each in read_limits(container, own, warn):
            amounts.append(replace(each, is_weak=True) if each.key in weak else each)
    return amounts


def read_limits(container: str, limits: Mapping[str, str], warn: Warn) -> list[Statement]:
    readers = request_syntax.limit_amounts, hami_syntax.limit_amounts
    return [each for read in readers for each in read(container, limits, warn)]


def merge(
    pod: Pod, amounts: Sequence[Statement], main: str, slots: Collection[str], warn: Warn
) -> Request | None:
    annotations = pod.metadata.annotations
    stated: dict[str, list[Statement]] = {name: [] for name in slots}
    for statement in amounts:
        stated.setdefault(statement.container or main, []).append(statement)
    own = request_syntax.options(annotations)
    selector = selector_of(own.filters, own.isolated)

    if not stated and main and (selector != ANY_GPU or hami_options.demands_mig(annotations)):
        warn(f"the pod states no {names.GPUMEM}, so it allocates a whole GPU")
        stated[main] = []
    if not stated:
        for key in (
            names.POLICY,
            names.CONTAINER,
            names.LINKS,
            names.SPARE,
            names.COMPUTE_PRIORITY,
        ):
            if annotations.get(key, "").strip():
                warn(f"{key} has no effect: the pod asks for no GPU")
        return None
    if len(stated) > MAX_GPU_CONTAINERS:
        raise RequestError(
            f"{len(stated)} containers ask for a GPU; the most in one pod is {MAX_GPU_CONTAINERS}"
        )
    from_hami = hami_syntax.options(annotations, own.policy, warn)
    filters = own.filters + from_hami.filters
    isolated = from_hami.isolated if own.isolated is None else own.isolated
    requests = []
    for name in [each.name for each in pod.all_containers if each.name in stated]:
        agreed = _agreed(name, stated[name], warn)
        narrowed = selector_of(filters, isolated, _vendor(selector, stated[name]))
        request = _container_request(name, agreed, narrowed, from_hami.binds_numa, warn)
        is_linked = own.requires_links and request.gpus > 1
        requests.append(replace(request, is_linked=True) if is_linked else request)
    if len(requests) < len(stated):
        raise RequestError(f"{names.ADMISSION} names no container of the pod. Create the pod anew")
    phases = tuple(pod.phases(stated))
    whole = Request(tuple(requests), phases, from_hami.policy, from_hami.node_policy)
    return as_spare(whole, warn) if is_spare(annotations) else whole


def _agreed(name: str, stated: list[Statement], warn: Warn) -> dict[str, Statement]:
    """Returns one statement for each amount."""
    amounts: dict[str, Statement] = {}
    for statement in sorted(stated, key=lambda each: each.is_weak):
        first = amounts.setdefault(statement.amount, statement)
        if first.value == statement.value:
            continue
        if not statement.is_weak:
            raise RequestError(
                f"{first} and {statement} disagree about container {name}. Keep one, "
                f"for example {first}"
            )
        warn(f"{statement} is ignored: container {name} has {first}")
    return amounts


def _container_request(
    name: str, amounts: dict[str, Statement], selector: Selector, binds_numa: bool, warn: Warn
) -> ContainerRequest:
    sizes = {key: each.value for key, each in amounts.items() if isinstance(each.value, Memory)}
    counts = {key: each.value for key, each in amounts.items() if isinstance(each.value, int)}
    gpus = counts.get(names.GPUS, 1)
    request = ContainerRequest(
        name=name,
        gpus=gpus,
        memory=sizes.get(names.GPUMEM, WHOLE_GPU),
        memory_limit=sizes.get(names.GPUMEM_LIMIT),
        cores=counts.get(names.GPUCORES),
        selector=selector,
        one_numa_node=binds_numa and gpus > 1,
    )

    if request.memory_limit and _is_below(request.memory_limit, request.memory):
        share = amounts.get(names.GPUMEM) or f"the whole GPU, as {names.GPUMEM} is not set"
        raise RequestError(
            f"{amounts[names.GPUMEM_LIMIT]} is less than the share ({share}). "
            f'Write, for example, {names.GPUMEM}: "4Gi" with {names.GPUMEM_LIMIT}: "8Gi"'
        )
    if 0 < request.memory.mib < _SUSPICIOUSLY_FEW_MIB:
        written = amounts[names.GPUMEM]
        if (digits := written.text.strip()).isdigit() and int(digits) == request.memory.mib:
            warn(f'{written} means {request.memory}. For GiB, write "{digits}Gi"')
    if names.GPUMEM not in amounts and request.cores not in (None, 100):
        warn(
            f"{amounts[names.GPUCORES]} with no memory allocates the whole GPU's memory. "
            f"To share the GPU, add {names.GPUMEM}"
        )
    return request


def _is_below(limit: Memory, share: Memory) -> bool:
    if limit.mib and share.mib:
        return limit.mib < share.mib
    if limit.mib:
        return share == WHOLE_GPU
    return limit.millionths < share.millionths


def _vendor(selector: Selector, stated: list[Statement]) -> str:
    """Returns the vendor that a container's limits fix, if they do."""
    by_vendor = {statement.vendor: statement for statement in stated if statement.vendor}
    if not by_vendor:
        return ""
    first, *others = by_vendor.values()
    if others:
        raise RequestError(f"{first} and {others[0]} name two vendors for one container. Keep one")
    if selector.vendors and first.vendor not in selector.vendors:
        raise RequestError(
            f"{first} and {quote(names.VENDOR, ','.join(selector.vendors))} disagree. "
            f"Write {quote(names.VENDOR, first.vendor)}, or remove it"
        )
    return first.vendor
