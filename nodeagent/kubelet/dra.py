"""The DRA driver's side of the kubelet's API."""

import asyncio
import logging
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Protocol

import grpc

from gpuslice.objects import names
from gpuslice.runtime.errors import Failure
from nodeagent.core.startcheck import Refusal
from nodeagent.kubelet.proto import dra_pb2 as api
from nodeagent.kubelet.proto import registration_pb2 as registration

log = logging.getLogger(__name__)


class PreparedDevice(NamedTuple):
    request: str
    device: str
    cdi_name: str


class ClaimBackend(Protocol):
    async def prepare(self, namespace: str, name: str, uid: str) -> list[PreparedDevice]:
        """Raises Refusal or Failure to keep the claim's pods from starting."""

    def unprepare(self, uid: str) -> None: ...


class DraPlugin:
    """The kubelet watches the folder, and calls whatever socket appears there."""

    def __init__(
        self, folder: Path, node: str, backend: ClaimBackend, driver: str = names.DRIVER
    ) -> None:
        self._driver = driver
        self.on_change: Callable[[], None] = lambda: None
        self._folder = folder
        self._node = node
        self._backend = backend
        self.problem = "the kubelet has not taken the DRA driver yet (setting pluginRegistryDir)"

    async def run(self) -> NoReturn:
        while True:
            server = grpc.aio.server(handlers=self._handlers())
            # The kubelet backs off for up to 2 minutes from a name whose socket it found dead.
            socket = self._folder / f"{self._driver}-{secrets.token_hex(4)}.sock"
            try:
                for dead in self._folder.glob(f"{self._driver}-*.sock"):
                    dead.unlink(missing_ok=True)
                server.add_insecure_port(f"unix:{socket}")
                await server.start()
                while socket.exists():
                    await asyncio.sleep(1)
            except (OSError, RuntimeError):
                self.problem = f"cannot listen in {self._folder} (setting pluginRegistryDir)"
            finally:
                await server.stop(None)
            await asyncio.sleep(1)

    def _handlers(self) -> list[grpc.GenericRpcHandler]:
        unary = grpc.unary_unary_rpc_method_handler
        services: dict[str, dict[str, Any]] = {
            "pluginregistration.Registration": {
                "GetInfo": unary(self._info),
                "NotifyRegistrationStatus": unary(self._hear, registration.Outcome.FromString),
            },
            "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin": {
                "NodePrepareResources": unary(self._prepare, api.Claims.FromString),
                "NodeUnprepareResources": unary(self._unprepare, api.Claims.FromString),
            },
        }
        return [grpc.method_handlers_generic_handler(*each) for each in services.items()]

    async def _info(self, *_: object) -> bytes:
        return registration.PluginInfo(
            type="DRAPlugin", name=self._driver, supported_versions=["v1.DRAPlugin"]
        ).SerializeToString()

    async def _hear(self, outcome: registration.Outcome, _: object) -> bytes:
        refusal = f"the kubelet refuses the DRA driver, which needs 1.34: {outcome.error}"
        self.problem = "" if outcome.registered else refusal
        level = logging.WARNING if self.problem else logging.INFO
        log.log(level, "%s: %s", self._driver, self.problem or "registered")
        self.on_change()
        return b""

    async def _prepare(self, request: api.Claims, _: object) -> bytes:
        reply = api.PrepareReply()
        for claim in request.claims:
            answer = reply.claims[claim.uid]
            try:
                for each in await self._backend.prepare(claim.namespace, claim.name, claim.uid):
                    answer.devices.add(
                        request_names=[each.request],
                        pool_name=self._node,
                        device_name=each.device,
                        cdi_device_ids=[each.cdi_name],
                    )
            except (Refusal, Failure) as cause:
                answer.error = f"gpuslice: {cause}"
        return reply.SerializeToString()

    async def _unprepare(self, request: api.Claims, _: object) -> bytes:
        reply = api.UnprepareReply()
        for claim in request.claims:
            answer = reply.claims[claim.uid]
            try:
                self._backend.unprepare(claim.uid)
            except Failure as cause:
                answer.error = f"gpuslice: {cause}"
        return reply.SerializeToString()
