"""Asks the extender, which answers quickly however large the fleet is, or else the API server."""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import Any, TypeVar

import msgspec

from gpuslice.errors import Failure
from gpuslice.kube import paths, relay
from gpuslice.kube.client import Api, ApiError, Query
from gpuslice.kube.watch import FROM_CACHE, list_all
from gpuslice.model import names
from gpuslice.model.claims import ResourceClaim
from gpuslice.model.inventory import GPUNode
from gpuslice.model.node import Node
from gpuslice.model.overview import NodeView
from gpuslice.model.pod import Object, Pod
from gpuslice.model.readings import Readings
from gpuslice_cli.fleet.recount import recount

T = TypeVar("T", bound=Object)

_EXTENDER_SECONDS = 6


class NotAllowed(Failure):
    def __init__(self) -> None:
        super().__init__(
            "you may not see the whole fleet; that takes the ClusterRole gpuslice-viewer"
        )


async def list_if_allowed(
    api: Api, path: str, kind: type[T], query: Query | None = None
) -> list[T] | None:
    try:
        return await list_all(api, path, kind, query)
    except ApiError as error:
        if error.status != 403:
            raise
        return None


class Source:
    def __init__(self, api: Api) -> None:
        self.api = api
        self._extender = ""
        self._has_answered = False

    async def ask_extender(self, route: str, query: Query | None = None) -> bytes:
        if not self._extender:
            configuration = await self.api.get(paths.WEBHOOKS, dict[str, Any])
            local = configuration["metadata"].get("annotations", {}).get(names.LOCAL_PAGE)
            home = home_in(configuration)
            self._extender = local or f"{home}/services/gpuslice-extender:metrics"
        try:
            async with asyncio.timeout(_EXTENDER_SECONDS):
                return await relay.fetch(self.api, self._extender, route, query)
        except TimeoutError:
            raise ApiError(0, "the extender does not answer") from None

    async def nodes(self) -> list[NodeView]:
        self._has_answered = False
        with contextlib.suppress(ApiError, msgspec.DecodeError):
            nodes = msgspec.json.decode(await self.ask_extender("/overview"), type=list[NodeView])
            self._has_answered = True
            return nodes
        try:
            gpu_nodes, pods, claims, listed = await asyncio.gather(
                list_all(self.api, paths.GPU_NODES, GPUNode, FROM_CACHE),
                # In pages, since all of a large cluster's pods would not come in time.
                list_all(self.api, paths.PODS, Pod, {"fieldSelector": paths.UNFINISHED}),
                self.claims(),
                self._nodes_if_allowed(),
            )
            return recount(gpu_nodes, pods, claims, listed)
        except ApiError as error:
            if error.status == 403:
                raise NotAllowed from None
            if error.status == 404:
                raise Failure("gpuslice is not installed in this cluster") from None
            raise

    async def _nodes_if_allowed(self) -> list[Node]:
        return await list_if_allowed(self.api, paths.NODES, Node, FROM_CACHE) or []

    async def claims(self, namespace: str = "") -> list[ResourceClaim]:
        path = (
            paths.namespaced(namespace, "resourceclaims", paths.DRA) if namespace else paths.CLAIMS
        )
        try:
            return await list_all(self.api, path, ResourceClaim)
        except ApiError as error:
            # Kubernetes has them from 1.34 on.
            if error.status == 404:
                return []
            raise

    async def readings(self, nodes: Sequence[NodeView]) -> Readings:
        """After nodes(). Of more than relay.MOST_AGENTS nodes, none is read."""
        agents = {each.name: each.agent for each in nodes if each.agent}
        if not agents or len(agents) > relay.MOST_AGENTS:
            return {}
        if not self._has_answered:
            return await relay.readings(self.api, agents)
        found: Readings = {}

        async def ask(some: list[str]) -> None:
            with contextlib.suppress(ApiError, msgspec.DecodeError):
                answer = await self.ask_extender("/usage", {"nodes": ",".join(some)})
                found.update(msgspec.json.decode(answer, type=Readings))

        # A request's first line has a limit, and a node's name can be long.
        await asyncio.gather(*(ask(list(agents)[at : at + 25]) for at in range(0, len(agents), 25)))
        return found


def remark_on_use(nodes: Sequence[NodeView], readings: Readings) -> str:
    """Why some use is not shown."""
    if len(nodes) > relay.MOST_AGENTS and not readings:
        return f"Use is read for at most {relay.MOST_AGENTS} nodes. Ask for fewer to see it."
    silent = sum(each.name not in readings for each in nodes if each.cards)
    return (
        f"Use is unknown on {silent} of {len(nodes)} nodes, whose agents were not reached."
        * bool(silent)
    )


async def resource_aliases(api: Api) -> dict[str, str]:
    """The extender's --resource-aliases, if the user may read them."""
    with contextlib.suppress(ApiError, msgspec.DecodeError):
        annotations = (await api.get(paths.WEBHOOKS, Object)).metadata.annotations
        text = annotations.get(names.RESOURCE_ALIASES, "{}")
        return msgspec.json.decode(text, type=dict[str, str])
    return {}


async def home_namespace(api: Api) -> str:
    """The extender's."""
    if not (webhooks := await api.find(paths.WEBHOOKS, dict[str, Any])):
        raise Failure("gpuslice is not installed in this cluster")
    return home_in(webhooks)


def home_in(webhooks: dict[str, Any]) -> str:
    """On a local cluster the webhook has a URL, and no Service."""
    service = webhooks["webhooks"][0]["clientConfig"].get("service", {})
    return str(service.get("namespace", "gpuslice-system"))
