"""Passes, and the bounds on what a stranger can make us ask the API server."""

import asyncio
import random
from http import HTTPStatus

import msgspec
import pytest

from extender.admission.credentials import metrics_pass
from gpuslice.access import passes
from gpuslice.access.key import AccessKey
from gpuslice.access.rate_limit import RateLimit
from gpuslice.access.token_reviews import TokenReviews
from gpuslice.kube.client import ApiError
from gpuslice.runtime.options import DAY
from tests.seeds import seeds


class Server:
    """It knows one token, and one key."""

    def __init__(self):
        self.calls, self.now, self.allows, self.key = 0, 0.0, True, "key"

    async def call(self, _method, _path, body):
        self.calls += 1
        await asyncio.sleep(0)
        is_known = body["spec"].get("token") == "good"
        status = {"authenticated": is_known, "audiences": ["gpuslice"], "allowed": self.allows}
        return msgspec.json.encode({"status": status})

    async def find(self, _path, kind):
        self.calls += 1
        if not self.key:
            raise ApiError(0, "no answer")
        return msgspec.convert({"spec": {"key": self.key}}, kind)


@pytest.mark.parametrize("seed", seeds(20, quick=5))
def test_no_edit_of_a_pass_is_valid(seed):
    chance = random.Random(seed)
    text = passes.issue("key", "team-a", passes.holder_of("secret")) + "secret"
    assert passes.scope_of("key", text) == "team-a"
    assert passes.scope_of("other", text) is passes.scope_of("", passes.issue("", "*")) is None
    for _ in range(200):
        at, put = chance.randrange(len(text)), chance.choice(["", *",*9a/ é\ud800"])
        edited = text[:at] + put + text[at + chance.randrange(2) :]
        assert edited == text or passes.scope_of("key", edited) is None


@pytest.mark.parametrize("now", [0, DAY - 1, 5.5 * DAY])
def test_the_pass_for_the_metrics_outlives_its_replacement_by_a_day(now):
    replaced_at = (now // DAY + 1) * DAY
    assert metrics_pass("key", now) == metrics_pass("key", replaced_at - 1)
    assert int(metrics_pass("key", now).split(",")[1]) == replaced_at + DAY


def test_a_rate_limit_gives_a_burst_and_then_a_pace_to_each_caller():
    limit = RateLimit(per_second=2, burst=3, clock=lambda: 0)
    assert [limit.take("a", patience=1) for _ in range(6)] == [0, 0, 0, 0.5, 1, None]
    assert limit.take("b", 3) == 0


async def test_strangers_cause_few_reviews_and_do_not_crowd_out_a_good_token():
    server = Server()
    reviews = TokenReviews(server, lambda: server.now)

    def status_of(token, address):
        return reviews.status_of(token, address, any_audience=False)

    assert set(await asyncio.gather(*(status_of("bad", "a") for _ in range(50)))) == {401}
    assert server.calls == 1
    await asyncio.gather(*(status_of(f"bad-{n}", "a") for n in range(500)))
    assert server.calls == 8
    assert await status_of("good", "prometheus") == HTTPStatus.OK

    for second in range(1200):
        server.now = second
        await asyncio.gather(*(status_of(f"bad-{second}-{n}", f"{second}-{n}") for n in range(3)))
        assert await status_of("good", "prometheus") == HTTPStatus.OK
    assert server.calls < 1250

    server.allows, server.now = False, server.now + passes.SECONDS + 1
    assert await status_of("good", "prometheus") == HTTPStatus.FORBIDDEN


async def test_false_passes_cause_one_read_of_the_key_and_it_outlasts_the_api_server(monkeypatch):
    server = Server()
    monkeypatch.setattr(
        "gpuslice.access.key.time", type("Time", (), {"monotonic": lambda: server.now})
    )
    key, good = AccessKey(server), passes.issue("key", passes.USAGE)
    false = (key.scope_of(passes.issue(str(n), passes.USAGE)) for n in range(100))
    assert (set(await asyncio.gather(*false)), server.calls) == ({None}, 1)
    server.key, server.now = "", 1000
    assert (await key.scope_of(good), server.calls) == (passes.USAGE, 2)
    server.key, server.now = "new", 1031
    assert await key.scope_of(passes.issue("new", passes.USAGE)) == passes.USAGE
    assert await key.scope_of(good) is None
