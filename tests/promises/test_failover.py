import signal

import pytest

from engines import box, postgres
from support import network_namespaces
from support.clusters import until
from support.failover_pair import Pair


@pytest.fixture
def pair(tmp_path):
    box.need(postgres)
    box.need(network_namespaces)
    with Pair(tmp_path) as made:
        made.start_work()
        yield made


def test_a_standby_takes_over_after_a_kill_and_a_cut_and_no_task_is_lost_or_rerun(pair):
    pair.servers["one"].kill("server")
    pair.seconds_until_work_resumes()
    pair.stand_by("one")
    pair.wires.cut("two")
    pair.seconds_until_work_resumes()
    assert any("starting again" in line for line in pair.log("two"))
    pair.wires.heal("two")
    until(lambda: "another server is using" in pair.log("two")[-1])
    pair.check_that_each_call_ran_once()


def test_a_frozen_server_is_deposed_and_the_database_may_restart(pair):
    frozen = pair.servers["one"].server
    frozen.send_signal(signal.SIGSTOP)
    until(lambda: any("serving" in line for line in pair.log("two")))
    frozen.send_signal(signal.SIGCONT)
    until(lambda: "standing by" in pair.log("one")[-1])
    pair.seconds_until_work_resumes()
    pair.postgres.crash()
    pair.postgres.start()
    pair.seconds_until_work_resumes()
    pair.check_that_each_call_ran_once()
