"""Closes a node while its agent is away, since the kubelet would fail a pod that arrives then.

An agent that stops says so in its GPUNode. One that crashes cannot, so its pod is watched, and its
Node's slots: the pod tells sooner, and not every agent is a pod.
"""

import asyncio
import contextlib
from collections.abc import Mapping
from typing import NoReturn

from extender.execution.requeue import touch
from gpuslice.kube.client import Api, ApiError
from gpuslice.objects import names
from gpuslice.objects.pod import Metadata, Pod
from gpuslice.runtime.program import for_each
from gpuslice.scheduling.state.ledger import Ledger

_AT_ONCE = 8
_NO_SLOTS = "no slots"


class AgentHandler:
    def __init__(self, ledger: Ledger, namespace: str) -> None:
        self._namespace = namespace
        self._ledger = ledger
        # By node, the signs of absence: no slots, or the uid of a pod that does not serve.
        self._signs: dict[str, set[str]] = {}
        self._returned: set[str] = set()
        self._has_returned = asyncio.Event()

    def set_slots(self, node: str, has_slots: bool) -> None:
        self._set(node, _NO_SLOTS, not has_slots)

    def changed(self, pod: Pod) -> None:
        about = pod.metadata
        if about.namespace == self._namespace and names.AGENT_LABEL in about.labels.items():
            self._set(
                pod.spec.node_name, about.uid, bool(about.deletion_timestamp) or not pod.is_ready
            )

    def deleted(self, pod: Pod) -> None:
        if pod.metadata.namespace == self._namespace:
            self._set(pod.spec.node_name, pod.metadata.uid, False)

    def listed(self, uids: set[str]) -> None:
        for node, signs in list(self._signs.items()):
            for uid in signs - uids - {_NO_SLOTS}:
                self._set(node, uid, False)

    async def keep_waking(self, api: Api, ticket_holders: Mapping[str, Metadata]) -> NoReturn:
        """Changes the pods that may have waited for the agent. The kubelet would take a minute."""

        async def wake(pod: Metadata) -> None:
            with contextlib.suppress(ApiError):
                await touch(api, pod)

        while True:
            await self._has_returned.wait()
            self._has_returned.clear()
            nodes, self._returned = self._returned, set()
            uids = {uid for node in nodes for uid in self._ledger.assignments_on(node)}
            await for_each([p for p in ticket_holders.values() if p.uid in uids], wake, _AT_ONCE)

    def _set(self, node: str, sign: str, is_shown: bool) -> None:
        if not node:
            return
        before = self._signs.pop(node, set())
        if signs := before | {sign} if is_shown else before - {sign}:
            self._signs[node] = signs
        elif before:
            self._returned.add(node)
            self._has_returned.set()
        self._ledger.set_agent_away(node, bool(signs))
