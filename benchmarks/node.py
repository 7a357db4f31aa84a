"""A real kubelet for a benchmark."""

import contextlib
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

from gpuslice.runtime.errors import Failure
from tests.node.environment import NodeEnv
from tests.node.programs import why_no_node
from tests.node.realnode import real_node


@contextlib.asynccontextmanager
async def node_env() -> AsyncIterator[NodeEnv]:
    if reason := why_no_node():
        raise Failure(reason)
    with tempfile.TemporaryDirectory() as name:
        async with real_node(Path(name)) as node, contextlib.AsyncExitStack() as stack:
            env = NodeEnv(node, stack, Path(name) / "host")
            await env.open()
            yield env
