"""One gRPC call to a socket of the kubelet or the runtime."""

from pathlib import Path

import grpc
from google.protobuf.message import Message

from gpuslice.runtime.errors import Failure

_OPTIONS = (
    # The default is the socket's path, which Go's servers reject.
    ("grpc.default_authority", "localhost"),
    # Else a new channel inherits the back-off of the last one that failed.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
)
_SECONDS = 10


async def call(socket: Path, method: str, request: Message) -> bytes:
    if not socket.is_socket():
        raise Failure(f"there is no socket {socket}")
    async with grpc.aio.insecure_channel(f"unix:{socket}", _OPTIONS) as channel:
        send: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(method)
        try:
            return await send(request.SerializeToString(), timeout=_SECONDS)
        except grpc.aio.AioRpcError as error:
            raise Failure(f"no answer from the kubelet: {error.details()}") from None
