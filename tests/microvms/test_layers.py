import tempfile
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from hutch.runtimes.microvm import layers, memory

PAGE, PAGES = 4096, 12
# For each save, the pages that have changed and the byte that each is now full of. Zero is a change like any other.
SAVES = st.lists(st.dictionaries(st.integers(0, PAGES - 1), st.integers(0, 3)), min_size=1, max_size=20)


@given(SAVES)
def test_each_saved_state_stacks_to_the_memory_of_its_moment(saves):
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as source:
        (machine := Path(scratch, "machine")).mkdir()
        now, states = bytearray(PAGES * PAGE), {}
        for number, changes in enumerate(saves):
            for page, value in changes.items():
                now[page * PAGE : (page + 1) * PAGE] = bytes([value]) * PAGE
            source.seek(0)
            source.write(now)
            source.flush()
            ranges = layers.joined((page * PAGE, (page + 1) * PAGE) for page in sorted(changes))
            memory.add_layer(machine, source.fileno(), len(now), ranges)
            (state := Path(scratch, str(number))).mkdir()
            memory.hand_over(machine, len(now), state)
            states[state] = bytes(now)
        for state, expected in states.items():
            assert memory.can_build_on(state)
            memory.stack_layers(state)
            assert (state / memory.STACKED).read_bytes() == expected
