"""The idle clock, and the warning and eviction that follow from it."""

import random
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
from prometheus_client import CollectorRegistry

from gpuslice.gpus.request import RequestError
from gpuslice.kube.client import ApiError
from gpuslice.kube.events import Events
from gpuslice.objects import names
from gpuslice.objects.pod import Metadata, Object, Pod
from gpuslice.requests.idle_timeout import stated_timeout
from gpuslice.requests.parsing import read_request
from nodeagent.core.device import Gauges, Process
from nodeagent.core.idle_clock import STARTUP_SECONDS, Activity, activity_of, notice_seconds
from nodeagent.core.usage import NO_POD, Owner, Usage, attribute
from nodeagent.host.state_files import IdleFile
from nodeagent.loops.idle import evictor, timers
from nodeagent.metrics import IdleCounters
from tests.builders import pod
from tests.seeds import seeds
from tests.unit.nodeagent.shares import GPU, share

STALE = 3


class Node:
    """One pod, with the agent's real loops, a clock that the test moves, and an API server."""

    def __init__(self, monkeypatch, folder, **asks):
        self.pod, self.namespace, self.wanted = pod(**asks), Metadata(name="test"), set()
        self.file = IdleFile(folder / "idle.json")
        self.now, self.warnings, self.evictions, self.failing = 0, [], [], {}
        for module in (evictor, timers):
            monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: self.now))
        self.cause = "no"
        self.restart()

    def restart(self):
        watches = SimpleNamespace(wanted=set(), get=lambda _: self.namespace)
        watches.want = lambda wanted: setattr(self, "wanted", wanted)
        self.timers = timers.IdleTimers(watches, STALE)
        self.timers.keep_in(self.file)
        counters = IdleCounters(CollectorRegistry())
        self.evictor = evictor.IdleEvictor(self, Events(self, "test"), self.timers, counters)

    async def get(self, path, kind):
        return Object(metadata=self.namespace)

    async def call(self, method, path, body, query=None):
        if status := self.failing.get(kind := path.rpartition("/")[2]):
            raise ApiError(status, self.cause)
        (self.warnings if kind == "events" else self.evictions).append(self.now)
        self.sent = body

    async def read(self, is_busy, times=1, has_started=True):
        for _ in range(times):
            self.now += 1
            activity = Activity(self.pod, is_busy, self.now, has_started)
            self.timers.observe([activity], {self.pod.metadata.uid})
            await self.evictor.act()

    @property
    def seconds(self):
        return self.timers.idleness_of(self.pod.metadata).seconds

    @property
    def fate(self):
        return self.timers.idleness_of(self.pod.metadata).fate


@pytest.fixture
def node(monkeypatch, tmp_path):
    return lambda **asks: Node(monkeypatch, tmp_path, **asks)


@pytest.mark.parametrize(
    ("annotation", "label", "seconds", "is_unclear"),
    [
        (" 2 Hours ", "", 7200, False),
        ("2h", "90m", 5400, False),
        ("", "", None, False),
        ("never", "5s", 5, True),
        *((text, "", None, True) for text in ("0", "0s", "30", "-1h", "false", "9" * 400 + "h")),
    ],
)
def test_what_is_stated(annotation, label, seconds, is_unclear):
    about = Metadata(
        annotations={names.IDLE_TIMEOUT: annotation}, labels={names.IDLE_TIMEOUT: label}
    )
    stated = stated_timeout(about)
    assert (stated.seconds, 'for example, "2h"' in stated.fault) == (seconds, is_unclear)


def test_an_unclear_label_refuses_a_new_pod_but_leaves_a_bound_pod_s_request_readable():
    labelled = pod(gpumem=4000)
    labelled.metadata.labels[names.IDLE_TIMEOUT] = "soon"
    with pytest.raises(RequestError, match="2h"):
        read_request(labelled)
    labelled.spec.node_name = "a"
    assert read_request(labelled).containers[0].memory.mib == 4000


