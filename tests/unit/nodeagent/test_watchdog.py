"""The watchdog's verdicts. Readings come every 2 s, and the grace period is 10 s."""

from hypothesis import given
from hypothesis import strategies as st

from gpuslice.objects.units import MIB
from nodeagent.core.settings import NodeSettings
from nodeagent.core.usage import Usage, Use
from nodeagent.core.watchdog import Watchdog
from tests.unit.nodeagent.shares import GPU, share

OWNER = share("owner", 16000)
SMALL, LARGE = share("small", 2000, 9000), share("large", 4000, 20000)


class Watch:
    def __init__(self):
        self.watchdog, self.time, self.warned = Watchdog(NodeSettings(), 8), 100, []

    def read(self, *uses, times=1, after=2, age=0, **options):
        """The victims of that many equal readings. Each use is a share and its MiB."""
        known = None not in (mib for _, mib in uses)
        free = (GPU.memory_mib - sum(mib for _, mib in uses)) * MIB if known else None
        measured = [Use(each, mib and mib * MIB, None) for each, mib in uses]
        victims = []
        for _ in range(times):
            self.time += after
            usage = Usage(GPU, self.time, measured, 0, free)
            verdict = self.watchdog.judge(usage, self.time + age, **options)
            self.warned += [use.share.pod.name for use in verdict.newly_over]
            victims.append(verdict.victim and verdict.victim.pod.name)
        return victims


def test_past_its_limit_a_pod_is_warned_at_once_and_goes_after_the_grace_period():
    watch = Watch()
    assert watch.read((share("a"), 4256), times=20) == [None] * 20
    assert watch.read((share("a"), 4257), times=6) == [None] * 5 + ["a"]
    assert watch.warned == ["a"]


def test_the_grace_period_starts_again_after_a_dip_a_failed_reading_or_a_gap():
    over, watch = (share("a"), 9000), Watch()
    for interruption, after in (((over[0], 4000), 2), ((over[0], None), 2), (over, 9)):
        assert not any(watch.read(over, times=4) + watch.read(interruption, after=after))
    assert watch.read(over, times=5)[-2:] == [None, "a"]


def test_stale_or_repeated_readings_evict_nobody():
    over, watch = (share("a"), 9000), Watch()
    assert not any(watch.read(over, times=20, age=9))
    assert not any(watch.read(over, times=20, after=0))


def test_a_borrower_stays_while_nobody_needs_the_room():
    assert not any(Watch().read((LARGE, 20000), (share("full"), 4000), times=20))
    assert not any(Watch().read((LARGE, 20000), (OWNER, 1000), times=20))


def test_a_refused_owner_counts_as_needing_it():
    assert Watch().read((LARGE, 20000), (OWNER, 0), times=6, is_starved=True)[-1] == "large"


def test_the_furthest_over_goes_first_and_then_the_gpu_is_measured_again():
    uses, watch = [(SMALL, 8000), (LARGE, 11000), (OWNER, 4500)], Watch()
    assert watch.read(*uses, times=6)[-1] == "large"
    watch.watchdog.note_eviction("large", watch.time)
    assert not any(watch.read(*uses, times=20))
    assert not any(watch.read((SMALL, 8000), (OWNER, 14000), times=20))
    assert watch.read((SMALL, 8500), (OWNER, 15000), times=6) == [None] * 5 + ["small"]


def test_a_borrower_that_is_leaving_anyway_is_waited_for():
    leaving = share("large", 4000, 20000, leaving=True)
    assert not any(Watch().read((SMALL, 8000), (leaving, 11000), (OWNER, 4500), times=20))


def test_the_next_in_line_goes_if_the_first_may_not():
    uses, watch = [(SMALL, 8000), (LARGE, 11000), (OWNER, 4500)], Watch()
    watch.read(*uses, times=6)
    watch.watchdog.spare("large", watch.time)
    assert watch.read(*uses) == ["small"]


def test_a_pod_is_judged_whole():
    first = share("a")._replace(pod_memory=8000 * MIB)
    second, watch = first._replace(container="other"), Watch()
    assert not any(watch.read((first, 7000), (second, 1000), times=20))
    assert watch.warned == ["a"]


def test_a_pod_with_the_whole_gpu_has_no_neighbour_to_protect():
    assert not any(Watch().read((share("a", 24000), 25000), times=20))


@given(
    st.lists(st.tuples(st.integers(1, 6000), st.integers(0, 24000)), min_size=1, max_size=4),
    st.lists(
        st.tuples(
            st.lists(st.none() | st.integers(0, 12000), min_size=4, max_size=4), st.booleans()
        )
    ),
)
def test_a_pod_within_its_share_is_never_evicted(terms, readings):
    shares, watch = [share(str(number), *each) for number, each in enumerate(terms)], Watch()
    for amounts, is_starved in readings:
        uses = list(zip(shares, amounts, strict=False))
        for victim in filter(None, watch.read(*uses, times=7, is_starved=is_starved)):
            assert amounts[int(victim)] > terms[int(victim)][0]
