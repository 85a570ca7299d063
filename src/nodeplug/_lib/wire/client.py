"""A gRPC client for one Unix socket."""

from collections.abc import AsyncGenerator
from pathlib import Path
from typing import Any, Self

import grpc
from google.protobuf.message import DecodeError

from nodeplug._lib.wire import sockets
from nodeplug._lib.wire.errors import Code, RpcError
from nodeplug._lib.wire.methods import MAX_MESSAGE_BYTES, Method, Request, Response, Stream, Unary

_RETRY_MS = 100  # the least that grpc takes; its default is a second, and grows
_CONNECT_MS = 20_000


class RpcClient:
    """One connection, opened by the first call. Every failure is an RpcError.

    `authority` is the HTTP/2 header of that name. No keepalive pings are sent.
    """

    def __init__(
        self, path: Path, *, authority: str = "localhost", max_receive: int = MAX_MESSAGE_BYTES
    ) -> None:
        self.path = path
        self._streams: set[Any] = set()
        self._channel = grpc.aio.insecure_channel(
            sockets.target(path),
            options=[
                ("grpc.default_authority", authority),
                ("grpc.max_receive_message_length", max_receive),
                # Otherwise channels to one path share a connection, and its back-off.
                ("grpc.use_local_subchannel_pool", 1),
                ("grpc.initial_reconnect_backoff_ms", _RETRY_MS),
                ("grpc.max_reconnect_backoff_ms", _RETRY_MS),
                ("grpc.min_reconnect_backoff_ms", _CONNECT_MS),  # really the handshake's deadline
                ("grpc.enable_retries", 0),
                ("grpc.enable_http_proxy", 0),
                ("grpc.enable_channelz", 0),
            ],
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Hang up. Tasks that are still in a call of this client are cancelled."""
        for call in self._streams:  # older grpcio leaves these, and so the connection, open
            call.cancel()
        await self._channel.close()

    async def call(
        self,
        method: Unary[Request, Response],
        request: Request | None = None,
        *,
        timeout: float | None = None,
    ) -> Response:
        """Fails at once with UNAVAILABLE if nothing listens."""
        try:
            call: Any = self._channel.unary_unary(method.path)
            return _decode(method, await call(_encode(request), timeout=timeout))
        except (grpc.aio.AioRpcError, grpc.aio.UsageError) as error:
            raise _translate(error) from None

    async def stream(
        self, method: Stream[Request, Response], request: Request | None = None
    ) -> AsyncGenerator[Response, None]:
        """Closing the generator, or cancelling its reader, ends the call."""
        call: Any = None
        try:
            start: Any = self._channel.unary_stream(method.path)
            self._streams.add(call := start(_encode(request)))
            while (data := await call.read()) is not grpc.aio.EOF:
                yield _decode(method, data)
        except (grpc.aio.AioRpcError, grpc.aio.UsageError) as error:
            raise _translate(error) from None
        finally:
            if call is not None:
                self._streams.discard(call)
                call.cancel()

    async def connected(self) -> None:
        """Dial until the peer has completed the HTTP/2 handshake. Bring your own deadline."""
        await self._channel.channel_ready()

    async def disconnected(self) -> None:
        """Return as soon as there is no connection."""
        ready = grpc.ChannelConnectivity.READY
        while self._channel.get_state() is ready:
            await self._channel.wait_for_state_change(ready)


def _encode(request: Any) -> bytes:
    return b"" if request is None else bytes(request.SerializeToString())


def _decode(method: Method[Any, Response], data: bytes) -> Response:
    try:
        return method.response.FromString(data)
    except (DecodeError, TypeError):
        raise RpcError(
            Code.INTERNAL,
            f"grpc: failed to unmarshal the received message: not a {method.response.__name__}",
        ) from None


def _translate(error: Exception) -> RpcError:
    if isinstance(error, grpc.aio.AioRpcError):
        return RpcError(error.code(), error.details() or "")
    return RpcError(Code.CANCELLED, "grpc: the client connection is closing")