@pytest.mark.parametrize(
    ("loads", "of_gpu", "busy"),
    [
        ({"a": 0.01, "b": 0}, 0.01, {"a": True, "b": False}),
        ({"a": 0}, 0, {"a": False, "b": False}),
        ({"a": None}, 0, {"b": False}),
        ({"outside": 0.5, "a": 0}, 0.5, {"a": False, "b": False}),
        ({"unknown": None, "a": 0}, 0, {}),
        # Use that could be anyone's.
        ({"unknown": 0.5, "a": 0}, 0.5, {"a": True, "b": True}),
        ({"a": 0}, 0.2, {"a": True, "b": True}),
        ({}, 0.2, {"a": True, "b": True}),
    ],
)
def test_which_pods_are_busy(loads, of_gpu, busy):
    # The pod's status names none of these containers yet.
    owners = [{"outside": NO_POD, "unknown": None}.get(uid, Owner(uid, "new")) for uid in loads]
    processes = {pid: Process(1, load) for pid, load in enumerate(loads.values())}
    gauges = Gauges(load=of_gpu, processes=processes)
    usage = attribute(GPU, gauges, [share("a"), share("b")], owners.__getitem__, 0)
    assert (usage.busy, usage.forgotten().busy) == (busy, {})


@pytest.mark.parametrize(
    ("second", "is_busy"), [(True, True), (False, False), (None, None), ("gone", None)]
)
def test_a_pod_is_idle_only_if_it_is_on_all_of_its_gpus(second, is_busy):
    own = pod()
    usages = {
        gpu: Usage(GPU, 1, [], 0, 0, {} if state is None else {own.metadata.uid: state})
        for gpu, state in {"first": False, "second": second}.items()
        if state != "gone"
    }
    assert activity_of(own, ("first", "second"), usages, has_started=True).is_busy is is_busy


async def test_a_warning_comes_first_and_the_eviction_ends_a_long_grace_period(node):
    node = node(idle_timeout="10s", spec={"terminationGracePeriodSeconds": 10**9})
    await node.read(False, 30)
    assert (node.warnings, node.evictions) == ([6], [11])
    assert node.sent["deleteOptions"]["gracePeriodSeconds"] == 600


async def test_with_no_timeout_nothing_is_written_and_one_that_is_added_gives_full_notice(node):
    node = node()
    await node.read(True, 3)
    assert node.wanted == set()
    await node.read(False, 97)
    assert (node.warnings, node.file.path.exists(), node.wanted) == ([], False, {"test"})
    node.namespace.labels = {names.IDLE_TIMEOUT: "10s"}
    await node.read(False, 10)
    assert (node.warnings, node.evictions) == ([101], [106])


async def test_editing_its_own_timeout_does_not_put_off_its_namespace_s(node):
    node = node()
    node.namespace.annotations = {names.IDLE_TIMEOUT: "20s"}
    for text in ["19s", "18s", "1d", "never", ""] * 6:
        node.pod.metadata.annotations[names.IDLE_TIMEOUT] = text
        await node.read(False)
    assert node.evictions == [21]


async def test_no_eviction_until_the_warning_is_written_but_a_refused_one_is_no_escape(node):
    node = node(idle_timeout="4s")
    node.failing["events"] = 503
    await node.read(False, 20)
    assert node.evictions == []
    node.failing["events"] = 403
    await node.read(False, 5)
    assert len(node.evictions) == 1


async def test_a_restart_keeps_the_clock_and_counts_none_of_the_time_between(node):
    node = node(idle_timeout="100s")
    await node.read(False, 11)
    node.now += 1000
    node.restart()
    await node.read(False)
    assert node.seconds == 10
    await node.read(True)
    node.restart()
    await node.read(False)
    assert node.seconds == 0
    node.file.path.write_text("{")
    node.restart()
    await node.read(False, 2)
    assert node.seconds == 1


async def test_a_record_that_names_a_replica_set_stands_for_its_deployment(node):
    node = node(idle_timeout="100s", gang="replicaset-web-5d-12345678", gang_size=2)
    await node.read(False, 11)
    node.pod.metadata.labels = {"pod-template-hash": "5d"}
    node.restart()
    await node.read(False)
    assert [timer.gang for timer in node.timers.by_uid.values()] == ["deployment-web"]


