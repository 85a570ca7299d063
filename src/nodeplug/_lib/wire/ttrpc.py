"""ttrpc inside NRI's multiplexer, on a connection whose two ends both serve and make calls.

The socket carries frames, each a piece of one channel's stream. A channel's stream is a series of
ttrpc messages, which may span frames. Integers are big-endian. `encode` and `PacketReader` do that
with no I/O, and `TtrpcPeer` is one end of the connection.
"""

import asyncio
import itertools
import logging
import struct
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn, TypeAlias

from google.protobuf.message import DecodeError, Message

from nodeplug._lib.wire.errors import Code, RpcError
from nodeplug._lib.wire.messages import ttrpc_pb2 as ttrpc
from nodeplug._lib.wire.methods import MAX_MESSAGE_BYTES, Request, Response, Unary
from nodeplug._text import encodable

REQUEST, RESPONSE = 1, 2

_FRAME = struct.Struct(">II")  # channel, length
_MESSAGE = struct.Struct(">IIBB")  # length, stream, kind, flags
_MAX_FRAME_BYTES = _MESSAGE.size + MAX_MESSAGE_BYTES
_SENT_FRAME_BYTES = 4096  # Go's reader fails on a frame that is larger than its buffer


class FramingError(Exception):
    """The bytes break the protocol or its limits, so the connection is beyond use."""


class Packet(NamedTuple):
    channel: int
    stream: int
    kind: int
    body: bytes


def encode(packet: Packet) -> bytes:
    _check_length("message", len(packet.body), MAX_MESSAGE_BYTES)
    data = _MESSAGE.pack(len(packet.body), packet.stream, packet.kind, 0) + packet.body
    pieces = (data[at : at + _SENT_FRAME_BYTES] for at in range(0, len(data), _SENT_FRAME_BYTES))
    return b"".join(_FRAME.pack(packet.channel, len(piece)) + piece for piece in pieces)


class PacketReader:
    """It keeps at most one unfinished message for each channel, and skips other channels."""

    def __init__(self, channels: Collection[int]) -> None:
        self._streams = {channel: bytearray() for channel in channels}
        self._header = b""
        self._channel = 0
        self._left = 0  # of the current frame

    @property
    def buffered(self) -> int:
        return len(self._header) + sum(map(len, self._streams.values()))

    def feed(self, data: bytes) -> Iterator[Packet]:
        """The packets that `data` completes. A bad length raises FramingError at its header."""
        rest = memoryview(data)
        while rest:
            wanted = self._left or _FRAME.size - len(self._header)
            piece, rest = rest[:wanted], rest[wanted:]
            if not self._left:
                self._read_header(piece)
                continue
            self._left -= len(piece)
            if self._channel in self._streams:
                self._streams[self._channel] += piece
                yield from self._finished(self._channel)

    def _read_header(self, piece: memoryview) -> None:
        self._header += piece
        if len(self._header) == _FRAME.size:
            self._channel, self._left = _FRAME.unpack(self._header)
            self._header = b""
            _check_length("frame", self._left, _MAX_FRAME_BYTES)

    def _finished(self, channel: int) -> Iterator[Packet]:
        buffer = self._streams[channel]
        while len(buffer) >= _MESSAGE.size:
            length, stream, kind, _ = _MESSAGE.unpack_from(buffer)
            _check_length("message", length, MAX_MESSAGE_BYTES)
            if len(buffer) < (end := _MESSAGE.size + length):
                return
            body = bytes(buffer[_MESSAGE.size : end])
            del buffer[:end]
            yield Packet(channel, stream, kind, body)


def _check_length(what: str, length: int, limit: int) -> None:
    if length > limit:
        raise FramingError(f"a {what} has {length} bytes, and the limit is {limit}")


log = logging.getLogger(__name__)

Handlers: TypeAlias = Mapping[Unary[Any, Any], Callable[[Any], Awaitable[Message]]]

MAX_OPEN_CALLS = 16  # a runtime makes one at a time

_READ_BYTES = 64 * 1024
_MAX_ERROR_LENGTH = 2000
_CODES = {code.value[0]: code for code in Code}


class Disconnected(Exception):
    """The connection has ended. The text says how."""


