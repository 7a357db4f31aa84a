"""The watch on PodDisruptionBudgets."""

import asyncio
from collections.abc import Callable
from typing import NoReturn

from gpuslice.allocations.disruption import Budget
from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.kube.watch import list_and_watch


class BudgetHandler:
    def __init__(self, on_eased: Callable[[], None]) -> None:
        """on_eased: is called when a pod that was protected may no longer be."""
        self._on_eased = on_eased
        self.by_uid: dict[str, Budget] = {}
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
            self._on_eased()

    def deleted(self, budget: Budget) -> None:
        self.by_uid.pop(budget.metadata.uid, None)
        self._on_eased()

    def listed(self, uids: set[str]) -> None:
        for uid in self.by_uid.keys() - uids:
            self.deleted(self.by_uid[uid])
        self.synced.set()
