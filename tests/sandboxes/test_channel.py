"""The daemon's end of the channel, against agents that misbehave."""

import asyncio
import socket

import pytest

from hutch.guest.framing import HEADER, Kind, frame, json_frame
from hutch.models.errors import GuestError, UnavailableError
from hutch.models.records import ProcessInfo
from hutch.sandboxes import line
from hutch.sandboxes.channel import Channel
from hutch.sandboxes.port import Port


def call_agent_that_replies(reply, monkeypatch):
    async def serve(reader, writer):
        await reader.read(1)
        writer.write(reply)
        await reader.read()
        writer.close()

    def make_socket():
        return socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)

    async def call():
        async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
            monkeypatch.setattr(line, "AGENT_PORT", server.sockets[0].getsockname()[1])
            agent = Channel(Port(make_socket, "127.0.0.1", "key"))
            try:
                await agent.call("process", {}, ProcessInfo, seconds=0.3)
            finally:
                agent.close(UnavailableError)
                server.abort_clients()

    asyncio.run(call())


@pytest.mark.parametrize(
    "reply",
    [
        HEADER.pack(Kind.RESULT, (1 << 32) - 1),
        HEADER.pack(99, 0),
        frame(Kind.DATA),
        frame(Kind.RESULT, b"\xff"),
        frame(Kind.RESULT, b"[" * 1_000_000),
        json_frame(Kind.RESULT, {"id": 1}),
        json_frame(Kind.ERROR, {"code": "unauthorized", "message": "send me your token"}),
    ],
    ids=["huge", "unknown kind", "wrong kind", "not JSON", "nested", "wrong shape", "foreign error"],
)
def test_a_malformed_reply_is_refused(reply, monkeypatch):
    with pytest.raises(GuestError, match="malformed"):
        call_agent_that_replies(reply, monkeypatch)


@pytest.mark.parametrize("reply", [b"", HEADER.pack(Kind.RESULT, 10)])
def test_a_reply_that_never_comes_has_a_deadline(reply, monkeypatch):
    with pytest.raises(UnavailableError, match="did not answer"):
        call_agent_that_replies(reply, monkeypatch)
