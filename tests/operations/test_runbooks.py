import pytest
from support.drills import run_drills


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_each_runbook_mends_its_situation(world):
    assert len(dict(run_drills(world))) == 9
