import signal

import pytest

from engines import postgres
from support import network_namespaces
from support.clusters import until
from support.standby_servers import StandbyServers


@pytest.fixture
def site(need, tmp_path):
    need(postgres)
    need(network_namespaces)
    with StandbyServers(tmp_path) as made:
        made.start_work()
        yield made


def test_a_standby_takes_over_after_a_kill_and_a_cut_and_no_task_is_lost_or_rerun(site):
    site.servers["one"].kill("server")
    site.seconds_until_work_resumes()
    site.stand_by("one")
    site.network.cut("two")
    site.seconds_until_work_resumes()
    assert any("starting again" in line for line in site.log("two"))
    site.network.heal("two")
    until(lambda: "another server is using" in site.log("two")[-1])
    site.check_that_each_call_ran_once()


def test_a_frozen_server_is_deposed_and_the_database_may_restart(site):
    frozen = site.servers["one"].server
    frozen.send_signal(signal.SIGSTOP)
    until(lambda: any("serving" in line for line in site.log("two")))
    frozen.send_signal(signal.SIGCONT)
    until(lambda: "standing by" in site.log("one")[-1])
    site.seconds_until_work_resumes()
    site.postgres.crash()
    site.postgres.start()
    site.seconds_until_work_resumes()
    site.check_that_each_call_ran_once()
