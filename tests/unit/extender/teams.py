"""The extender's core beside a model of kube-scheduler, the Eviction API and the controllers."""

import itertools
import math

from gpuslice.objects.resources import footprint_of
from gpuslice.scheduling.actions import attempts
from gpuslice.teams.entitlements import Entitlement
from gpuslice.teams.guarantees import Guarantee
from tests.builders import container, pod
from tests.unit.extender.cluster import ServedCluster


def guaranteed(mib):
    return Entitlement({"": Guarantee(mib)})


class TeamCluster(ServedCluster):
    def __init__(self, rules=None, **nodes):
        super().__init__(rules, **nodes)
        self.cpus = {name: each.cpu_milli or math.inf for name, each in nodes.items()}
        self.pods, self.asks, self.evicted = {}, {}, []
        # By uid, the node of each bind that waits.
        self.assumed = {}
        # By uid, the only nodes that the scheduler's own filters let through.
        self.only_on = {}
        self._seconds = itertools.count()

    def guarantee(self, **mib_by_namespace):
        for namespace, mib in mib_by_namespace.items():
            self.placer.ledger.teams.set_entitlement(namespace, guaranteed(mib))

    def add(self, namespace="test", priority=0, cpus=0, on=None, **asks):
        app = container(resources={"requests": {"cpu": cpus}}) if cpus else container()
        made = pod(spec={"priority": priority, "containers": [app]}, **asks)
        about, second = made.metadata, next(self._seconds)
        about.namespace, about.name = namespace, about.uid
        about.creation_timestamp = (
            f"1970-01-01T{second // 3600:02}:{second // 60 % 60:02}:{second % 60:02}Z"
        )
        self.pods[about.uid] = made
        self.asks[about.uid] = {"namespace": namespace, "priority": priority, "cpus": cpus} | asks
        if on is not None:
            self.only_on[about.uid] = on
        self.placer.observe(made)
        return made

    def gang(self, name, size, count=None, **asks):
        return [self.add(gang=name, gang_size=size, **asks) for _ in range(count or size)]

    def delete(self, *pods):
        for uid in (each.metadata.uid for each in pods):
            del self.pods[uid]
            self.assumed.pop(uid, None)
            self.placer.forget(uid)
            self.placer.gangs.remove(uid)

    def try_pod(self, asking):
        """One cycle of the scheduler. Gives the reasons for a refusal."""
        placer, uid = self.placer, asking.metadata.uid
        self.serve()
        if not (nodes := self._offer(asking)):
            return {"no node"}
        attempts.note_offer(placer, asking, nodes, self.now)
        self.serve()
        found, refusals = attempts.answer(placer, asking, nodes, self.now)
        if found and (gang := placer.gangs.waiting_gang_of(uid)):
            if attempts.hold_on(placer, gang, uid, found[0], self.now):
                self.assumed[uid] = found[0]
                attempts.arrive(placer, gang, uid, self.now)
        elif found:
            self._bind(asking, found[0])
        self._end_the_waits()
        return set(refusals.values())

    def schedule(self, shuffle=lambda _: None):
        """Until a whole pass binds nothing and begins no wait."""
        before = None
        while before != (
            before := (len(self.unbound()), len(self.assumed), len(self.placer.grants))
        ):
            shuffle(unbound := self.unbound())
            for each in unbound:
                if not each.spec.node_name and each.metadata.uid not in self.assumed:
                    self.try_pod(each)

    def pass_time(self, seconds):
        self.now += seconds
        attempts.expire(self.placer, self.now)
        self._end_the_waits()

    def preempt(self, replace=False):
        """For the first pod or gang that can. Its victims end at once. Gives them."""
        # A cycle can also give out room that was reserved, which the scheduler must then take.
        while (plan := self.next_plan()) and not plan.victims:
            self.schedule()
        if not plan:
            self.schedule()
            return []
        victims = [self.pods[victim.uid] for victim in plan.victims]
        self.delete(*victims)
        self.placer.evictions.victims.clear()
        self.evicted += victims
        for victim in victims if replace else ():
            self.add(**self.asks[victim.metadata.uid])
        return victims

    def unbound(self):
        return [each for each in self.pods.values() if not each.spec.node_name]

    def held(self):
        """The pods that have room and are not bound."""
        return set(self.placer.ledger.uids) & {each.metadata.uid for each in self.unbound()}

    def _offer(self, asking):
        free = dict(self.cpus)
        for uid, each in self.pods.items():
            if node := each.spec.node_name or self.assumed.get(uid):
                free[node] -= footprint_of(each).cpu_milli
        nodes = self.only_on.get(asking.metadata.uid, self.nodes)
        return [node for node in nodes if free[node] >= footprint_of(asking).cpu_milli]

    def _end_the_waits(self):
        ready = []
        for uid in list(self.assumed):
            attempt = self.placer.gangs.of_pod[uid].attempt
            if not attempt or uid not in attempt.uids:
                del self.assumed[uid]
            elif attempt.is_binding:
                ready.append(uid)
        for uid in ready:
            self._bind(self.pods[uid], self.assumed.pop(uid))

    def _bind(self, asking, node):
        if allocation := self.placer.commit(asking, node, self.now):
            asking.metadata.annotations["gpuslice.io/allocation"] = allocation.encode()
        asking.spec.node_name = node
        self.placer.observe(asking)


def bound(pods):
    return sum(bool(each.spec.node_name) for each in pods)