async def test_a_pod_cannot_join_a_gang_later_even_across_a_restart(node, monkeypatch):
    async def is_busy(*_):
        return 0

    async def one_other(*_):
        return [Pod()]

    monkeypatch.setattr(evictor, "least_idle_seconds", is_busy)
    monkeypatch.setattr(evictor, "other_members", one_other)
    member = node(idle_timeout="4s", gang="busy", gang_size=2)
    await member.read(False, 20)
    assert (member.warnings, member.evictions) == ([], [])

    late = node(idle_timeout="4s")
    await late.read(False)
    late.pod.metadata.annotations |= {names.GANG: "busy", names.GANG_SIZE: "2"}
    late.restart()
    await late.read(False, 20)
    assert late.evictions == [6]


async def test_the_readings_say_what_keeps_a_pod_for_as_long_as_it_does(node):
    node = node(idle_timeout="4s")
    node.failing["eviction"], node.cause = 429, "it would violate the pod's disruption budget"
    await node.read(False, 3)
    assert node.fate == "evict"
    await node.read(False, 5)
    assert node.fate == "budget"
    node.failing["eviction"], node.cause = 403, "a webhook denies it"
    await node.read(False, 3)
    assert node.fate == "refused"
    await node.read(True)
    assert node.fate == "evict"
    node.pod.metadata.annotations[names.IDLE_ACTION] = "when-needed"
    assert node.fate == "when-needed"
    node.pod.metadata.annotations.clear()
    assert node.fate == ""


@pytest.mark.parametrize("busy_or_unknown", [0, None])
async def test_the_readings_say_when_a_gang_keeps_its_member(node, monkeypatch, busy_or_unknown):
    others = AsyncMock(return_value=busy_or_unknown)
    monkeypatch.setattr(evictor, "least_idle_seconds", others)
    monkeypatch.setattr(evictor, "other_members", AsyncMock(return_value=[Pod()]))
    node = node(idle_timeout="40s", gang="ring", gang_size=2)
    await node.read(False, 10)
    assert node.fate == "evict-with-gang"
    await node.read(False, 45)
    assert node.fate == "gang"
    others.return_value = 1000
    await node.read(False, 10)
    assert (node.fate, len(node.warnings)) == ("evict-with-gang", 1)


async def test_a_pod_has_time_to_start_but_not_for_ever(node):
    node = node(idle_timeout="4s")
    await node.read(False, STARTUP_SECONDS + 10, has_started=False)
    assert node.evictions == [STARTUP_SECONDS + 5]


@pytest.mark.parametrize("seed", seeds(200, 20))
async def test_whatever_happens_a_pod_is_warned_and_has_been_seen_idle_for_long_enough(node, seed):
    chance, node = random.Random(seed), node()
    seen, busy_at, previous, timeouts = 0, 0, None, {"pod": None, "namespace": None}
    for step in range(400):
        # In the end it is left alone, and must go.
        event = chance.choice(["busy", "missing", "pause", "restart", "edit", *["idle"] * 25])
        if step == 300 or (event == "edit" and step < 300):
            whose = chance.choice(list(timeouts))
            timeouts[whose] = chance.choice([10, 20, 40] + [None] * (step < 300))
            about = node.pod.metadata if whose == "pod" else node.namespace
            about.annotations = {
                names.IDLE_TIMEOUT: f"{timeouts[whose]}s" if timeouts[whose] else ""
            }
        if step < 300 and event in ("pause", "restart"):
            node.now, previous = node.now + chance.randint(STALE, 500), None
            if event == "restart":
                node.restart()
        state = {"busy": True, "missing": None}.get(event, False) if step < 300 else False
        await node.read(state)
        seen = 0 if state else seen + (state is previous is False)
        busy_at, previous = node.now if state else busy_at, state
        if node.evictions:
            break
    (evicted_at,) = node.evictions
    timeout = min(filter(None, timeouts.values()))
    assert (state, seen >= timeout) == (False, True)
    assert any(busy_at < at <= evicted_at - notice_seconds(timeout) for at in node.warnings)
