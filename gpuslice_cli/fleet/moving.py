"""Asks the extender for a plan's moves, and follows them."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable, Sequence

import msgspec

from gpuslice.allocations.moves import REQUEST, MoveRequest, MovesConfigMap, WantedMove
from gpuslice.kube.client import Api, ApiError
from gpuslice.runtime.errors import Failure
from gpuslice.scheduling.actions.defrag import PlannedMove

_LOOK_SECONDS = 0.5
# Longer than a change of leader takes.
_ANSWER_SECONDS = 60


async def apply(
    api: Api, path: str, moves: Sequence[PlannedMove], tell: Callable[[str, str], None]
) -> None:
    """The path is the ConfigMap's. `tell` takes a uid, and why it was not moved or nothing.

    If it is interrupted, no further move begins.
    """
    wanted = [WantedMove(move.uid, move.node, [*move.loads], group) for _, move, group in moves]
    request, told = MoveRequest(secrets.token_hex(8), wanted), set[str]()
    await api.patch(path, {"data": {REQUEST: (text := msgspec.json.encode(request).decode())}})
    deadline = time.monotonic() + _ANSWER_SECONDS
    try:
        while len(told) < len(wanted):
            await asyncio.sleep(_LOOK_SECONDS)
            try:
                found = await api.get(path, MovesConfigMap)
            except ApiError as error:
                if error.refused:
                    raise
                continue
            if found.request.id != request.id:
                raise Failure("another gpuslice defrag has taken over")
            if (progress := found.progress).request == request.id:
                for uid in (each.uid for each in wanted if each.uid not in told):
                    if uid in progress.outcomes:
                        told.add(uid)
                        tell(uid, progress.outcomes[uid])
            elif time.monotonic() > deadline:
                raise Failure("no extender has taken up the moves. gpuslice doctor may say why")
    finally:
        field = f"/data/{REQUEST}"
        with contextlib.suppress(ApiError):
            await api.patch(
                path,
                [{"op": "test", "path": field, "value": text}, {"op": "remove", "path": field}],
            )
