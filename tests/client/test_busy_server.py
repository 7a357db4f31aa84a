"""A server that answers with Retry-After."""

import asyncio
import contextlib
import json
import ssl

import aiohttp
import pytest
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from gpuslice.kube.client import ApiError, connect, connect_as_user
from gpuslice.runtime.serving import Address, serve
from tests.waiting import eventually

FLOW_CONTROL = "/apis/flowcontrol.apiserver.k8s.io/v1"
REVIEWS = "/apis/authentication.k8s.io/v1/selfsubjectreviews"


async def metric(api, name, **labels):
    lines = (await api.call("GET", "/metrics")).decode().splitlines()
    text = "\n".join(line for line in lines if line.startswith(name))
    return sum(
        sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if labels.items() <= sample.labels.items()
    )


async def limit_to_one_call(api, account):
    """By API Priority and Fairness, which rejects any other call that comes meanwhile."""
    limited = {
        "nominalConcurrencyShares": 0,
        "borrowingLimitPercent": 0,
        "limitResponse": {"type": "Reject"},
    }
    subject = {"namespace": "default", "name": account}
    reviews = {"verbs": ["*"], "apiGroups": ["*"], "resources": ["*"], "clusterScope": True}
    rule = {
        "subjects": [{"kind": "ServiceAccount", "serviceAccount": subject}],
        "resourceRules": [reviews],
    }
    flow = {"priorityLevelConfiguration": {"name": account}, "rules": [rule]}
    for resource, spec in (
        ("prioritylevelconfigurations", {"type": "Limited", "limited": limited}),
        ("flowschemas", flow),
    ):
        content = {"metadata": {"name": account}, "spec": spec}
        await api.call("POST", f"{FLOW_CONTROL}/{resource}", content)


@contextlib.asynccontextmanager
async def unfinished_call(cluster, token):
    finish = asyncio.Event()

    async def body():
        yield b"{"
        await finish.wait()
        yield b"}"

    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
    trust = ssl.create_default_context(cafile=cluster.plane.certificate)
    async with aiohttp.ClientSession(cluster.plane.api_url, headers=headers) as session:
        call = asyncio.ensure_future(session.post(REVIEWS, data=body(), ssl=trust))
        yield
        finish.set()
        (await call).release()


async def test_a_command_waits_out_throttling_and_a_service_hears_of_it_at_once(
    cluster, kubeconfig, token_of
):
    token = await token_of("throttled")
    await limit_to_one_call(cluster.api, "throttled")
    file = kubeconfig({"token": token})

    def calls(state):
        return metric(cluster.api, f"apiserver_flowcontrol_{state}", flow_schema="throttled")

    async with connect(file) as service, connect_as_user(file, None) as (command, _):

        async def is_limited():
            await service.call("POST", REVIEWS, {})
            return await calls("dispatched_requests_total")

        async def is_rejected_again():
            return await calls("rejected_requests_total") > 1

        await eventually(is_limited)
        async with unfinished_call(cluster, token):
            await eventually(lambda: calls("current_executing_requests"))
            with pytest.raises(ApiError) as raised:
                await service.call("POST", REVIEWS, {})
            assert (raised.value.status, bool(raised.value.retry_after)) == (429, True)
            assert await calls("rejected_requests_total") == 1
            waiting = asyncio.ensure_future(command.call("POST", REVIEWS, {}))
            await eventually(is_rejected_again)
        assert json.loads(await waiting)["kind"] == "SelfSubjectReview"


@pytest.mark.parametrize("is_watch", [False, True])
@pytest.mark.parametrize(
    ("status", "retry_after", "refusals", "calls"),
    [
        (429, "0", 10, 11),
        (503, "0", 2, 3),
        (429, "0", 11, 11),
        # Longer than the timeout.
        (429, "31", 1, 1),
        (429, None, 1, 1),
        (500, None, 1, 1),
        (503, "Wed, 21 Oct 2026 07:28:00 GMT", 1, 1),
        (403, "0", 1, 1),
    ],
)
async def test_which_answers_are_retried(
    kubeconfig, is_watch, status, retry_after, refusals, calls
):
    seen = []

    async def answer(request):
        seen.append(request)
        if len(seen) > refusals:
            return web.Response(text="done\n")
        return web.Response(status=status, headers=retry_after and {"Retry-After": retry_after})

    async def ask(api):
        if is_watch:
            return b"".join([line async for line in api.lines("/", {}, silence=60)])
        return (await api.call("GET", "/")).strip()

    application = web.Application()
    application.router.add_get("/", answer)
    async with (
        serve(application, Address("127.0.0.1", 0)) as address,
        connect_as_user(kubeconfig(server=f"http://{address}"), None) as (api, _),
    ):
        (outcome,) = await asyncio.gather(ask(api), return_exceptions=True)
    assert len(seen) == calls
    assert getattr(outcome, "status", outcome) == (b"done" if calls > refusals else status)
