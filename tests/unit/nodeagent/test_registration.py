"""The device plugin against a scripted kubelet, for what a real one cannot be made to do."""

import asyncio
import contextlib
import tempfile
from pathlib import Path

import grpc
import pytest

from gpuslice.runtime.program import running
from nodeagent.kubelet import plugin
from nodeagent.kubelet.calls import call
from nodeagent.kubelet.proto import deviceplugin_pb2 as api
from nodeagent.loops.registration import Registration
from tests.cluster.environment import in_a_task_of_its_own
from tests.waiting import eventually

SERVICE = "/v1beta1.DevicePlugin"


class Kubelet:
    """It takes every registration, and calls the plugin only when the test says so."""

    def __init__(self, folder, stack):
        self.folder, self._stack, self.endpoints = folder, stack, []

    async def start(self):
        async def register(request, _):
            self.endpoints.append(request.endpoint)
            return b""

        method = grpc.unary_unary_rpc_method_handler(register, api.RegisterRequest.FromString)
        handler = grpc.method_handlers_generic_handler("v1beta1.Registration", {"Register": method})
        server = grpc.aio.server(handlers=[handler])
        server.add_insecure_port(f"unix:{self.folder}/kubelet.sock")
        await server.start()
        self._stack.push_async_callback(server.stop, None)
        return self

    async def watch(self):
        await eventually(lambda: self.endpoints)
        channel = grpc.aio.insecure_channel(f"unix:{self.folder / self.endpoints[-1]}")
        self._stack.push_async_callback(channel.close)
        return channel.unary_stream(f"{SERVICE}/ListAndWatch", None, api.Slots.FromString)(b"")

    def call(self, method, request):
        return call(self.folder / self.endpoints[-1], f"{SERVICE}/{method}", request)


class Backend:
    def __init__(self, name):
        self.name, self.prepared, self.may_finish = name, [], asyncio.Event()
        self.may_finish.set()

    def allocate(self):
        return [self.name], {}

    async def prepare(self, slots):
        self.prepared += slots
        await self.may_finish.wait()


@pytest.fixture
async def stack():
    async with contextlib.AsyncExitStack() as opened:
        yield opened


async def new_kubelet(stack):
    # pytest's own folders are too long for a socket's path.
    return await Kubelet(Path(stack.enter_context(tempfile.TemporaryDirectory())), stack).start()


@pytest.fixture
async def kubelet(stack):
    return await new_kubelet(stack)


@pytest.fixture
async def registration(stack, kubelet):
    started = Registration()
    started.advertise(frozenset({"slot-0"}))
    await stack.enter_async_context(in_a_task_of_its_own(running(started.run())))
    return started


async def test_it_is_ready_only_while_the_kubelet_watches(kubelet, registration, monkeypatch):
    (kubelet.folder / "gpuslice.sock").touch()
    (kubelet.folder / "other.sock").touch()
    with monkeypatch.context() as patch:
        patch.setattr(plugin, "_LISTING_SECONDS", 0)
        registration.attach(kubelet.folder, Backend("only"))
        problems = set()
        await eventually(lambda: problems.add(registration.problem) or kubelet.endpoints)
        await eventually(lambda: problems.add(registration.problem) or "not asked" in str(problems))
    assert "" not in problems

    await eventually(lambda: len(kubelet.endpoints) == 2)
    assert registration.problem
    stream = await kubelet.watch()
    assert [slot.id for slot in (await stream.read()).slots] == ["slot-0"]
    assert registration.problem == ""

    stream.cancel()
    await eventually(lambda: len(kubelet.endpoints) == 3)
    assert registration.problem
    assert len(set(kubelet.endpoints)) == 3
    left = {file.name for file in kubelet.folder.iterdir()}
    assert left == {"kubelet.sock", "other.sock", kubelet.endpoints[-1]}


async def test_calls_during_a_change_of_settings(kubelet, registration):
    old, new = Backend("old"), Backend("new")
    registration.attach(kubelet.folder, old)
    stream = await kubelet.watch()
    await stream.read()
    old.may_finish.clear()
    under_way = asyncio.ensure_future(kubelet.call("PreStartContainer", api.SlotIds(ids=["a"])))
    await eventually(lambda: old.prepared)

    detaching = asyncio.ensure_future(registration.detach())
    later = asyncio.ensure_future(kubelet.call("PreStartContainer", api.SlotIds(ids=["b"])))
    answer = await kubelet.call("Allocate", api.AllocateRequest(containers=[api.SlotIds()]))
    assert api.AllocateResponse.FromString(answer).containers[0].cdi_devices[0].name == "old"
    assert not detaching.done()
    old.may_finish.set()
    await asyncio.gather(under_way, detaching)
    assert not later.done()

    registration.attach(kubelet.folder, new)
    await later
    assert (old.prepared, new.prepared) == (["a"], ["b"])
    registration.advertise(frozenset())
    assert [slot.health for slot in (await stream.read()).slots] == ["Unhealthy"]
    assert (len(kubelet.endpoints), registration.problem) == (1, "")


async def test_it_moves_to_another_folder(stack, kubelet, registration):
    registration.attach(kubelet.folder, Backend("old"))
    await (await kubelet.watch()).read()
    other = await new_kubelet(stack)
    await registration.detach()
    registration.attach(other.folder, Backend("new"))
    assert registration.problem
    assert len((await (await other.watch()).read()).slots) == 1
    await eventually(lambda: not plugin.sockets_in(kubelet.folder))


async def test_no_slot_leaves_the_list_since_the_kubelet_may_be_handing_it_out(
    kubelet, registration
):
    registration.attach(kubelet.folder, Backend("only"))
    stream = await kubelet.watch()
    await stream.read()
    for offered, withdrawn in (("slot-1", "slot-0"), ("slot-0", "slot-1")):
        registration.advertise(frozenset({offered}))
        listed = {slot.id: slot.health for slot in (await stream.read()).slots}
        assert listed == {offered: "Healthy", withdrawn: "Unhealthy"}
