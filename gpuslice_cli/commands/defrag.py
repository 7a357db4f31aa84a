"""gpuslice defrag"""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any

import typer

from gpuslice.allocations.assignment import Assignment
from gpuslice.allocations.disruption import Budget
from gpuslice.allocations.moves import (
    MOST_MOVES,
    MovesConfigMap,
    Progress,
    StoredMove,
    stated_movable,
)
from gpuslice.gpus.inventory import GPUNode
from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError
from gpuslice.kube.watch import FROM_CACHE, list_all
from gpuslice.objects import names
from gpuslice.objects.node import Node
from gpuslice.objects.node_rules import PodWithRules
from gpuslice.objects.pod import Object, Pod
from gpuslice.objects.words import counted
from gpuslice.runtime.errors import Failure
from gpuslice.scheduling.actions.defrag import DefragPlan, obstacles_to_defrag, plan_defrag
from gpuslice.scheduling.loading import add_holds, state_of
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.transaction import Snapshot
from gpuslice_cli import kubectl
from gpuslice_cli.completion import namespace_names
from gpuslice_cli.fleet.moving import apply
from gpuslice_cli.fleet.quotas import BOUND
from gpuslice_cli.fleet.source import Source, home_namespace
from gpuslice_cli.tables import print_table, remark, short_id
from gpuslice_cli.terminal import say


@kubectl.command
async def defrag(
    api: Api,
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
) -> int:
    """Show the moves of movable pods that would empty the most GPUs and nodes.

    It empties whole nodes first and then single GPUs, the least used first, with at most 1000
    moves. --apply waits up to five minutes for a disruption budget. If a move fails, the others
    from that node or GPU are left out, and the exit status is 1.

    You must be allowed to list pods, Nodes, GPUNodes, namespaces and disruption budgets, and to get
    the webhook configuration gpuslice and the ConfigMap gpuslice-moves. --apply patches that
    ConfigMap.
    """
    home = await home_namespace(api)
    path = paths.config_map(home, names.MOVES_CONFIG_MAP)
    if not (record := await api.find(path, MovesConfigMap)):
        raise Failure("this cluster's gpuslice cannot move pods yet. Upgrade its chart")
    state, listed = await _read_state(api, home, record.progress)
    pods = {p.metadata.uid: p for p in listed if namespace in (None, "", p.metadata.namespace)}
    obstacles = obstacles_to_defrag(state, pods.values(), time.time())
    movable = [pods[uid] for uid, obstacle in obstacles.items() if not obstacle]
    plan = plan_defrag(Snapshot(state), movable, MOST_MOVES)
    as_json = output is kubectl.Format.JSON
    if as_json:
        kubectl.print_json(_as_json(plan, pods, obstacles))
    else:
        _show(plan, pods, obstacles, applies)
    failures = []

    def tell(uid: str, failure: str) -> None:
        failures.append(failure)
        outcome = f"was not moved: {failure}" if failure else "has moved"
        (remark if as_json else say)(f"{pods[uid].full_name} {outcome}")

    if applies and plan.moves:
        await apply(api, path, plan.moves, tell)
    return int(any(failures))


async def _read_state(api: Api, home: str, progress: Progress) -> tuple[Placer, list[PodWithRules]]:
    pods, nodes, gpu_nodes, namespaces, budgets = await asyncio.gather(
        list_all(api, paths.PODS, PodWithRules, BOUND),
        list_all(api, paths.NODES, Node, FROM_CACHE),
        list_all(api, paths.GPU_NODES, GPUNode, FROM_CACHE),
        list_all(api, paths.NAMESPACES, Object, FROM_CACHE),
        list_all(api, paths.DISRUPTION_BUDGETS, Budget),
    )
    state = state_of(pods, nodes, gpu_nodes, own_namespace=home)
    state.evictions.budgets = {budget.metadata.uid: budget for budget in budgets}
    state.moves.progress = progress
    for about in (namespace.metadata for namespace in namespaces):
        state.facts.namespaces[about.name] = about.labels
        if stated_movable(about):
            state.moves.movable_namespaces.add(about.name)
    for move in progress.active:
        state.moves.begin(move, 0)
    with contextlib.suppress(ApiError):
        add_holds(state, await Source(api).overview())
    return state, pods


def _as_json(
    plan: DefragPlan, pods: Mapping[str, Pod], obstacles: Mapping[str, str]
) -> dict[str, Any]:
    def named(uid: str) -> dict[str, Any]:
        about = pods[uid].metadata
        return {"namespace": about.namespace, "name": about.name}

    def where(place: Assignment | StoredMove) -> dict[str, Any]:
        return {"node": place.node, "gpus": list(place.loads)}

    return {
        "moves": [named(to.uid) | {"from": where(at), "to": where(to)} for at, to, _ in plan.moves],
        "gpusFreed": plan.gpus_freed,
        "nodesFreed": len(plan.nodes_freed),
        "isCutShort": plan.is_cut_short,
        "unmovable": [named(uid) | {"cause": cause} for uid, cause in obstacles.items() if cause],
    }


def _show(
    plan: DefragPlan, pods: Mapping[str, Pod], obstacles: Mapping[str, str], applies: bool
) -> None:
    def where(place: Assignment | StoredMove) -> tuple[str, str]:
        return place.node, ",".join(map(short_id, place.loads))

    if plan.moves:
        rows = ((pods[to.uid].full_name, *where(at), *where(to)) for at, to, _ in plan.moves)
        print_table([("POD", "FROM", "GPU", "TO", "GPU"), *rows])
        freed = counted(plan.gpus_freed, "GPU") + f" and {counted(len(plan.nodes_freed), 'node')}"
        say(f"{counted(len(plan.moves), 'move')} would empty {freed}")
    elif obstacles:
        say("No moves would empty a GPU or a node")
    else:
        say(f'No pod is movable. Put {names.MOVABLE_POD}: "true" on pods or on their namespace')
    for cause, count in Counter(filter(None, obstacles.values())).most_common():
        first = next(uid for uid, own in obstacles.items() if own == cause)
        others = f", and so do {count - 1} more" if count > 1 else ""
        remark(f"{pods[first].full_name} stays because {cause}{others}")
    if plan.is_cut_short:
        remark(f"A plan has at most {MOST_MOVES} moves. Run it again after these.")
    if plan.moves and not applies:
        remark("Nothing has been changed. Add --apply to make these moves.")
