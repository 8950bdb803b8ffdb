from support import network_namespaces
from support.soak import soak


def test_every_task_has_one_result_and_nothing_is_left_after_every_kind_of_fault(need, tmp_path):
    need(network_namespaces)
    faults, _ = soak(tmp_path, 4_000, 0.2)
    assert len(+faults) == 9
