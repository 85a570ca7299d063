"""A gRPC server on one Unix socket."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from nodeplug._lib.host.files import remove
from nodeplug._lib.wire import sockets
from nodeplug._lib.wire.errors import Code, RpcError
from nodeplug._lib.wire.methods import Method, Request, Response, Stream, Unary
from nodeplug._text import encodable

log = logging.getLogger(__name__)

_OPTIONS = [
    # Never hang up on a peer for its pings.
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.enable_channelz", 0),
]
# An error's text travels in a header, at up to 12 bytes a character; peers limit headers to 8 KiB.
_MAX_ERROR_BYTES = 2000


@dataclass(frozen=True)
class Route:
    method: Method[Any, Any]
    handler: "grpc.RpcMethodHandler[Any, Any]"


def unary(
    method: Unary[Request, Response], handle: Callable[[Request], Awaitable[Response | bytes]]
) -> Route:
    """`handle` returns a message or its bytes, or raises RpcError. Hanging up cancels it."""

    async def answer(data: bytes, context: Any) -> bytes | None:
        try:
            return _encode(await handle(_decode(method, data)))
        except Exception as error:
            _fail(method, context, error)
            return b""

    return Route(method, grpc.unary_unary_rpc_method_handler(answer))


def stream(
    method: Stream[Request, Response],
    handle: Callable[[Request], AsyncGenerator[Response | bytes, None]],
) -> Route:
    """`handle` is an async generator. It is closed as soon as the caller hangs up."""

    async def answer(data: bytes, context: Any) -> None:
        try:
            async with contextlib.aclosing(handle(_decode(method, data))) as responses:
                async for response in responses:
                    try:
                        await context.write(_encode(response))
                    except grpc.aio.BaseError:  # the caller is gone
                        return
        except Exception as error:
            _fail(method, context, error)

    return Route(method, grpc.unary_stream_rpc_method_handler(answer))


def _decode(method: Method[Request, Any], data: bytes) -> Request:
    try:
        return method.request.FromString(data)
    except DecodeError:
        raise RpcError(Code.INTERNAL, f"the request is not a {method.request.__name__}") from None


def _encode(response: Any) -> bytes:
    return response if isinstance(response, bytes) else bytes(response.SerializeToString())


def _fail(method: Method[Any, Any], context: Any, error: Exception) -> None:
    if not isinstance(error, RpcError):
        log.error("%s failed unexpectedly", method.name, exc_info=error)
        error = RpcError(Code.INTERNAL, f"{type(error).__name__}: {error}")
    context.set_code(error.code)
    context.set_details(
        encodable(error.message).encode()[:_MAX_ERROR_BYTES].decode(errors="ignore")
    )


class Server:
    """Serves routes at a path, whatever `:authority` its callers send."""

    def __init__(self, path: Path, server: grpc.aio.Server, identity: object) -> None:
        self.path = path
        self._server = server
        self._identity = identity

    @classmethod
    async def start(cls, path: Path, routes: Iterable[Route]) -> "Server":
        """Listen, replacing what is at `path`. Raises OSError, or ConfigError if it is too long.

        The socket is bound under a dot name, which kubelets ignore, and then renamed. So it serves
        from the moment it is seen, and grpc, which unlinks its address when it stops, cannot
        remove a successor's socket.
        """
        hidden = path.with_name(f".{os.urandom(3).hex()}")
        sockets.check_path(path)
        sockets.check_path(hidden)
        hidden.touch(exist_ok=False)  # unlike grpc, this says why a directory is unusable
        hidden.unlink(missing_ok=True)
        server = grpc.aio.server(handlers=_by_service(routes), options=_OPTIONS)
        try:
            server.add_insecure_port(sockets.target(hidden))
        except RuntimeError:
            raise OSError(f"cannot bind a socket in {path.parent}") from None
        starting = asyncio.create_task(server.start())
        try:
            await asyncio.shield(starting)  # grpc cannot stop a server whose start was cancelled
            identity = sockets.identity(hidden)
            hidden.rename(path)
        except BaseException:
            await asyncio.wait([starting])
            await asyncio.shield(server.stop(None))
            raise
        return cls(path, server, identity)

    def owns_path(self) -> bool:
        """Whether the file at `path` is still this server's socket."""
        return sockets.identity(self.path) == self._identity

    def unlink(self) -> None:
        """Take no new connections, and go on serving the open ones."""
        if self.owns_path():
            remove(self.path)

    async def stop(self, grace: float | None = None, *, unlink: bool = True) -> None:
        """Give calls in flight `grace` seconds. Without `unlink` it looks like a crash."""
        if unlink:
            self.unlink()
        await self._server.stop(grace)


def _by_service(routes: Iterable[Route]) -> list[Any]:
    services: dict[str, dict[str, Any]] = {}
    for route in routes:
        services.setdefault(route.method.service, {})[route.method.name] = route.handler
    return [grpc.method_handlers_generic_handler(*service) for service in services.items()]
