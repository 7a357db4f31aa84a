import contextlib
from collections import Counter

import msgspec
import pytest

from gpuslice.runtime.program import running
from nodeagent.core.settings import NodeSettings
from nodeagent.host.files import Host
from nodeagent.loops.discovery import Discovery
from tests.cluster.environment import in_a_task_of_its_own
from tests.standins.host import StandInHost


@pytest.fixture
def host(tmp_path):
    return StandInHost(tmp_path / "host")


@pytest.fixture
def dropped():
    """How often discovery has dropped each kind of figure."""
    return Counter()


@pytest.fixture
async def discover(host, dropped):
    """Runs the agent's discovery, with its child processes, over the stand-in host."""
    async with contextlib.AsyncExitStack() as stack:

        async def start(**settings):
            await stack.aclose()
            discovery = Discovery(
                Host(host.root),
                msgspec.convert(settings, NodeSettings),
                0.03,
                runtime_name=lambda: "",
                on_dropped=lambda _, figure: dropped.update([figure]),
            )
            await stack.enter_async_context(in_a_task_of_its_own(running(discovery.run())))
            await discovery.settled.wait()
            return discovery

        yield start
