from datetime import UTC, datetime, timedelta

from extender.admission.certificate import rotate
from gpuslice.runtime.certificates import KeyPair

HOSTS = ["gpuslice-webhook.gpuslice-system.svc"]
START, YEAR = datetime(2030, 1, 1, tzinfo=UTC), timedelta(days=365)


def test_over_the_years_a_certificate_is_trusted_long_before_it_is_served():
    pairs = rotate([], HOSTS, START, YEAR)
    trusted_since = {pairs[0]: START - YEAR}
    for week in range(200):
        now = START + timedelta(weeks=week)
        pairs = rotate(pairs, HOSTS, now, YEAR)
        for pair in pairs:
            trusted_since.setdefault(pair, now)
        assert now - trusted_since[pairs[0]] > timedelta(days=30)
        assert pairs[0].life_left(HOSTS, now) > timedelta(days=30)
        assert rotate(pairs, HOSTS, now, YEAR) == pairs
    assert 6 <= len(trusted_since) <= 9


def test_a_damaged_or_misnamed_certificate_is_replaced():
    (good,), (other,) = rotate([], HOSTS, START, YEAR), rotate([], ["other"], START, YEAR)
    for bad in (other, KeyPair(b"junk", good.key), KeyPair(good.certificate, other.key)):
        (fresh,) = rotate([bad], HOSTS, START, YEAR)
        assert fresh.life_left(HOSTS, START) == YEAR
