import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.daemon import eventually
from support.tasks import GATE, events, let_go, outcome, output, run, submit, until_output

from hutch import InvalidError

pytestmark = pytest.mark.slow


def test_every_follower_gets_every_byte_in_order_and_can_resume(daemon):
    task = submit(r"seq 50000; printf '\xff\0' >&2; sleep 0.1; echo end")
    with ThreadPoolExecutor(12) as threads:
        entries, *others = threads.map(lambda _: list(task.logs()), range(12))
    assert all(other == entries for other in others)
    printed = {name: b"".join(e.data for e in entries if e.stream == name) for name in ("stdout", "stderr")}
    assert printed == {"stdout": b"".join(b"%d\n" % n for n in range(1, 50001)) + b"end\n", "stderr": b"\xff\0"}
    cursor = entries[-4].cursor
    assert list(task.logs(cursor)) == entries[-3:]
    reply = daemon.http.get(f"/tasks/{task.id}/logs", headers={"Last-Event-ID": str(cursor)})
    assert reply.headers["content-type"].startswith("text/event-stream")
    assert (reply.text.count("\nid: "), reply.text.count("\nevent: end\n")) == (3, 1)
    for wrong in (cursor + 1, 1 << 40):
        with pytest.raises(InvalidError, match="not a cursor"):
            list(task.logs(wrong))


def test_a_character_that_is_split_comes_whole(daemon):
    task = run(r"printf 'a\xe6\x97'; echo between >&2; sleep 0.1; printf '\xa5b'")
    assert [entry.text for entry in task.logs(streams=["stdout"])] == ["a", "日b"]


def test_a_slow_follower_is_dropped_and_counted_and_holds_up_nobody(daemon):
    before, task = daemon.status()["followers_dropped"], submit(f"head -c 8M /dev/zero | tr '\\0' x; echo up; {GATE}")
    with socket.socket(socket.AF_UNIX) as slow:
        slow.connect(str(daemon.home / "hutch.sock"))
        slow.sendall(f"GET /api/v1/tasks/{task.id}/logs?follow=1 HTTP/1.1\r\nHost: h\r\n\r\n".encode())
        until_output(task, "up")
        eventually(lambda: daemon.status()["followers_dropped"] == before + 1)
        assert len(slow.makefile("rb").read()) < 8 << 20
    let_go(task)
    assert (outcome(task), len(output(task))) == (("completed", None), (8 << 20) + 3)


def test_a_torn_log_is_mended_and_a_log_has_a_limit(daemon_with):
    daemon = daemon_with('max_log = "1M"')
    task = submit(f"seq 3; {GATE}; echo 4")
    until_output(task, "3")
    daemon.kill()
    (log,) = daemon.home.glob("tasks/*/log")
    os.truncate(log, log.stat().st_size - 2)
    daemon.start()
    let_go(task)
    assert (outcome(task), output(task)) == (("completed", None), "1\n2\n3\n4\n")
    loud = run("head -c 20M /dev/zero")
    assert (outcome(loud), events(loud, "gap")) == (("completed", None), ["The log is at its limit of 1M."])
    assert 1 << 20 <= len(output(loud)) + 1000 < 3 << 20
