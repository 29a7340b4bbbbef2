import asyncio
import inspect
import io
import os
from datetime import timedelta

import pytest
from support.daemon import eventually

import hutch
from hutch import AsyncSandbox, InvalidError, Sandbox, UnreachableError


@pytest.mark.parametrize("name", ["Sandbox", "Process", "Files", "Watch", "Pools", "Snapshot", "Images", "Task"])
def test_the_blocking_and_asynchronous_classes_match(name):
    def methods(kind):
        found = {name: getattr(kind, name) for name in dir(kind) if not name.startswith("_")}
        return {name: list(inspect.signature(each).parameters) for name, each in found.items() if callable(each)}

    assert methods(getattr(hutch, name)) == methods(getattr(hutch, f"Async{name}"))


@pytest.mark.slow
def test_the_asynchronous_client_does_the_whole_job(daemon, tmp_path):
    data = os.urandom(5 << 20)
    (tmp_path / "in").write_bytes(data)

    def failing():
        yield bytes(2 << 20)
        raise KeyError

    async def job():
        async with await AsyncSandbox.create() as sandbox:
            results = await asyncio.gather(*(sandbox.run(f"echo {n}") for n in range(10)))
            assert [result.stdout for result in results] == [f"{n}\n" for n in range(10)]
            await sandbox.files.upload(tmp_path / "in", "a?b%20c")
            await sandbox.files.download("a?b%20c", tmp_path / "out")
            assert await sandbox.files.read("a?b%20c") == data
            with pytest.raises(KeyError):
                await sandbox.files.write("never", failing())
            with pytest.raises(IsADirectoryError):
                await sandbox.files.write("/tmp", data * 4)
            process = await sandbox.start("cat")
            await process.write("in")
            await process.close_stdin()
            assert [chunk.text async for chunk in process.output()] == ["in"]
        return (await sandbox.info()).state

    assert [asyncio.run(job()) for _ in range(2)] == ["destroyed"] * 2
    assert (tmp_path / "out").read_bytes() == data


@pytest.mark.slow
def test_cancelling_a_run_kills_its_command(sandbox):
    async def impatient():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for((await AsyncSandbox.get(sandbox.id)).run("sleep 600"), 1)

    asyncio.run(impatient())
    assert sandbox.processes()[0].signal == 9


@pytest.mark.slow
def test_an_asynchronous_call_carries_on_through_a_restart(daemon, sandbox):
    def restart():
        eventually(sandbox.processes)
        daemon.restart()

    async def job():
        running = (await AsyncSandbox.get(sandbox.id)).run("echo a; sleep 2; echo b")
        return (await asyncio.gather(running, asyncio.to_thread(restart)))[0]

    assert asyncio.run(job()).stdout == "a\nb\n"


def test_the_blocking_client_works_inside_an_event_loop(sandbox):
    async def notebook_cell():
        return [chunk.text for chunk in sandbox.start("echo hi").output()]

    assert asyncio.run(notebook_cell()) == ["hi\n"]


def test_arguments_are_taken_as_people_write_them_or_refused_by_name(sandbox):
    assert sandbox.run(("echo", b"x"), timeout=timedelta(minutes=1), max_output="1M").stdout == "x\n"
    sandbox.files.write("file", ["a", b"b"])
    assert sandbox.files.read("file", max_size="1k") == b"ab"
    for attempt, complaint in [
        (lambda: sandbox.run(None), "command"),
        (lambda: sandbox.run("cat", stdin=io.BytesIO()), "stdin"),
        (lambda: sandbox.run("true", max_output=-1), "size"),
        (lambda: sandbox.run({"true"}), "set"),
        (lambda: sandbox.files.write("file", "", mode="755"), "mode"),
        (lambda: sandbox.files.write("file", [1]), "content"),
    ]:
        with pytest.raises(InvalidError, match=complaint):
            attempt()


def test_no_daemon_is_said_at_once():
    with pytest.raises(UnreachableError, match="hutch serve"):
        Sandbox.create()
    with pytest.raises(InvalidError, match="not a daemon's URL"):
        Sandbox.create(url="localhost:8122")
