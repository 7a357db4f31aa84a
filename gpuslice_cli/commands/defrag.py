"""gpuslice defrag"""

from collections import Counter
from typing import Annotated, Any

import typer

from gpuslice.allocations.moves import MOST_MOVES, MovesConfigMap
from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.objects import names
from gpuslice.objects.words import counted
from gpuslice.runtime.errors import Failure
from gpuslice_cli import kubectl
from gpuslice_cli.completion import namespace_names
from gpuslice_cli.defrag.applying import apply
from gpuslice_cli.defrag.planning import DefragPlan, plan_defrag
from gpuslice_cli.defrag.reading import Snapshot, read_snapshot
from gpuslice_cli.defrag.room import Place
from gpuslice_cli.fleet.source import home_namespace
from gpuslice_cli.tables import print_table, remark, short_id
from gpuslice_cli.terminal import say


def defrag(
    applies: Annotated[
        bool, typer.Option("--apply", help="Make the moves, and wait for them.")
    ] = False,
    namespace: Annotated[
        str | None,
        typer.Option(
            "--namespace",
            "-n",
            help="Move only its pods. Default: any.",
            autocompletion=namespace_names,
        ),
    ] = None,
    output: kubectl.Output = kubectl.Format.TEXT,
    kubeconfig: kubectl.Kubeconfig = None,
    context: kubectl.Context = None,
) -> None:
    """Show the moves of movable pods that would empty the most GPUs and nodes."""

    async def plan_and_apply(api: Api, _: str) -> int:
        path = paths.config_map(await home_namespace(api), names.MOVES_CONFIG_MAP)
        if not (record := await api.find(path, MovesConfigMap)):
            raise Failure("this cluster's gpuslice cannot move pods yet. Upgrade its chart")
        snapshot = await read_snapshot(api, record.progress, namespace or "")
        plan = plan_defrag(snapshot.nodes, snapshot.occupants, MOST_MOVES)
        as_json = output is kubectl.Format.JSON
        if as_json:
            kubectl.print_json(_as_json(plan, snapshot))
        else:
            _show(plan, snapshot, applies)
        failures = []

        def tell(uid: str, failure: str) -> None:
            failures.append(failure)
            outcome = f"was not moved: {failure}" if failure else "has moved"
            (remark if as_json else say)(f"{snapshot.pods[uid].full_name} {outcome}")

        if applies and plan.moves:
            await apply(api, path, plan.moves, tell)
        return int(any(failures))

    kubectl.with_cluster(kubeconfig, context, plan_and_apply)


def _as_json(plan: DefragPlan, snapshot: Snapshot) -> dict[str, Any]:
    def named(uid: str) -> dict[str, Any]:
        about = snapshot.pods[uid].metadata
        return {"namespace": about.namespace, "name": about.name}

    def where(place: Place) -> dict[str, Any]:
        return {"node": place.node, "gpus": list(place.loads)}

    return {
        "moves": [
            named(m.pod.uid) | {"from": where(m.pod.place), "to": where(m.to)} for m in plan.moves
        ],
        "gpusFreed": plan.gpus_freed,
        "nodesFreed": len(plan.nodes_freed),
        "isCutShort": plan.is_cut_short,
        "unmovable": [named(uid) | {"cause": cause} for uid, cause in snapshot.obstacles.items()],
    }


def _show(plan: DefragPlan, snapshot: Snapshot, applies: bool) -> None:
    def where(place: Place) -> tuple[str, str]:
        return place.node, ",".join(map(short_id, place.loads))

    if plan.moves:
        rows = (
            (snapshot.pods[m.pod.uid].full_name, *where(m.pod.place), *where(m.to))
            for m in plan.moves
        )
        print_table([("POD", "FROM", "GPU", "TO", "GPU"), *rows])
        freed = counted(plan.gpus_freed, "GPU") + f" and {counted(len(plan.nodes_freed), 'node')}"
        say(f"{counted(len(plan.moves), 'move')} would empty {freed}")
    elif snapshot.obstacles or any(each.request for each in snapshot.occupants):
        say("No moves would empty a GPU or a node")
    else:
        say(f'No pod is movable. Put {names.MOVABLE_POD}: "true" on pods or on their namespace')
    for cause, count in Counter(snapshot.obstacles.values()).most_common():
        first = next(uid for uid, own in snapshot.obstacles.items() if own == cause)
        others = f", and so do {count - 1} more" * (count > 1)
        remark(f"{snapshot.pods[first].full_name} stays because {cause}{others}")
    if plan.is_cut_short:
        remark(f"A plan has at most {MOST_MOVES} moves. Run it again after these.")
    if plan.moves and not applies:
        remark("Nothing has been changed. Add --apply to make these moves.")
