"""Asks the extender, which answers quickly however large the fleet is, or else the API server."""

import asyncio
import contextlib
import re
from collections.abc import Sequence
from typing import Any, TypeVar

import msgspec

from gpuslice.access import passes
from gpuslice.access.key import AccessKey
from gpuslice.access.passes import NODE_PATH, namespace_in
from gpuslice.allocations.claims import ResourceClaim
from gpuslice.allocations.overview import NodeView
from gpuslice.gpus.inventory import GPUNode
from gpuslice.gpus.readings import Readings
from gpuslice.kube import paths, relay
from gpuslice.kube.client import Api, ApiError, Query, ignoring
from gpuslice.kube.watch import FROM_CACHE, list_all
from gpuslice.objects import names
from gpuslice.objects.node import Node
from gpuslice.objects.pod import Object, Pod
from gpuslice.objects.pod_details import PodDetails
from gpuslice.requests.conventions import NO_CONVENTIONS, Conventions
from gpuslice.runtime.errors import Failure
from gpuslice.scheduling.loading import state_of
from gpuslice.scheduling.overview import overview_later
from gpuslice.scheduling.placer import Placer
from gpuslice_cli.fleet.extender import Extender, home_in

T = TypeVar("T", bound=Object)
A = TypeVar("A")


class NotAllowed(Failure):
    def __init__(self, cause: ApiError | None = None) -> None:
        """The cause is why the extender gave no answer."""
        text = "you may not see the whole fleet; that takes the ClusterRole gpuslice-viewer"
        if cause and cause.status != 403:
            text = f"no extender answers, and without one you need more rights ({cause})"
        super().__init__(text)


async def list_if_allowed(
    api: Api, path: str, kind: type[T], query: Query | None = None
) -> list[T] | None:
    with ignoring(403):
        return await list_all(api, path, kind, query)
    return None


class Source:
    def __init__(self, api: Api, namespace: str = "") -> None:
        """Someone who may not see the whole fleet gets it as that namespace's tenants do."""
        self.namespace = namespace
        self._extender = Extender(api, namespace)
        self._key = AccessKey(api)
        self._has_answered = False
        self._recount: tuple[Placer, list[Pod]] | None = None
        self.api = api.with_fallback(self._read_for_tenant) if namespace else api

    @property
    def home(self) -> str:
        """Returns the extender's namespace, once it has been looked for."""
        return self._extender.home

    async def _read_for_tenant(self, path: str) -> bytes:
        """The right to list a namespace's pods is enough for what the commands read beside them."""
        if not (re.fullmatch(NODE_PATH, path) or namespace_in(path) == self.namespace):
            return b""
        try:
            reply = await self._extender.ask("/objects", {"path": path})
        except ApiError:
            return b""
        if reply == b"null":
            raise ApiError(404, f"{path} is not found")
        return reply

    async def nodes(self) -> list[NodeView]:
        self._has_answered, self._recount = False, None
        try:
            nodes = await self.overview()
        except ApiError as error:
            return overview_later((await self.recounted(error))[0])()
        self._has_answered = True
        return nodes

    async def overview(self) -> list[NodeView]:
        """Returns the extender's own, which has the room that it holds."""
        return await self.ask("/overview", list[NodeView])

    async def ask(self, route: str, kind: type[A], query: Query | None = None) -> A:
        """Asks the extender alone. Raises ApiError."""
        try:
            return msgspec.json.decode(await self._extender.ask(route, query), type=kind)
        except msgspec.DecodeError as error:
            raise ApiError(0, f"its answer is unreadable: {error}") from None

    async def recounted(self, cause: ApiError) -> tuple[Placer, list[Pod]]:
        """Returns the state and the pods, for when the extender does not answer for that cause."""
        self._recount = self._recount or await self._read_state(cause)
        return self._recount

    async def _read_state(self, cause: ApiError) -> tuple[Placer, list[Pod]]:
        try:
            gpu_nodes, pods, claims, listed = await asyncio.gather(
                list_all(self.api, paths.GPU_NODES, GPUNode, FROM_CACHE),
                # In pages, since all of a large cluster's pods would not come in time.
                list_all(self.api, paths.PODS, Pod, {"fieldSelector": paths.UNFINISHED}),
                self.claims(),
                list_if_allowed(self.api, paths.NODES, Node, FROM_CACHE),
            )
            return state_of(pods, listed or (), gpu_nodes, claims, own_namespace=self.home), pods
        except ApiError as error:
            if error.status == 403:
                raise NotAllowed(cause) from None
            if error.status == 404:
                raise Failure("gpuslice is not installed in this cluster") from None
            raise

    async def claims(self, namespace: str = "") -> list[ResourceClaim]:
        # Kubernetes has them from 1.34 on.
        with ignoring(404):
            return await list_all(self.api, paths.within(namespace, paths.CLAIMS), ResourceClaim)
        return []

    async def readings(self, nodes: Sequence[NodeView]) -> Readings:
        """Call nodes() first. Of more than relay.MOST_AGENTS nodes, none is read."""
        agents = {each.name: each.agent for each in nodes if each.agent}
        if not agents or len(agents) > relay.MOST_AGENTS:
            return {}
        if not self._has_answered:
            return await relay.readings(self.api, agents, await self._key.issue(passes.USAGE))
        found: Readings = {}

        async def ask(some: list[str]) -> None:
            with contextlib.suppress(ApiError):
                found.update(await self.ask("/usage", Readings, {"nodes": ",".join(some)}))

        # A request's first line has a limit, and a node's name can be long.
        await asyncio.gather(*(ask(list(agents)[at : at + 25]) for at in range(0, len(agents), 25)))
        return found