class TtrpcPeer:
    """Serves `handlers` on the channel `serves`, and calls on the channel `calls`.

    A handler returns a message or raises RpcError. The end of the connection cancels it.
    """

    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        handlers: Handlers,
        *,
        serves: int,
        calls: int,
    ) -> None:
        self._reader = reader
        self._writer = writer
        self._handlers = {(m.service, m.name): (m, handle) for m, handle in handlers.items()}
        self._serves = serves
        self._calls = calls
        self._streams = itertools.count(1, 2)
        self._awaited: dict[int, asyncio.Future[bytes | None]] = {}
        self._answering: set[asyncio.Task[None]] = set()

    async def run(self) -> NoReturn:
        """Read until the connection ends, and then raise Disconnected."""
        packets = PacketReader([self._serves, self._calls])
        try:
            while data := await self._reader.read(_READ_BYTES):
                for packet in packets.feed(data):
                    await self._receive(packet)
                await self._writer.drain()  # or a peer that never reads would fill the memory
            raise Disconnected("the connection was closed")
        except FramingError as error:
            raise Disconnected(str(error)) from None
        except OSError as error:
            raise Disconnected(error.strerror or str(error)) from None
        finally:
            self.close()
            for task in self._answering:
                task.cancel()
            await asyncio.gather(*self._answering, return_exceptions=True)

    def close(self) -> None:
        self._writer.transport.abort()
        for answer in self._awaited.values():
            if not answer.done():
                answer.set_result(None)

    async def call(self, method: Unary[Request, Response], request: Request) -> Response:
        """Raises RpcError for an error of the peer's, and Disconnected. `run` must be running."""
        stream = next(self._streams)
        envelope = ttrpc.Request(
            service=method.service, method=method.name, payload=request.SerializeToString()
        )
        answer = self._awaited[stream] = asyncio.get_running_loop().create_future()
        try:
            sent = self._send(self._calls, stream, REQUEST, envelope)
            body = await answer if sent else None
        finally:
            del self._awaited[stream]
        if body is None:
            raise Disconnected(f"the connection was closed during {method.name}")
        try:
            response = ttrpc.Response.FromString(body)
            if code := response.status.code:
                text = response.status.message.decode(errors="replace")[:_MAX_ERROR_LENGTH]
                raise RpcError(_CODES.get(code, Code.UNKNOWN), text)
            return method.response.FromString(response.payload)
        except DecodeError:
            raise RpcError(Code.INTERNAL, f"the answer to {method.name} is malformed") from None

    async def _receive(self, packet: Packet) -> None:
        if (packet.channel, packet.kind) == (self._serves, REQUEST):
            if len(self._answering) >= MAX_OPEN_CALLS:
                await asyncio.wait(self._answering, return_when=asyncio.FIRST_COMPLETED)
            task = asyncio.create_task(self._answer(packet))
            self._answering.add(task)
            task.add_done_callback(self._answering.discard)
        elif (packet.channel, packet.kind) == (self._calls, RESPONSE):
            answer = self._awaited.get(packet.stream)
            if answer and not answer.done():
                answer.set_result(packet.body)

    async def _answer(self, packet: Packet) -> None:
        try:
            response = ttrpc.Response(payload=(await self._handle(packet)).SerializeToString())
        except RpcError as error:
            response = _failure(error.code, error.message)
        except Exception as error:
            log.exception("a ttrpc call failed unexpectedly")
            response = _failure(Code.INTERNAL, f"unexpected {type(error).__name__}; see the log")
        self._send(self._serves, packet.stream, RESPONSE, response)

    async def _handle(self, packet: Packet) -> Message:
        try:
            envelope = ttrpc.Request.FromString(packet.body)
            if not (found := self._handlers.get((envelope.service, envelope.method))):
                raise RpcError(Code.UNIMPLEMENTED, f"method {envelope.method}")
            method, handle = found
            request = method.request.FromString(envelope.payload)
        except DecodeError:
            raise RpcError(Code.INVALID_ARGUMENT, "the request is malformed") from None
        return await handle(request)

    def _send(self, channel: int, stream: int, kind: int, message: Message) -> bool:
        if self._writer.is_closing():
            return False
        packet = Packet(channel, stream, kind, message.SerializeToString())
        self._writer.write(encode(packet))
        return True


def _failure(code: Code, text: str) -> ttrpc.Response:
    message = encodable(text[:_MAX_ERROR_LENGTH]).encode()
    return ttrpc.Response(status=ttrpc.Status(code=code.value[0], message=message))
