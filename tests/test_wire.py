import asyncio
import socket

import pytest
import uvloop

from hutch.wire import SocketWire, end


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_a_receive_that_is_cancelled_at_any_moment_loses_nothing(run):
    async def heard_after(turns):
        ours, theirs = socket.socketpair()
        with ours, theirs:
            first = asyncio.create_task((wire := SocketWire(ours)).receive())
            await asyncio.sleep(0.001)
            theirs.sendall(b"precious")
            theirs.close()
            for _ in range(turns):
                await asyncio.sleep(0)
            await end(first)
            return await wire.receive() if first.cancelled() else first.result()

    assert {run(heard_after(turns)) for turns in range(6)} == {b"precious"}
