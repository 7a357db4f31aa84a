"""What an agent offers to spare pods, and when it takes that back."""

import itertools
import random

import pytest

from gpuslice.allocations.assignment import Assignment
from gpuslice.allocations.unused_memory import spare_mib_on
from gpuslice.gpus.allocation import Load
from gpuslice.gpus.inventory import Inventory
from gpuslice.objects import names
from gpuslice.objects.pod import Metadata
from gpuslice.objects.units import MIB
from nodeagent.core.expected_use import ExpectedUse
from nodeagent.core.shares import Share
from nodeagent.core.spare import room_for_spare_pods, spare_victims
from nodeagent.core.usage import Usage, Use
from tests.builders import inventory

(GPU,) = inventory(24000).gpus


def share(name, mib, limit=0, created="", **about):
    pod, limit = Metadata(name, uid=name, creation_timestamp=created, **about), max(limit, mib)
    amounts = mib * MIB, limit * MIB, 0, mib * MIB
    return Share(pod, "app", GPU.id, 0, *amounts, name, pod_beyond=(limit - mib) * MIB)


def reading(held, at=0, unlimited=()):
    """Takes MiB by share, and returns the reading with those shares."""
    uses = [Use(own, None if mib is None else mib * MIB, 0) for own, mib in held]
    counted = {own.container_id: 0 for own, _ in held if own.container_id not in unlimited}
    free = None if any(mib is None for _, mib in held) else 0
    return Usage(GPU, at, uses, 0, free, counted=counted), [own for own, _ in held]


def expected_after(expected, owner, series):
    for at, mib in series:
        expected.update([reading([(owner, mib)], at)], at)
    return expected.mib.get(GPU.id)


def test_a_share_counts_in_full_for_the_window_and_then_by_its_peak_in_it():
    expected, owner = ExpectedUse(600), share("a", 20000)
    assert expected_after(expected, owner, [(0, 1000), (100, 8000), (102, 1000), (598, 1000)]) == {}
    assert expected_after(expected, owner, [(600, 1000)]) == {"a": 9216}
    assert expected_after(expected, owner, [(700, 1000)]) == {"a": 9216}
    assert expected_after(expected, owner, [(704, 1000)]) == {"a": 2048}
    # Less is offered at once.
    assert expected_after(expected, owner, [(706, 1900)]) == {"a": 3072}


def test_a_missing_reading_or_a_resize_offers_nothing_and_begins_the_window_anew():
    expected, owner, lent = ExpectedUse(600), share("a", 20000), {"a": 2048}
    assert expected_after(expected, owner, [(0, 1000), (600, 1000)]) == lent
    assert expected_after(expected, owner, [(602, None)]) is None
    assert expected_after(expected, owner, [(604, 1000), (1202, 1000)]) == {}
    assert expected_after(expected, owner, [(1204, 1000)]) == lent
    resized = share("a", 20000, annotations={names.RESIZE: "1-1"})
    assert expected_after(expected, resized, [(1206, 1000)]) == {}


@pytest.mark.parametrize("seed", range(5))
def test_steady_use_costs_at_most_a_write_a_minute(seed):
    chance, expected, writes = random.Random(seed), ExpectedUse(600), []
    levels = {f"pod-{n}": chance.randrange(300, 1500) for n in range(8)}
    for at in range(0, 3600, 2):
        before = expected.mib
        held = [(share(name, 3000), mib + chance.randrange(200)) for name, mib in levels.items()]
        if expected.update([reading(held, at)], at) != before:
            writes.append(at)
    assert len(expected.mib[GPU.id]) == len(levels)
    assert all(later - at >= 60 for at, later in itertools.pairwise(writes))


@pytest.mark.parametrize("seed", range(20))
def test_what_the_extender_offers_is_never_what_the_agent_would_take_back(seed):
    chance, expected = random.Random(seed), ExpectedUse(10)
    sizes = [chance.choice([600, 2000, 5000]) for _ in range(4)]
    owners = [share(f"o{n}", mib, chance.choice([0, 6000])) for n, mib in enumerate(sizes)]
    rooms = {o.pod.uid: Assignment("n", {GPU.id: Load(o.memory // MIB, 0, 1)}) for o in owners}
    held, offers = dict.fromkeys(rooms, 100), set()
    for at in range(200):
        if chance.random() < 0.2:
            owner = chance.choice(owners)
            held[owner.pod.uid] = chance.randrange(owner.limit // MIB + 1)
        usage, shares = reading([(o, held[o.pod.uid]) for o in owners], at, unlimited=["o0"])
        published = Inventory(gpus=(GPU,), expected_mib=expected.update([(usage, shares)], at))
        offer = spare_mib_on(published, [Load(sum(sizes), 0, 4)], rooms, is_open=True)[GPU.id]
        assert offer * MIB <= room_for_spare_pods(GPU, usage, shares)
        offers.add(offer)
    assert len(offers) > 3


def test_the_youngest_go_and_no_more_than_are_needed():
    pods = [share(n, 0, mib, created=n) for n, mib in (("1", 4000), ("2", 8000), ("3", 2000))]

    def victims(mib, evicted=(), **more):
        return [pod.name for pod in spare_victims(pods, mib * MIB, evicted, **more)]

    assert [victims(mib) for mib in (14000, 13999, 6000, 0)] == [[], ["3"], ["2"], [*"123"]]
    assert victims(6000, evicted="2") == []
    assert victims(14000, is_starved=True) == ["3"]
    assert victims(14000, evicted="3", is_starved=True) == []


def test_an_owner_counts_with_what_it_waits_for_and_in_full_when_nothing_is_known():
    owner = share("a", 20000)
    usage, shares = reading([(owner, 2000)])
    assert room_for_spare_pods(GPU, usage, shares) == (22000 - 256) * MIB
    waiting = usage._replace(counted={"a": 12000 * MIB})
    assert room_for_spare_pods(GPU, waiting, shares) == (12000 - 256) * MIB
    assert room_for_spare_pods(GPU, usage.forgotten(), shares, is_blind=True) == 4000 * MIB
    assert room_for_spare_pods(GPU, usage, [owner, share("new", 3000)]) == (19000 - 256) * MIB
