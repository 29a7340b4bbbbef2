import os
import tempfile

from hypothesis import given
from hypothesis import strategies as st

from hutch.guest.framing import Kind
from hutch.guest.output import Output, Spool

writes = st.lists(
    st.tuples(st.integers(0, 2), st.sampled_from([Kind.STDOUT, Kind.STDERR]), st.binary(min_size=1, max_size=300)),
    max_size=40,
)


@given(writes, st.integers(0, 3000), st.sampled_from([0, 2000, 1 << 30]), st.integers(0, 1000))
def test_what_is_retained_is_what_was_written_and_within_the_budgets(writes, memory, disk, start):
    with tempfile.TemporaryDirectory() as scratch:
        spool = Spool(directory := os.open(scratch, os.O_DIRECTORY), memory, disk)
        outputs, written = [Output(spool) for _ in range(3)], [[], [], []]
        for which, kind, data in writes:
            outputs[which].append(kind, data)
            written[which] += [(kind, byte) for byte in data]
        assert sum(output.in_memory for output in outputs) <= memory
        assert sum(output.on_disk for output in outputs) <= disk
        for output, expected in zip(outputs, written, strict=True):
            offset, seen = start, 0
            while pieces := output.read(offset):
                for at, kind, data in pieces:
                    assert at >= offset
                    assert [(kind, byte) for byte in data] == expected[at : at + len(data)]
                    offset, seen = at + len(data), seen + len(data)
            assert disk < 1 << 30 or seen == len(expected[start:])
            spool.release(output)
        assert os.listdir(scratch) == []
        os.close(directory)
