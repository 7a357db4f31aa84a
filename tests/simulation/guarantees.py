"""Finds the pods that wait although borrowers have the room that their team is guaranteed."""

from tests.simulation.api_server import BUDGETS, covers
from tests.simulation.free_room import FreeRoom, waiting_groups, without
from tests.simulation.manifests import SLOT
from tests.simulation.store import gang_of, is_leaving, name_of, node_of
from tests.simulation.teams import Teams, allocated_mib, namespace_of

_OTHER_RULES = {"affinity", "topologySpreadConstraints", "preemptionPolicy"}


def broken_guarantees(store, overrides_budgets):
    """Yields a sentence for each. It judges only single pods, and errs only towards "no"."""
    teams = Teams(store)
    for pod, *_ in waiting_groups(store):
        spec, owner = pod["spec"], namespace_of(pod)
        (app,) = spec["containers"]
        needs_more = "ports" in app or app["resources"]["requests"].keys() - {"cpu", SLOT}
        if gang_of(pod) or needs_more or _OTHER_RULES & spec.keys():
            continue
        if (unused := teams.guarantee_of(owner) - teams.mib_of(owner)) <= 0:
            continue
        for node in map(name_of, store.all("gpunodes")):
            borrowers = list(_borrowers_on(node, store, owner, overrides_budgets))
            room = FreeRoom(without(store, borrowers.__contains__))
            if room.take(pod) == node and room.mib_taken <= unused:
                yield f"waits within its guarantee: {name_of(pod)}, for {node}"
                break


def _borrowers_on(node, store, owner, overrides_budgets):
    """Yields the pods that can all go together."""
    teams, spare = Teams(store), {}
    for pod in store.all("pods"):
        namespace = namespace_of(pod)
        if node_of(pod) != node or gang_of(pod) or is_leaving(pod) or namespace == owner:
            continue
        is_protected = any(covers(budget, pod) for budget in store.all(BUDGETS))
        if not teams.lends(namespace) or (is_protected and not overrides_budgets):
            continue
        holders = set(teams.line_of(namespace)) - set(teams.line_of(owner))
        for holder in holders - spare.keys():
            spare[holder] = teams.mib_of(holder) - teams.guarantee_of(holder)
        if (mib := allocated_mib([pod])) and all(spare[holder] >= mib for holder in holders):
            spare |= {holder: spare[holder] - mib for holder in holders}
            yield pod
