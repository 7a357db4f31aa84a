"""The device plugin's side of the kubelet's API."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Callable, Collection
from pathlib import Path
from typing import Any, NoReturn, Protocol

import grpc

from gpuslice.objects import names
from gpuslice.runtime.errors import Failure
from gpuslice.runtime.program import wait_at_most
from nodeagent.core.startcheck import Refusal
from nodeagent.kubelet.calls import call
from nodeagent.kubelet.proto import deviceplugin_pb2 as api

log = logging.getLogger(__name__)

# Each registration puts a random word before the suffix.
SOCKET = "gpuslice.sock"
UNREGISTERED = "the device plugin has not registered yet"
_OPTIONS = api.Options(pre_start_required=True)
# A kubelet that restarts fails, for good, the pods that it admits before we are back.
_HURRIED_PAUSE_SECONDS = 0.02
_HURRY_SECONDS = 60
# A kubelet that has taken the registration calls ListAndWatch at once.
_LISTING_SECONDS = 5


class PluginBackend(Protocol):
    def allocate(self) -> tuple[list[str], dict[str, str]]:
        """Returns the CDI devices and the variables for one more container."""

    async def prepare(self, slots: Collection[str]) -> None:
        """Raises Refusal or Failure to keep the holder of these slots from starting."""


def sockets_in(folder: Path, socket: str = SOCKET) -> list[Path]:
    return list(folder.glob(socket.replace(".", "-*.")))


class DevicePlugin:
    def __init__(self, folder: Path, backend: PluginBackend, resource: str = names.SLOT) -> None:
        self._folder = folder
        self._resource = resource
        self._socket = (
            SOCKET if resource == names.SLOT else f"{resource.partition('.')[0]}-{SOCKET}"
        )
        self._backend = backend
        self._slots: frozenset[str] = frozenset()
        self._slots_changed = asyncio.Event()
        self._hung_up = asyncio.Event()
        self._is_listed = False
        self.problem = UNREGISTERED
        self.on_change: Callable[[], None] = lambda: None

    def advertise(self, slots: frozenset[str]) -> None:
        if slots != self._slots:
            self._slots = slots
            self._slots_changed.set()
            self._slots_changed = asyncio.Event()

    async def run(self) -> NoReturn:
        hurry_until = 0.0
        while True:
            try:
                await self._serve_one_kubelet()
                self._set_problem("the kubelet has closed its connection")
                hurry_until = time.monotonic() + _HURRY_SECONDS
            except Failure as error:
                self._set_problem(f"{error} (setting devicePluginDir)")
            await asyncio.sleep(_HURRIED_PAUSE_SECONDS if time.monotonic() < hurry_until else 1)

    def _set_problem(self, problem: str) -> None:
        if problem != self.problem:
            log.log(logging.WARNING if problem else logging.INFO, problem or "registered")
            self.problem = problem
            self.on_change()

    async def _serve_one_kubelet(self) -> None:
        kubelet = self._folder / "kubelet.sock"
        # A kubelet ignores or refuses a path that it still tracks.
        ours = self._folder / self._socket.replace(".", f"-{secrets.token_hex(4)}.")
        try:
            _, probe = await asyncio.open_unix_connection(str(kubelet))
            probe.close()
            for earlier in (self._folder / self._socket, *sockets_in(self._folder, self._socket)):
                earlier.unlink(missing_ok=True)
            server = grpc.aio.server(handlers=[self._handler()])
            server.add_insecure_port(f"unix:{ours}")
        except (OSError, RuntimeError) as error:
            raise Failure(f"cannot reach the kubelet in {self._folder}: {error}") from None
        self._hung_up, self._is_listed = asyncio.Event(), False
        await server.start()
        try:
            request = api.RegisterRequest(
                version="v1beta1",
                endpoint=ours.name,
                resource_name=self._resource,
                options=_OPTIONS,
            )
            await call(kubelet, "/v1beta1.Registration/Register", request)
            deadline = time.monotonic() + _LISTING_SECONDS
            # A kubelet that starts removes every plugin's socket.
            while ours.exists() and not self._hung_up.is_set():
                if not self._is_listed and time.monotonic() > deadline:
                    raise Failure("the kubelet took the registration, and has not asked for slots")
                await wait_at_most(1, self._hung_up)
        finally:
            await server.stop(None)

    def _handler(self) -> grpc.GenericRpcHandler:
        unary = grpc.unary_unary_rpc_method_handler
        methods: dict[str, Any] = {
            "GetDevicePluginOptions": unary(self._options),
            "ListAndWatch": grpc.unary_stream_rpc_method_handler(self._list_and_watch),
            "Allocate": unary(self._allocate, api.AllocateRequest.FromString),
            "PreStartContainer": unary(self._pre_start, api.SlotIds.FromString),
        }
        return grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", methods)

    async def _options(self, *_: object) -> bytes:
        return _OPTIONS.SerializeToString()

    async def _list_and_watch(self, *_: object) -> AsyncIterator[bytes]:
        hung_up, self._is_listed = self._hung_up, True
        self._set_problem("")
        listed: dict[str, str] = {}
        try:
            while True:
                changed = self._slots_changed
                # Kubelet 1.34 crashes if a slot leaves the list while it hands that one out.
                listed = dict.fromkeys(listed, "Unhealthy") | dict.fromkeys(self._slots, "Healthy")
                slots = [api.Slot(id=slot, health=health) for slot, health in listed.items()]
                yield api.Slots(slots=slots).SerializeToString()
                await changed.wait()
        finally:
            hung_up.set()

    async def _allocate(self, request: api.AllocateRequest, _: object) -> bytes:
        """Never fails, since that would fail the pod for good."""
        response = api.AllocateResponse()
        for _ in request.containers:
            devices, variables = self._backend.allocate()
            cdi_devices = [api.CdiDevice(name=name) for name in devices]
            response.containers.add(envs=variables, cdi_devices=cdi_devices)
        return response.SerializeToString()

    async def _pre_start(self, request: api.SlotIds, context: Any) -> bytes:
        try:
            await self._backend.prepare(request.ids)
        except (Refusal, Failure) as cause:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"gpuslice: {cause}")
        return api.Empty().SerializeToString()
