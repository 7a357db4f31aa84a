import contextlib

import pytest

from benchmarks.recount import recount
from tests.node.environment import NodeEnv
from tests.node.programs import why_no_node
from tests.node.realnode import real_node


@pytest.fixture(scope="package")
async def node(tmp_path_factory):
    if reason := why_no_node():
        pytest.skip(reason)
    async with real_node(tmp_path_factory.mktemp("node")) as started:
        yield started


@pytest.fixture
async def env(node, tmp_path):
    async with contextlib.AsyncExitStack() as stack:
        opened = NodeEnv(node, stack, tmp_path)
        await opened.open()
        stack.push_async_callback(opened.clear)
        yield opened
        assert (await recount(node.cluster.api)).overbooked() == []


@pytest.fixture(params=["plugin", "ticket"])
async def route(request, env):
    """Runs the test once for each way in which the kubelet asks the agent for a pod's GPUs."""
    if request.param == "plugin":
        await env.give_pods_a_controller()
    return request.param
