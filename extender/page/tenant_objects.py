"""The objects that the commands need, for someone who may list only a namespace's pods."""

import re
from collections.abc import Generator, Iterable
from typing import Any

import msgspec
from aiohttp import web

from extender.execution.pacing import result_in_slices
from gpuslice.access.passes import NODE_PATH, namespace_in
from gpuslice.kube.client import Api, ApiError
from gpuslice.objects import names
from gpuslice.objects.decoding import decode
from gpuslice.objects.pod import Fields, Metadata
from gpuslice.objects.resources import CPU
from gpuslice.scheduling.state.node_facts import NodeFacts

_EMPTY = msgspec.Raw(b"{}")


class _Object(Fields):
    metadata: Metadata = msgspec.field(default_factory=Metadata)
    spec: msgspec.Raw = _EMPTY
    status: msgspec.Raw = _EMPTY


class _List(Fields):
    items: list[_Object] = []


class TenantObjects:
    def __init__(self, api: Api, facts: NodeFacts) -> None:
        self._api, self._facts = api, facts

    async def read(self, path: str, namespace: str) -> object:
        """Returns what the API server has at that path, or None. No namespace stands for all."""
        if of_nodes := re.fullmatch(NODE_PATH, path):
            if of_nodes["name"]:
                return self._node(of_nodes["name"])
            return _as_list(await result_in_slices(self._nodes()))
        if not (owner := namespace_in(path)) or namespace not in ("", owner):
            raise web.HTTPForbidden(text="your pass is not for that\n")
        try:
            reply = await self._api.call("GET", path)
        except ApiError as error:
            if error.status == 404:
                return None
            raise web.HTTPBadGateway(text=f"{error}\n") from None
        if path.rpartition("/")[0].endswith(f"/namespaces/{owner}"):
            return _as_list(map(_bare, decode(reply, _List).items))
        return _bare(decode(reply, _Object))

    def _nodes(self) -> Generator[None, None, list[msgspec.Raw]]:
        nodes = []
        for name in list(self._facts.limits):
            if node := self._node(name):
                nodes.append(msgspec.Raw(msgspec.json.encode(node)))
            yield
        return nodes

    def _node(self, name: str) -> dict[str, Any] | None:
        """Returns only what the scheduler's filters read."""
        if not (limits := self._facts.limits.get(name)):
            return None
        allocatable = {
            resource: f"{amount}m" if resource == CPU else str(amount)
            for resource, amount in limits.allocatable.items()
        }
        return {
            "metadata": {"name": name, "labels": self._facts.labels[name]},
            "spec": {"taints": limits.taints},
            "status": {"allocatable": allocatable},
        }


def _as_list(items: Iterable[object]) -> object:
    return {"metadata": {"resourceVersion": ""}, "items": list(items)}


def _bare(stored: _Object) -> _Object:
    about = stored.metadata
    about.annotations = {k: v for k, v in about.annotations.items() if k.startswith(names.PREFIX)}
    return stored