def remark_on_use(nodes: Sequence[NodeView], readings: Readings) -> str:
    """Returns why some use is not shown."""
    if len(nodes) > relay.MOST_AGENTS and not readings:
        return f"Use is read for at most {relay.MOST_AGENTS} nodes. Ask for fewer to see it."
    silent = sum(each.name not in readings for each in nodes if each.gpus)
    return (
        f"Use is unknown on {silent} of {len(nodes)} nodes, whose agents were not reached."
        if silent
        else ""
    )


async def conventions_of(api: Api) -> Conventions:
    """Returns the extender's settings that decide what it reads, if the user may see them."""
    with contextlib.suppress(ApiError, msgspec.DecodeError):
        annotations = (await api.get(paths.WEBHOOKS, Object)).metadata.annotations
        aliases = annotations.get(names.RESOURCE_ALIASES, "{}")
        return Conventions(
            taken_over_schedulers=annotations.get(names.TAKEN_OVER_SCHEDULERS, "").split(","),
            aliases=msgspec.json.decode(aliases, type=dict[str, str]),
        )
    return NO_CONVENTIONS


async def home_namespace(api: Api) -> str:
    """Returns the extender's namespace."""
    if not (webhooks := await api.find(paths.WEBHOOKS, dict[str, Any])):
        raise Failure("gpuslice is not installed in this cluster")
    return home_in(webhooks)


async def find_pod(api: Api, typed: str, namespace: str) -> PodDetails:
    """Finds the pod that a user has named."""
    first, slash, name = typed.strip().rpartition("/")
    namespace = first if slash and first not in ("pod", "pods", "po") else namespace
    found = None
    if name and namespace:
        # The right to list pods is enough.
        with ignoring(403):
            found = list(filter(None, [await api.find(paths.pod(namespace, name), PodDetails)]))
    if found is None:
        path = paths.within(namespace, paths.PODS)
        found = await list_all(api, path, PodDetails, {"fieldSelector": f"metadata.name={name}"})
    if len(found) > 1:
        raise Failure(
            f"there are {', '.join(each.full_name for each in found[:8])}; choose with -n"
        )
    if not found:
        raise Failure(
            f"there is no pod {name!r}" + (f" in the namespace {namespace}" if namespace else "")
        )
    return found[0]
