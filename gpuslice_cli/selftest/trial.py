"""Runs two pods on one GPU, and removes them again."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable

import msgspec

from gpuslice.allocations.overview import NodeView
from gpuslice.gpus.selftest_check import Check, Outcome
from gpuslice.kube import paths
from gpuslice.kube.client import ApiError
from gpuslice.kube.watch import list_all
from gpuslice.objects import names
from gpuslice.objects.pod import Object
from gpuslice.objects.pod_details import PodDetails
from gpuslice.runtime.errors import Failure
from gpuslice_cli.doctor.objects import Pod
from gpuslice_cli.fleet.source import Source
from gpuslice_cli.selftest import manifests
from gpuslice_cli.selftest.checks import Observed, Report, judge
from gpuslice_cli.selftest.choice import Choice
from gpuslice_cli.selftest.manifests import Json, Options

_POLL_SECONDS = 0.5
_ENDED = ("Succeeded", "Failed")
_OTHER_NAMESPACE = (
    "Name a namespace with -n in which you may create these pods. For AMD it must allow hostPath "
    "volumes, unless you pass --image."
)
_UNREACHED = Check(
    "measurement",
    "skipped",
    "the node's agent could not be asked",
    "Run gpuslice doctor, and let the API server and the extender reach the agent's port.",
)


class _Event(Object):
    message: str = ""


class _Stopped(Exception):
    def __init__(self, outcome: Outcome, detail: str, remedy: str) -> None:
        self.check = Check("start", outcome, detail, remedy)


class Trial:
    def __init__(self, source: Source, node: NodeView, choice: Choice, options: Options) -> None:
        self._source, self._api = source, source.api
        self._node, self._choice, self._options = node, choice, options
        self._name = names.SELFTEST + secrets.token_hex(4)
        self._collection = paths.namespaced(options.namespace, "pods")
        self._pod_names: list[str] = []
        self._pods: list[PodDetails] = []
        self._used: dict[str, int | None] | None = None

    async def run(self) -> list[Check]:
        try:
            async with contextlib.AsyncExitStack() as stack:
                await self._create(stack)
                await self._await_start()
                await self._measure()
                reports = await self._stop()
        except _Stopped as stopped:
            return [stopped.check]
        used = map((self._used or {}).get, self._pod_names)
        checks = judge(list(map(Observed, self._choice.shares, reports, used)))
        if self._used is None:
            checks = [_UNREACHED if each.check == _UNREACHED.check else each for each in checks]
        return [*checks, *self._choice.skipped]

    async def _create(self, stack: contextlib.AsyncExitStack) -> None:
        name, gpu, options = self._name, self._choice.gpu, self._options
        image = options.image or await self._agent_image()
        pods = [
            manifests.pod(name, self._node.name, gpu, share, image, options)
            for share in self._choice.shares
        ]
        self._pod_names = [each["metadata"]["name"] for each in pods]
        try:
            if self._node.mode == "dra":
                claims = paths.namespaced(options.namespace, "resourceclaims", paths.DRA)
                await stack.enter_async_context(self._created(claims, manifests.claim(name, gpu)))
                pods = [manifests.on_claim(name, each) for each in pods]
            # A pod keeps its priority, so the class is needed only for a moment.
            async with self._created(paths.PRIORITY_CLASSES, manifests.priority_class(name)):
                for each in pods:
                    await stack.enter_async_context(self._created(self._collection, each))
        except ApiError as error:
            if not error.refused:
                raise
            raise _Stopped("skipped", str(error), _OTHER_NAMESPACE) from None

    @contextlib.asynccontextmanager
    async def _created(self, collection: str, body: Json) -> AsyncIterator[None]:
        path, is_refused = paths.named(collection, body["metadata"]["name"]), False

        async def is_created() -> bool:
            try:
                await self._api.call("POST", collection, body)
            except ApiError as error:
                # Admission reads the classes from a cache.
                if "no PriorityClass" not in str(error):
                    raise
                return False
            return True

        async def is_gone() -> bool:
            return not await self._api.find(path, Object)

        try:
            try:
                if not await self._until(is_created):
                    raise Failure("the API server does not find the test's PriorityClass")
            except ApiError as error:
                is_refused = error.refused
                raise
            yield
        finally:
            if not is_refused and not await is_gone():
                await self._api.call("DELETE", path)
                await self._until(is_gone)

    async def _agent_image(self) -> str:
        namespace, is_pod, rest = self._node.agent.partition("/pods/")
        path = paths.pod(namespace, rest.partition(":")[0])
        if not is_pod or not (agent := await self._api.find(path, Pod)):
            detail = "the node's agent is not a pod, so its image is unknown"
            raise _Stopped("skipped", detail, "Pass --image with any image that has python3.")
        return agent.spec.containers[0].image

    async def _until(self, is_so: Callable[[], Awaitable[bool]]) -> bool:
        deadline = time.monotonic() + self._options.timeout
        while not (has_come := await is_so()) and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
        return has_come

    async def _phases(self) -> list[str]:
        self._pods = []
        for name in self._pod_names:
            pod = await self._api.find(paths.named(self._collection, name), PodDetails)
            if not pod or pod.metadata.deletion_timestamp:
                remedy = "Another pod may have needed the room. Run it again."
                raise _Stopped("skipped", "a pod was preempted, evicted or deleted", remedy)
            self._pods.append(pod)
        return [pod.status.phase for pod in self._pods]

    async def _await_start(self) -> None:
        async def have_started() -> bool:
            return "Pending" not in await self._phases()

        if await self._until(have_started):
            return
        pod = next(each for each in self._pods if each.status.phase == "Pending")
        if pod.refusal:
            raise _Stopped("skipped", f"no room for a pod: {pod.refusal}", "Run it again later.")
        cause = (
            await self._last_warning(pod)
            or f"it has no {'container' if pod.spec.node_name else 'node'}"
        )
        remedy = "Run gpuslice doctor. If a large image is being pulled, raise --timeout."
        raise _Stopped("failed", f"a pod did not start: {cause}", remedy)

    async def _last_warning(self, pod: PodDetails) -> str:
        if said := "".join(each.get("message", "") for each in pod.waiting_containers.values()):
            return said
        query = {"fieldSelector": f"involvedObject.uid={pod.metadata.uid},type=Warning"}
        events = paths.namespaced(self._options.namespace, "events")
        return "".join(
            each.message for each in (await list_all(self._api, events, _Event, query))[-1:]
        )

    async def _measure(self) -> None:
        async def one_has_ended() -> bool:
            return any(phase in _ENDED for phase in await self._phases())

        async def are_measured() -> bool:
            await self._read_use()
            # With no answer at all, waiting would not help.
            used = self._used
            return await one_has_ended() or used is None or all(map(used.get, self._pod_names))

        await self._until(are_measured)
        if not await one_has_ended():
            await asyncio.sleep(self._options.seconds)
            await self._read_use()

    async def _read_use(self) -> None:
        reading = (await self._source.readings([self._node])).get(self._node.name)
        if reading is not None:
            on_gpu = reading.get(self._choice.gpu.id)
            self._used = {
                each.pod: each.used_mib
                for each in (on_gpu.containers if on_gpu else ())
                if each.namespace == self._options.namespace
            }

    async def _stop(self) -> list[Report]:
        async def have_ended() -> bool:
            return all(phase in _ENDED for phase in await self._phases())

        await self._phases()
        for name in self._pod_names:
            order = {"metadata": {"annotations": {manifests.STOP: "now"}}}
            await self._api.patch(paths.named(self._collection, name), order)
        if not await self._until(have_ended):
            remedy = "A call to the driver may hang. Read the node's kernel log."
            raise _Stopped("failed", "a pod did not end when it was told to", remedy)
        return list(map(_report_of, self._pods))


def _report_of(pod: PodDetails) -> Report:
    states = [
        each.state.get("terminated", {})
        for each in pod.status.container_statuses
        if each.name == "probe"
    ]
    ending = states[0] if states else {}
    try:
        return msgspec.json.decode(ending.get("message", ""), type=Report)
    except msgspec.DecodeError:
        how = f"{ending.get('reason', 'refused by the kubelet')}, status {ending.get('exitCode')}"
        return Report(error=f"it ended ({how}) {ending.get('message', '')[-500:]}".strip())
