"""gpuslice fit"""

from pathlib import Path
from typing import Annotated

import msgspec
import typer

from gpuslice.explain.answer import MOST_REPLICAS, Answer
from gpuslice.explain.explanation import Explanation
from gpuslice.kube.client import Api
from gpuslice.objects.words import counted
from gpuslice.requests.conventions import Conventions
from gpuslice.runtime.errors import Failure
from gpuslice.runtime.yamlfile import read_documents
from gpuslice_cli import kubectl
from gpuslice_cli.explain.ignored_requests import ignored_requests_in
from gpuslice_cli.explain.printing import headline, show_answer
from gpuslice_cli.explain.templates import tree_at
from gpuslice_cli.explain.together import judge_together
from gpuslice_cli.explain.workloads import OVER_QUOTA, Contents, contents_of, label_of
from gpuslice_cli.explain.written_gangs import (
    Admitted,
    admit,
    judge_gangs,
    required_label,
    running_together,
)
from gpuslice_cli.fleet.source import Source, conventions_of
from gpuslice_cli.tables import remark
from gpuslice_cli.terminal import console

_DOES_NOT_FIT = 3


@kubectl.command
async def fit(
    api: Api,
    file: Annotated[
        Path,
        typer.Option("--filename", "-f", help="Manifests; - is standard input.", allow_dash=True),
    ],
    namespace: kubectl.Namespace = "",
    output: kubectl.Output = kubectl.Format.TEXT,
) -> int:
    """Say how many replicas of each workload would fit now. Exits 3 if one falls short.

    It creates nothing. It finds the pod templates in any kind of object, sends each to the API
    server as a dry run, and counts up to 1000 replicas. Pods that already run keep their room.

    The number that must fit follows from replicas, parallelism and the like. It is one for a
    DaemonSet and for each step of an Argo or Tekton workflow, and the minimum scale for Knative and
    KServe. The templates of one object must fit together, and a gang is judged as a whole. Separate
    objects are checked apart, unless they name the same gang.

    The scheduler places pods in their order of arrival, so a very tight fit of different sizes may
    still leave a pod pending.
    """
    items, status = [], 0
    contents = contents_of(file, read_documents(file))
    templates = [
        await admit(api, each, index, namespace)
        for index, group in enumerate(contents.groups)
        for each in group
    ]
    answers: dict[int, Answer] = {}
    for indexes in running_together(templates):
        judged = await _judge(api, [templates[n] for n in indexes], namespace, contents)
        answers.update(zip(indexes, judged, strict=True))
    for index, each in enumerate(template.workload for template in templates):
        answer = answers[index]
        count = answer.replicas_that_fit
        status = _DOES_NOT_FIT if count is not None and count < each.replicas else status
        about = {"kind": each.kind, "name": each.name, "part": each.part}
        items.append(about | {"replicas": each.replicas} | msgspec.to_builtins(answer))
        if output is kubectl.Format.TEXT:
            console().print(end="\n" if len(items) > 1 else "")
            headline(label_of(each.kind, each.name, each.part), _verdict(count, each.replicas))
            show_answer(answer, "")
    warnings = _warnings(contents, await conventions_of(api))
    if output is kubectl.Format.JSON:
        kubectl.print_json({"items": items, "skipped": contents.skipped, "warnings": warnings})
    else:
        _show_rest(contents, any(each.gang for each in templates))
        for warning in warnings:
            remark(f"Warning: {warning}")
    if not status and (unjudged := [s for s in contents.skipped if s.may_need_gpus]):
        named = ", ".join(label_of(each.kind, each.name, each.part) for each in unjudged)
        raise Failure(f"cannot tell whether {named} fits: {unjudged[0].reason}")
    return status


async def _judge(
    api: Api, group: list[Admitted], namespace: str, contents: Contents
) -> list[Answer]:
    source = Source(api, group[0].pod.metadata.namespace)
    pods = [(each.pod, each.workload.replicas) for each in group]
    answers = await judge_together(source, pods, contents.objects, required_label(group))
    for each, answer in zip(group, answers, strict=True):
        note = each.note
        answer.remarks += [*each.workload.remarks, *([note] if note else [])]
        if OVER_QUOTA in note and answer.replicas_that_fit != 0:
            answer.replicas_that_fit = 0
            answer.blame(Explanation.of("quota", note[note.index(OVER_QUOTA) :]))
    await judge_gangs(source.api, zip(group, answers, strict=True), contents.objects, namespace)
    return answers


def _warnings(contents: Contents, conventions: Conventions) -> list[str]:
    found = []
    for each in contents.objects:
        label = label_of(each.get("kind", ""), tree_at(each, "metadata").get("name", ""))
        found += [f"{label}: {warning}" for warning in ignored_requests_in(each, conventions)]
    return found


def _show_rest(contents: Contents, has_gangs: bool) -> None:
    console().print(end="\n" if contents.skipped else "")
    for each in contents.skipped:
        headline(label_of(each.kind, each.name, each.part), f" is skipped: {each.reason}")
    if any(len(group) > 1 for group in contents.groups):
        remark("The templates of one object were judged together.")
    if len(contents.groups) > 1:
        alone = "Each object, and each step of a workflow, was judged without the others"
        remark(alone + (", except those of its gang" if has_gangs else "") + ".")


def _verdict(count: int | None, wanted: int) -> str:
    if count is None:
        return " needs no new room on a GPU"
    replicas = counted(count, "replica")
    room = f"room for at least {replicas}" if count >= MOST_REPLICAS else f"room for {replicas}"
    if count >= max(wanted, 1):
        return f" fits: there is {room}"
    return (
        f" fits in part: there is {room} of {wanted}"
        if count
        else " does not fit" + (", but asks for no replica now" if not wanted else "")
    )
