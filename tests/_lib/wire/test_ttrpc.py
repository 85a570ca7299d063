import asyncio
import contextlib
import socket
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodeplug._lib.wire import nri
from nodeplug._lib.wire.errors import Code, RpcError
from nodeplug._lib.wire.messages import nri_pb2 as pb
from nodeplug._lib.wire.messages import ttrpc_pb2 as ttrpc
from nodeplug._lib.wire.methods import MAX_MESSAGE_BYTES
from nodeplug._lib.wire.ttrpc import (
    MAX_OPEN_CALLS,
    REQUEST,
    RESPONSE,
    Disconnected,
    FramingError,
    Packet,
    PacketReader,
    TtrpcPeer,
    encode,
)

packets = st.builds(
    Packet,
    channel=st.sampled_from([1, 2]),
    stream=st.integers(0, 2**32 - 1),
    kind=st.integers(0, 255),
    body=st.builds(bytes.__mul__, st.binary(max_size=20), st.sampled_from([1, 500])),
)


def frame(channel, data):
    return struct.pack(">II", channel, len(data)) + data


def cut(data, draw):
    ends = sorted(draw(st.lists(st.integers(0, len(data)), max_size=8)))
    return [data[a:b] for a, b in zip([0, *ends], [*ends, len(data)], strict=True)]


@given(st.lists(packets, max_size=6), st.data())
def test_packets_survive_any_framing_and_any_reads(sent, data):
    """The frames are made here, so that a mistake in `encode` cannot hide one in the reader."""
    waiting = {7: [b"\xff" * 12]}  # a channel that nobody reads
    for channel in (1, 2):
        stream = b"".join(
            struct.pack(">IIBB", len(p.body), p.stream, p.kind, 0) + p.body
            for p in sent
            if p.channel == channel
        )
        waiting[channel] = cut(stream, data.draw)
    order = data.draw(st.permutations([c for c, pieces in waiting.items() for _ in pieces]))
    wire = b"".join(frame(channel, waiting[channel].pop(0)) for channel in order)
    reader = PacketReader([1, 2])
    got = [packet for piece in cut(wire, data.draw) for packet in reader.feed(piece)]
    assert sorted(got, key=lambda p: p.channel) == sorted(sent, key=lambda p: p.channel)
    assert reader.buffered == 0


@given(packets)
def test_sent_frames_fit_the_buffer_of_gos_reader(packet):
    data = wire = encode(packet)
    while data:
        channel, length = struct.unpack_from(">II", data)
        assert channel == packet.channel and 0 < length <= 4096
        data = data[8 + length :]
    assert list(PacketReader([1, 2]).feed(wire)) == [packet]


@given(st.lists(st.binary(max_size=40) | st.builds(frame, st.integers(0, 3), st.binary())))
def test_noise_is_refused_or_kept_within_its_own_size(pieces):
    reader, delivered = PacketReader([1, 2]), 0
    with contextlib.suppress(FramingError):
        for piece in pieces:
            delivered += sum(len(packet.body) for packet in reader.feed(piece))
    assert reader.buffered + delivered <= sum(map(len, pieces))


@pytest.mark.parametrize(
    "header",
    [
        struct.pack(">II", 1, MAX_MESSAGE_BYTES + 11),
        frame(1, struct.pack(">IIBB", MAX_MESSAGE_BYTES + 1, 1, 1, 0)),
    ],
)
def test_an_excessive_length_is_refused_at_its_header(header):
    with pytest.raises(FramingError, match="the limit is"):
        list(PacketReader([1]).feed(header))


def test_the_largest_message_passes():
    packet = Packet(1, 1, 1, bytes(MAX_MESSAGE_BYTES))
    assert list(PacketReader([1]).feed(encode(packet))) == [packet]


@contextlib.asynccontextmanager
async def peer_and_raw_end(handlers):
    ours, theirs = socket.socketpair()
    peer = TtrpcPeer(*await asyncio.open_connection(sock=ours), handlers, serves=1, calls=2)
    reader, writer = await asyncio.open_connection(sock=theirs)
    running, packets, received = asyncio.create_task(peer.run()), PacketReader([1, 2]), []

    async def receive():
        while not received:
            received.extend(packets.feed(await reader.read(65536)))
        return received.pop(0)

    try:
        yield peer, running, writer, receive
    finally:
        writer.close()
        await asyncio.gather(running, return_exceptions=True)


def request(stream, method, payload=b""):
    envelope = ttrpc.Request(service=nri.CONFIGURE.service, method=method, payload=payload)
    return encode(Packet(1, stream, REQUEST, envelope.SerializeToString()))


async def test_each_bad_request_gets_its_own_error_and_serving_goes_on(caplog):
    async def configure(message):
        if message.runtime_name == "crash":
            raise ValueError("secret")
        if message.runtime_name:
            raise RpcError(Code.UNKNOWN, "no \udc80" + "x" * 10_000)
        return pb.ConfigureResponse(events=7)

    def named(name):
        return pb.ConfigureRequest(runtime_name=name).SerializeToString()

    cases = [
        (encode(Packet(1, 1, REQUEST, b"\xff")), 3),
        (request(3, "Configure", b"\x12\x01\xff"), 3),
        (request(5, "CreateContainer"), 12),
        (request(7, "Configure", named("crash")), 13),
        (request(9, "Configure", named("refuse")), 2),
        (encode(Packet(2, 1, RESPONSE, b"")) + request(11, "Configure"), 0),
    ]
    async with peer_and_raw_end({nri.CONFIGURE: configure}) as (_, _, writer, receive):
        for number, (data, code) in enumerate(cases):
            writer.write(data)
            packet = await receive()
            response = ttrpc.Response.FromString(packet.body)
            assert (packet[:3], response.status.code) == ((1, 2 * number + 1, 2), code)
            assert len(packet.body) < 3000 and b"secret" not in packet.body
    assert response.payload == b"\x10\x07"
    assert "secret" in caplog.text


async def test_a_flood_of_calls_waits_its_turn():
    running, most, release = 0, 0, asyncio.Event()

    async def configure(message):
        nonlocal running, most
        running += 1
        most = max(most, running)
        if running == MAX_OPEN_CALLS:
            asyncio.get_running_loop().call_soon(release.set)
        await release.wait()
        running -= 1
        return pb.ConfigureResponse()

    async with peer_and_raw_end({nri.CONFIGURE: configure}) as (_, _, writer, receive):
        writer.write(b"".join(request(stream, "Configure") for stream in range(1, 200, 2)))
        assert {(await receive()).stream for _ in range(100)} == set(range(1, 200, 2))
    assert most == MAX_OPEN_CALLS


@pytest.mark.parametrize(
    ("answer", "error", "text"),
    [
        (b"\x0a\x06\x08\x63\x12\x02n\xff", RpcError, "code = Unknown desc = n\ufffd"),
        (b"\xff", RpcError, "malformed"),
        (None, Disconnected, "closed during RegisterPlugin"),
    ],
)
async def test_a_call_fails_clearly(answer, error, text):
    async with peer_and_raw_end({}) as (peer, running, writer, receive):
        call = asyncio.create_task(peer.call(nri.REGISTER_PLUGIN, pb.RegisterPluginRequest()))
        assert (await receive())[:3] == (2, 1, REQUEST)
        packet = Packet(2, 1, RESPONSE, answer)
        writer.write(encode(packet) if answer else b"\xff" * 8)
        with pytest.raises(error, match=text):
            await call
        if answer is None:
            with pytest.raises(Disconnected, match="a frame has 4294967295 bytes"):
                await running
