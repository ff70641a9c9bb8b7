import pytest

from stagestorm.judge.recovery import DEFAULT_PATIENCE_S
from stagestorm.plan.loader import load_plan
from stagestorm.plan.ready import ready_group


@pytest.mark.parametrize("path", ready_group("missions"), ids=lambda path: path.stem)
def test_a_mission_watches_long_enough_after_its_faults_to_outlast_a_stall(path):
    outline = load_plan(path).outline
    ends_s = [fault.end_s for fault in outline.faults if fault.end_s < outline.duration_s]
    assert outline.duration_s - max(ends_s, default=0) >= DEFAULT_PATIENCE_S
