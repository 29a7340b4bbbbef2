import pytest
from support.chaos import run_chaos


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_short_run_of_chaos(world):
    happened = run_chaos(world, seed=1, count=8)
    assert (happened["completed"], happened["failed"], happened["cancelled"]) == (4, 3, 1)
    assert all(happened[fault] for fault in ("kill daemon", "kill sandbox", "fill disk", "upset git"))
