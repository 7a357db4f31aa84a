"""An answer of why or fit, for a person."""

from rich.text import Text

from gpuslice.explain.answer import Answer
from gpuslice.explain.explanation import NearGpu
from gpuslice.objects.pod_details import PodDetails
from gpuslice.objects.words import mib
from gpuslice_cli.fleet.pod_gpus import PodGpu
from gpuslice_cli.tables import percent, print_table, print_wrapped, remark, short_id
from gpuslice_cli.terminal import console, printable

_ENFORCERS = {
    "mig": "the hardware",
    "driver": "the driver, and the watchdog",
    "dmem": "the kernel, and the watchdog",
    "limiter": "the limiter, and the watchdog",
    "watchdog": "the watchdog alone",
    "none": "nothing",
}


def headline(subject: str, rest: str) -> None:
    console().print(Text.assemble((printable(subject), "bold"), printable(rest)), soft_wrap=True)


def _section(title: str, *lines: str) -> None:
    if any(lines):
        headline("", "")
        headline(title, "")
        for line in lines:
            print_wrapped(line)


def show_answer(answer: Answer, scheduler: str) -> None:
    _section("It asks for", *answer.asks)
    _section("In the way", *(each.text for each in answer.obstacles))
    if answer.nearest:
        headline("", "")
        about = dict.fromkeys(each.container for each in answer.nearest)
        headline("The nearest GPUs", f" for {' and '.join(about)}" if len(answer.asks) > 1 else "")
        rows = (
            [c.node, short_id(c.gpu), c.model, mib(c.free_mib), _shortfall(c)]
            for c in answer.nearest
        )
        print_table([["NODE", "GPU", "MODEL", "FREE", "SHORT OF"], *rows], ["FREE"], "  ")
    _section(
        "It would fit if you" + (" did any of these" if len(answer.changes) > 1 else ""),
        *answer.changes,
    )
    _section("Or else it waits for" if answer.changes else "It waits for", answer.waits_for)
    if scheduler and answer.fits_on:
        _section(
            "The GPUs are not the cause", f"There is room for it on {', '.join(answer.fits_on)}"
        )
    if answer.place_in_line:
        who = "Its gang" if answer.gang else "It"
        place = f"{who} is number {answer.place_in_line} of {answer.line_length}"
        _section("Place in line", f"{place}. gpuslice queue shows the order")
    if answer.node_request:
        _section("Autoscaling", answer.node_request.message)
    _section("The scheduler says", scheduler)
    _section("Note", *answer.remarks)


def _shortfall(gpu: NearGpu) -> str:
    amounts = ([mib(gpu.short_mib)] if gpu.short_mib else []) + (
        [f"{gpu.short_cores}% of cores"] if gpu.short_cores else []
    )
    return "; ".join(filter(None, (" and ".join(amounts), gpu.other))) or "nothing"


def show_placed(pod: PodDetails, gpus: list[PodGpu], note: str, resize: str = "") -> None:
    if pod.finished:
        return headline(pod.full_name, f" has {pod.status.phase.lower()}, and holds no GPU")
    headline(
        pod.full_name,
        f" is {pod.standing.lower()} on {pod.spec.node_name}"
        + (", with no GPU of ours" if not gpus else ""),
    )
    if gpus:
        heading = "CONTAINER", "GPU", "MODEL", "SHARE", "LIMIT", "USED", "CORES", "KEPT BY"
        rows = (
            (
                each.name,
                gpu.gpu + (f" (claim {gpu.claim})" if gpu.claim else ""),
                gpu.model or "-",
                "spare" if gpu.is_spare else mib(each.memory_mib),
                *map(mib, (each.limit_mib, each.used_mib)),
                percent(each.cores),
                _enforcer(gpu),
            )
            for gpu in gpus
            for each in gpu.by_container()
        )
        headline("", "")
        first = int(len(pod.all_containers) == 1)
        print_table((row[first:] for row in (heading, *rows)), heading[3:7], "  ")
        remark(note)
    _section("Its new size is pending", resize)
    waiting = pod.waiting_containers.items()
    return _section(
        "Containers that wait",
        *(f"{name}: {each.get('message') or each.get('reason')}" for name, each in waiting),
    )


def _enforcer(gpu: PodGpu) -> str:
    if gpu.is_whole and gpu.enforcement != "mig":
        return "nothing: it has the whole GPU"
    return _ENFORCERS.get(gpu.enforcement, "-")
