"""HTTP/1.1 over TLS on loopback, with bounds on everything that a client controls."""

import asyncio
import contextlib
import ssl
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import dataclass

import h11

HOST = "127.0.0.1"
MAX_BODY = 3 * 2**20  # as kube-apiserver
_MAX_HEAD = 64 * 1024
_MAX_CONNECTIONS = 512
_BODY_SECONDS = 60


@dataclass(frozen=True)
class HttpRequest:
    method: str
    target: str
    headers: Mapping[str, str]  # names in lower case
    body: bytes | None = b""  # None: larger than MAX_BODY


@dataclass(frozen=True)
class Response:
    status: int
    body: bytes | AsyncGenerator[bytes, None]
    content_type: str = "application/json"
    warnings: Sequence[str] = ()


class HttpServer:
    def __init__(self, respond: Callable[[HttpRequest], Response]) -> None:
        self._respond = respond
        self._connections: dict[asyncio.Task[None], asyncio.StreamWriter] = {}
        self._listener: asyncio.Server | None = None

    async def start(self, port: int, context: ssl.SSLContext) -> int:
        """Listen on `port`, or on a free one if it is 0, and return it."""
        self._listener = await asyncio.start_server(
            self._accept, HOST, port, ssl=context, backlog=_MAX_CONNECTIONS
        )
        return int(self._listener.sockets[0].getsockname()[1])

    async def stop(self) -> None:
        if self._listener:
            self._listener.close()
            self._listener = None
        for task, writer in self._connections.items():
            writer.transport.abort()
            task.cancel()
        if self._connections:
            await asyncio.wait(self._connections)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # A handshake can finish after stop().
        if self._listener is None or len(self._connections) >= _MAX_CONNECTIONS:
            writer.transport.abort()
            return
        task = asyncio.create_task(_Connection(reader, writer).serve(self._respond))
        self._connections[task] = writer
        task.add_done_callback(self._connections.pop)


class _Connection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._http = h11.Connection(h11.SERVER, max_incomplete_event_size=_MAX_HEAD)

    async def serve(self, respond: Callable[[HttpRequest], Response]) -> None:
        try:
            while request := await self._receive():
                await self._answer(respond(request), head_only=request.method == "HEAD")
                if self._http.our_state is not h11.DONE or self._http.their_state is not h11.DONE:
                    break
                self._http.start_next_cycle()
            self._writer.close()
            await self._writer.wait_closed()  # or the end of a large reply would be cut off
        except h11.RemoteProtocolError as error:
            with contextlib.suppress(OSError, h11.LocalProtocolError):
                await self._answer(Response(error.error_status_hint, b"", "text/plain"))
        except OSError:
            pass  # the client went away, or sent its body too slowly
        finally:
            self._writer.transport.abort()

    async def _next_event(self) -> object:
        while (event := self._http.next_event()) is h11.NEED_DATA:
            self._http.receive_data(await self._reader.read(2**16))
        return event

    async def _receive(self) -> HttpRequest | None:
        head = await self._next_event()
        if not isinstance(head, h11.Request):
            return None
        if self._http.they_are_waiting_for_100_continue:
            await self._send(h11.InformationalResponse(status_code=100, headers=[]))
        body = bytearray()
        async with asyncio.timeout(_BODY_SECONDS):
            # The rest of a large body is read and dropped, or the client would miss the refusal.
            while isinstance(event := await self._next_event(), h11.Data):
                if len(body) <= MAX_BODY:
                    body += event.data
        return HttpRequest(
            head.method.decode(),
            head.target.decode("latin-1"),
            {name.decode(): value.decode("latin-1") for name, value in head.headers},
            bytes(body) if len(body) <= MAX_BODY else None,
        )

    async def _answer(self, response: Response, *, head_only: bool = False) -> None:
        body = response.body
        headers = [("Content-Type", response.content_type)]
        headers += [("Warning", warning) for warning in response.warnings]
        if isinstance(body, bytes):
            headers.append(("Content-Length", str(len(body))))
            head = h11.Response(status_code=response.status, headers=headers)
            await self._send(head, h11.Data(b"" if head_only else body), h11.EndOfMessage())
            return
        await self._send(h11.Response(status_code=response.status, headers=headers))
        # A client that watches sends nothing more, so anything readable is its leaving.
        tasks = [asyncio.create_task(self._stream(body)), asyncio.create_task(self._reader.read(1))]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            streamed, left = await asyncio.gather(*tasks, return_exceptions=True)
        if isinstance(streamed, Exception):
            raise streamed
        if not isinstance(left, asyncio.CancelledError):
            raise ConnectionResetError
        await self._send(h11.EndOfMessage())

    async def _stream(self, chunks: AsyncGenerator[bytes, None]) -> None:
        async with contextlib.aclosing(chunks):
            async for chunk in chunks:
                await self._send(h11.Data(chunk))

    async def _send(self, *events: h11.Event) -> None:
        self._writer.write(b"".join(self._http.send(event) or b"" for event in events))
        await self._writer.drain()
