"""An API server in which every call waits until a test decides its fate."""

import asyncio
from dataclasses import dataclass, field

import msgspec

from gpuslice.kube.client import ApiError
from gpuslice.objects.pod import Pod


def decode(content):
    return msgspec.json.decode(msgspec.json.encode(content), type=Pod)


@dataclass(eq=False)
class Call:
    """Taking effect and being answered are separate steps, in either order."""

    effect: object
    reply: asyncio.Future = field(default_factory=asyncio.Future)
    outcome: object = None
    has_run: bool = False

    def run(self):
        self.has_run = True
        try:
            self.outcome = self.effect()
        except ApiError as error:
            self.outcome = error

    def answer(self, outcome):
        if self.reply.done():
            return
        if isinstance(outcome, ApiError):
            self.reply.set_exception(outcome)
        else:
            self.reply.set_result(outcome)


class ScriptedApi:
    def __init__(self):
        self.pods = {}
        self.calls = []
        # What a watch has yet to deliver: (deleted, pod).
        self.events = []
        self.version = 0

    def store(self, pod):
        self.version += 1
        pod["metadata"]["resourceVersion"] = str(self.version)
        self.pods[pod["metadata"]["name"]] = pod
        self.events.append((decode(pod).finished, decode(pod)))

    def delete(self, name):
        self.events.append((True, decode(self.pods.pop(name))))

    def unfinished(self):
        return [pod for pod in map(decode, self.pods.values()) if not pod.finished]

    async def find(self, path, kind):
        name = path.split("/")[-1]
        return await self._queue(lambda: decode(self.pods[name]) if name in self.pods else None)

    async def patch(self, path, change):
        def effect():
            pod = self._target(path, change)
            if change["metadata"].get("resourceVersion") not in (
                None,
                pod["metadata"]["resourceVersion"],
            ):
                raise ApiError(409, "conflict")
            pod["metadata"]["annotations"] |= change["metadata"]["annotations"]
            self.store(pod)
            return msgspec.json.encode(pod)

        return await self._queue(effect)

    async def call(self, method, path, binding):
        def effect():
            pod = self._target(path, binding)
            version = binding["metadata"].get("resourceVersion")
            if pod["spec"].get("nodeName") or version not in (
                None,
                pod["metadata"]["resourceVersion"],
            ):
                raise ApiError(409, "conflict")
            if "dryRun" in path:
                return
            pod["spec"]["nodeName"] = binding["target"]["name"]
            pod["metadata"]["annotations"] |= binding["metadata"]["annotations"]
            self.store(pod)

        return await self._queue(effect)

    def _target(self, path, body):
        pod = self.pods.get(path.split("/")[-2])
        if not pod:
            raise ApiError(404, "not found")
        if body["metadata"].get("uid") not in (None, pod["metadata"]["uid"]):
            raise ApiError(409, "another pod of that name")
        return pod

    def _queue(self, effect):
        self.calls.append(Call(effect))
        return self.calls[-1].reply
