"""The watch on PodDisruptionBudgets."""

import asyncio
from typing import NoReturn

from gpuslice.allocations.disruption import Budget
from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.kube.watch import list_and_watch
from gpuslice.scheduling.state.cluster_state import ClusterState


class BudgetHandler:
    def __init__(self, state: ClusterState) -> None:
        self._queue, self.by_uid = state.queue, state.evictions.budgets
        self.synced = asyncio.Event()

    async def run(self, api: Api) -> NoReturn:
        self.synced.clear()
        await list_and_watch(api, paths.DISRUPTION_BUDGETS, Budget, self)

    def changed(self, budget: Budget) -> None:
        before = self.by_uid.get(budget.metadata.uid, budget)
        self.by_uid[budget.metadata.uid] = budget
        is_larger = budget.status.disruptions_allowed > before.status.disruptions_allowed
        frees_unready = before.guards_unready_pods and not budget.guards_unready_pods
        if is_larger or frees_unready or budget.spec != before.spec:
            self._queue.for_preemption.is_everywhere = True

    def deleted(self, budget: Budget) -> None:
        self.by_uid.pop(budget.metadata.uid, None)
        self._queue.for_preemption.is_everywhere = True

    def listed(self, uids: set[str]) -> None:
        for uid in self.by_uid.keys() - uids:
            self.deleted(self.by_uid[uid])
        self.synced.set()
