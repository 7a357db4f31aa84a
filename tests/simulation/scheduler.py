"""A model of kube-scheduler: one pod at a time, with binds in the background."""

import asyncio

from tests.simulation import scheduling_queue as queueing
from tests.simulation.node_filters import AFFINITY, NODE, Layout, Needs
from tests.simulation.store import (
    annotations_of,
    has_ended,
    is_leaving,
    key_of,
    labels_of,
    name_of,
    node_of,
    uid_of,
)

SCHEDULER = "kube-scheduler"
_MANAGED = frozenset({"gpuslice.io/share", "gpuslice.io/steered"})
_CYCLE_SECONDS = 0.002


class Scheduler:
    def __init__(self, loop, store, server, chance, skips_backoff):
        self._loop, self._store, self._server, self._chance = loop, store, server, chance
        self.extender = None
        self.queue = queueing.SchedulingQueue(loop, skips_backoff)
        self._layout = Layout()
        self._needs, self._nominated = {}, {}
        self._victims = set()
        self._paused_until = 0
        # How long the Binding of a pod that is not the extender's is under way.
        self.own_binding_seconds = 0
        # A filter of which the extender knows nothing refuses these on every node.
        self.refused_apps = set()
        store.observers["pods"].append(self._see_pod)
        store.observers["nodes"].append(self._see_node)
        loop.spawn(self._run())

    def pause(self, seconds):
        """Holds up the next attempt, as a long queue would."""
        self._paused_until = self._loop.now + seconds

    def _see_node(self, _, node):
        if node:
            self._layout.put_node(node)
            self.queue.notify(queueing.on_node_change)

    def _see_pod(self, old, new):
        uid = uid_of(old or new)
        if not old:
            self._needs[uid] = Needs(new, self._store)
        if not (needs := self._needs.get(uid)):
            return
        self._nominated.pop(uid, None)
        if has_ended(new):
            del self._needs[uid]
            self.queue.remove(uid)
            self._forget(needs)
            return
        needs.pod = new
        if node_of(new) and not node_of(old):
            self.queue.remove(uid)
            self._layout.add(needs, node_of(new))
            self.queue.notify(queueing.on_arrival_of(needs))
        elif not old:
            self.queue.notify(queueing.on_any_event)
            self.queue.add(needs)
        elif not node_of(new):
            if node := new["status"].get("nominatedNodeName"):
                self._nominated[uid] = node
            elif old["status"].get("nominatedNodeName"):
                self.queue.notify(queueing.on_departure_of(needs))
            if (annotations_of(old), labels_of(old)) != (annotations_of(new), labels_of(new)):
                self.queue.notify(queueing.on_edit_of(needs))

    def _forget(self, needs):
        was_placed = needs.uid in self._layout.node_of
        self._layout.remove(needs)
        if was_placed or needs.pod["status"].get("nominatedNodeName"):
            helps = queueing.on_departure_of(needs)
            self.queue.notify(lambda entry: entry.needs is not needs and helps(entry))
        else:
            self.queue.notify(queueing.on_any_event)

    async def _run(self):
        while True:
            entry = await self.queue.pop()
            pod = entry.needs.pod
            pause = self._paused_until - self._loop.now
            await asyncio.sleep(max(pause, self._chance.random() * _CYCLE_SECONDS))
            if self._is_pending(entry.needs):
                await self._try(entry, pod)

    def _is_pending(self, needs):
        return needs.uid in self._needs and not node_of(needs.pod)

    async def _try(self, entry, pod):
        needs, nodes = entry.needs, []
        nominated = self._nominated.get(needs.uid)
        for candidates in ([nominated] if nominated else None, list(self._layout.nodes)):
            if candidates is None or nodes or not self._is_pending(needs):
                continue
            refusals = self._refusals(needs, candidates)
            nodes = [node for node in candidates if not refusals[node]]
            causes, words = set(refusals.values()) - {""}, set()
            if nodes and _is_managed(needs):
                reply = await self.extender.ask("filter", {"Pod": pod, "NodeNames": nodes})
                if reply.get("Error"):
                    self.queue.put_back(entry, set())
                    return
                nodes, words = reply["NodeNames"], set(reply["FailedAndUnresolvableNodes"].values())
                causes.add(queueing.BY_EXTENDER)
        if len(nodes) > 1 and _is_managed(needs):
            scores = await self.extender.ask("prioritize", {"Pod": pod, "NodeNames": nodes})
            if scores and isinstance(scores, list):
                best = max(score["Score"] for score in scores)
                nodes = [score["Host"] for score in scores if score["Score"] == best]
        if not self._is_pending(needs):
            return
        if nodes:
            node = self._chance.choice(nodes)
            self._nominated.pop(needs.uid, None)
            self._layout.add(needs, node)
            self._loop.spawn(self._bind(entry, node))
        else:
            nominated = await self._preempt(needs, refusals)
            self.queue.put_back(entry, causes or {NODE})
            self._report(needs, ", ".join(sorted(causes | words)), nominated)

    def _refusals(self, needs, nodes):
        """A pod must fit both with and without the nominated pods of no lower priority."""
        layout = self._layout
        if labels_of(needs.pod).get("app") in self.refused_apps:
            return dict.fromkeys(nodes, NODE)
        refusals = layout.refusals(needs, nodes)
        for node in dict.fromkeys(self._nominated.values()):
            if refusals.get(node) != "":
                continue
            coming = [self._needs[uid] for uid, to in self._nominated.items() if to == node]
            coming = [
                other
                for other in coming
                if other is not needs
                and other.priority >= needs.priority
                and other.uid not in layout.node_of
            ]
            for other in coming:
                layout.add(other, node)
            refusals |= layout.refusals(needs, [node])
            for other in coming:
                layout.remove(other)
        return refusals

    async def _bind(self, entry, node):
        needs = entry.needs
        delay = 0 if _is_managed(needs) else self.own_binding_seconds
        await asyncio.sleep(delay + self._chance.random() * _CYCLE_SECONDS)
        if _is_managed(needs):
            namespace, name = key_of(needs.pod)
            call = {"PodName": name, "PodNamespace": namespace, "PodUID": needs.uid, "Node": node}
            error = (await self.extender.ask("bind", call)).get("Error")
            if self._is_pending(needs):
                assert error, f"the bind of {name} succeeded, but the pod has no node"
                self._forget(needs)
                self.queue.put_back(entry, set())
                self._report(needs, error, "")
        elif self._is_pending(needs):
            self._server.bind(needs.pod, node, {})

    def _report(self, needs, message, nominated):
        """The write gives the pod a new version, which a Binding on its way does not name."""
        if self._is_pending(needs):
            others = needs.pod["status"].get("conditions", ())
            conditions = [
                {
                    "type": "PodScheduled",
                    "status": "False",
                    "reason": "Unschedulable",
                    "message": message,
                },
                *(condition for condition in others if condition["type"] != "PodScheduled"),
            ]
            status = {"conditions": conditions, "nominatedNodeName": nominated or None}
            self._store.patch("pods", key_of(needs.pod), {"status": status})

    async def _preempt(self, needs, refusals):
        """Returns the node that the pod is nominated to from now on, or nothing."""
        nominated = self._nominated.get(needs.uid)
        curable = [node for node, cause in refusals.items() if cause not in ("", NODE, AFFINITY)]
        is_underway = nominated in curable and not self._victims.isdisjoint(
            self._layout.pods_on[nominated]
        )
        if is_underway or needs.pod["spec"].get("preemptionPolicy") == "Never":
            return nominated
        options = {node: victims for node in curable if (victims := self._victims_on(needs, node))}
        if options and _is_managed(needs):
            offered = {
                node: {"Pods": [{"UID": victim.uid} for victim in victims]}
                for node, victims in options.items()
            }
            call = {"Pod": needs.pod, "NodeNameToMetaVictims": offered}
            reply = await self.extender.ask("preempt", call)
            options = {node: options[node] for node in reply.get("NodeNameToMetaVictims", ())}
        if not options:
            return ""
        node = min(options, key=lambda node: (options[node][0].priority, len(options[node])))
        for victim in options[node]:
            self._victims.add(victim.uid)
            if (pod := self._store.current(victim.pod)) and not is_leaving(pod):
                self._server.delete(pod, f"{SCHEDULER}, for {name_of(needs.pod)}")
        return node

    def _victims_on(self, needs, node):
        """Takes all lesser pods away, and puts back those that it can, the most important first."""
        layout = self._layout
        lesser = [
            other for other in layout.pods_on[node].values() if other.priority < needs.priority
        ]
        if not lesser:
            return []
        for other in lesser:
            layout.remove(other)
        helps, victims = not self._refusals(needs, [node])[node], []
        for other in sorted(lesser, key=lambda other: -other.priority):
            layout.add(other, node)
            if helps and self._refusals(needs, [node])[node]:
                layout.remove(other)
                victims.append(other)
        for victim in victims:
            layout.add(victim, node)
        return victims


def _is_managed(needs):
    return not _MANAGED.isdisjoint(needs.resources)
