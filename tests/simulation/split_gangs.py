"""Finds the gangs of which only a part runs."""

import collections

from tests.simulation.api_server import EXTENDER
from tests.simulation.store import annotations_of, gang_of, is_leaving, node_of, uid_of


def split_gangs(history, pods):
    """Yields the name of each gang that the extender has left with a part of its members."""
    members = collections.defaultdict(list)
    for pod in filter(gang_of, pods):
        if node_of(pod) and not is_leaving(pod):
            members[gang_of(pod)].append(pod)
    for gang, running in members.items():
        if len(running) >= int(annotations_of(running[0])["gpuslice.io/gang-size"]):
            continue
        oldest = min(history.bindings[uid_of(pod)].at for pod in running)
        gone = [
            history.removals.get(uid)
            for uid, end in (history.ended | history.removals).items()
            if end.at > oldest and gang_of(end.pod) == gang
        ]
        # The others keep running when a member succeeds, or when somebody else removes one.
        if all(removal and removal.detail == EXTENDER for removal in gone):
            yield gang[1]
