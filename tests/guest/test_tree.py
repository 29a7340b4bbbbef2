import contextlib
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hutch.guest.tree import DIRECTORY, ENTRY, FILE, HARDLINK, LEAVE, MAX_DEPTH, SYMLINK, Tally, TreeError
from hutch.guest.tree.pack import pack
from hutch.guest.tree.unpack import Unpacker

names = st.binary(min_size=1, max_size=6).filter(lambda n: n not in (b".", b"..") and not {0, ord("/")} & set(n))
trees = st.dictionaries(
    names, st.recursive(st.binary(), lambda inner: st.dictionaries(names, inner), max_leaves=6), max_size=4
)


def entry(kind, name=b"", content=b""):
    return ENTRY.pack(kind, 0o777, 0, len(content), len(name)) + name + content


def unpack(stream, destination, step=1 << 20, **options):
    with contextlib.closing(Unpacker(str(destination), "name", **options)) as unpacker:
        for start in range(0, len(stream), step):
            unpacker.feed(stream[start : start + step])
        unpacker.finish()


def write(path, tree):
    if isinstance(tree, bytes):
        path.write_bytes(tree)
    else:
        path.mkdir()
        for name, below in tree.items():
            write(path / os.fsdecode(name), below)


def read(path):
    return {os.fsencode(below.name): read(below) for below in path.iterdir()} if path.is_dir() else path.read_bytes()


@given(trees, st.integers(1, 64))
def test_a_tree_survives_however_its_stream_is_cut(tree, step):
    with tempfile.TemporaryDirectory() as scratch:
        write(source := Path(scratch, "source"), tree)
        unpack(b"".join(pack(str(source), Tally())), copy := Path(scratch, "copy"), step)
        assert read(copy) == tree


@given(st.data())
def test_no_stream_touches_anything_outside_its_destination(data):
    with tempfile.TemporaryDirectory() as scratch:
        write(outside := Path(scratch, "outside"), {b"a": b"untouched"})
        before = outside.stat().st_mode, (outside / "a").stat()[:4]
        name = st.sampled_from([b"a", b"b", b"a", b"b", b"..", b"../outside/a", b"b/a", bytes(outside / "a")])
        target = st.sampled_from([b"../outside", b"../outside/a", bytes(outside), bytes(outside / "a"), b"a", b"b/a"])
        kind = st.sampled_from([FILE, SYMLINK, HARDLINK])
        entries = (
            st.builds(entry, kind, name, target) | st.builds(entry, st.just(DIRECTORY), name) | st.just(entry(LEAVE))
        )
        for stream in data.draw(st.lists(st.lists(entries, max_size=6), max_size=3)):
            with contextlib.suppress(TreeError, OSError):
                unpack(b"".join([entry(DIRECTORY), *stream, entry(LEAVE)]), Path(scratch, "destination"))
        assert set(os.listdir(scratch)) <= {"outside", "destination"}
        assert read(outside) == {b"a": b"untouched"}
        assert (outside.stat().st_mode, (outside / "a").stat()[:4]) == before


def test_a_stream_that_ends_early_leaves_no_part_of_a_file(tmp_path):
    with pytest.raises(TreeError, match="ended before"):
        unpack((entry(DIRECTORY) + entry(FILE, b"file", bytes(100)))[:-1], tmp_path)
    assert os.listdir(tmp_path) == []


def test_a_retry_finishes_the_directories_that_the_first_attempt_made(tmp_path):
    stream = ENTRY.pack(DIRECTORY, 0o551, 0, 0, 0) + entry(FILE, b"file", bytes(100)) + entry(LEAVE)
    unfinished = set()
    with pytest.raises(TreeError):
        unpack(stream[:-50], tmp_path / "tree", unfinished=unfinished)
    unpack(stream, tmp_path / "tree", unfinished=unfinished)
    assert (tmp_path / "tree").stat().st_mode & 0o777 == 0o551


def test_a_tree_that_is_too_deep_is_refused(tmp_path):
    with pytest.raises(TreeError, match="deep"):
        unpack(entry(DIRECTORY) + entry(DIRECTORY, b"d") * (MAX_DEPTH + 1), tmp_path)
