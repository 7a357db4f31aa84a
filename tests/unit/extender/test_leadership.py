"""One reading of the Lease fences only the versions of pods that were known when it began."""

import asyncio

import msgspec
import pytest

from extender.leader.leadership import Election, Leadership
from extender.watches.event_handlers import PodHandler
from extender.watches.pod_watch import PodWatch
from gpuslice.objects.pod import Metadata, Pod
from gpuslice.scheduling.placer import CannotPlace, Placer
from gpuslice.scheduling.state.cluster_state import Rules


class Replica:
    """It leads, and is its own API server. A reply can be held back after the Lease was read."""

    def __init__(self):
        self.pod_watch = PodWatch(self, PodHandler(Placer(Rules())))
        self.leadership = Leadership(self, Election("system", "host"), self.pod_watch)
        self.leadership.term = self.holder = "first"
        self.has_read, self.may_reply = asyncio.Event(), asyncio.Event()
        self.may_reply.set()

    async def find(self, path, kind):
        lease = msgspec.convert({"spec": {"holderIdentity": self.holder}}, kind)
        self.has_read.set()
        await self.may_reply.wait()
        return lease

    def show(self, name, version):
        about = Metadata(name=name, uid=name, resource_version=version)
        self.pod_watch.changed(Pod(metadata=about))
        return about


async def test_one_reading_serves_all_pods_that_were_shown_before_it():
    replica = Replica()
    pods = [replica.show(name, "1") for name in "abc"]
    assert not any(map(replica.leadership.is_confirmed_for, pods))
    await replica.leadership.confirm()
    assert all(map(replica.leadership.is_confirmed_for, pods))


async def test_a_version_that_the_watch_has_not_shown_needs_its_own_reading():
    replica = Replica()
    replica.show("a", "1")
    await replica.leadership.confirm()
    assert not replica.leadership.is_confirmed_for(Metadata(uid="a", resource_version="2"))
    assert not replica.leadership.is_confirmed_for(Metadata(uid="b", resource_version="1"))


async def test_a_pause_during_the_reading_fences_nothing_that_a_successor_has_written():
    replica = Replica()
    replica.show("a", "1")
    replica.may_reply.clear()
    reading = asyncio.create_task(replica.leadership.confirm())
    await replica.has_read.wait()
    replica.holder = "second"
    changed, new = replica.show("a", "2"), replica.show("b", "3")
    replica.may_reply.set()
    await reading

    assert not replica.leadership.is_confirmed_for(changed)
    assert not replica.leadership.is_confirmed_for(new)
    with pytest.raises(CannotPlace):
        await replica.leadership.confirm()
    assert not replica.leadership.is_confirmed_for(changed)
