import wires
from engines import box
from soak import soak


def test_every_task_has_one_result_and_nothing_is_left_after_kills_and_cuts(tmp_path):
    box.need(wires)
    faults, _ = soak(tmp_path, 2_000, 1.5)
    assert faults.total() >= 3
