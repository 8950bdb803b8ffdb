"""Submitting, each way in which a job ends, and callbacks."""

# ruff: noqa: F821  (jobs use the globals that a node gives them)

import http.client
import logging
import threading
import time

import pytest

import rota.dispy as dispy
from rota.dispy import DispyJob, DispyNode

from support.clusters import until


def power(base, exponent=2):
    return base**exponent


def held(gate, result=None):
    while not os.path.exists(gate):
        time.sleep(0.01)
    return result


def running(cluster, *args):
    job = cluster.submit(*args)
    until(lambda: job.status == DispyJob.Running)
    return job


def test_the_statuses_have_dispys_numbers():
    names = "Created", "Running", "ProvisionalResult", "Cancelled", "Terminated", "Abandoned", "Finished"
    assert [getattr(DispyJob, name) for name in names] == [5, 6, 7, 8, 9, 10, 11]
    assert (DispyNode.Initialized, DispyNode.Closed, DispyNode.AvailInfo) == (4, 16, 17)
    assert (dispy.config.DispyPort, dispy.config.HTTPServerPort, dispy.config.MsgTimeout) == (9700, 8181, 10)
    assert (dispy.logger.DEBUG, dispy.logger.INFO) == (logging.DEBUG, logging.INFO)


def test_a_job_that_returns_is_finished_and_has_its_output(make):
    def talk(word):
        print(word)
        print(word.upper(), file=sys.stderr)
        return {word: dispy_node_ip_addr}

    before, job = time.time(), make(talk).submit("hi")
    assert job() == job.result == {"hi": job.ip_addr}
    assert (job.status, job.stdout, job.stderr, job.exception) == (DispyJob.Finished, "hi\n", "HI\n", None)
    assert before <= job.submit_time <= job.start_time <= job.end_time <= time.time()
    assert job(clear=True) and not job.finish.is_set()
    with pytest.raises(AttributeError):
        job.note = 1


@pytest.mark.parametrize(
    ("how", "said"),
    [
        ("raise", "return 1 // 0"),
        ("exit", "SystemExit: 3"),
        ("crash", "SIGSEGV"),
        ("unpicklable", "cannot pickle"),
    ],
)
def test_a_job_that_fails_is_terminated_and_calling_it_does_not_raise(make, how, said):
    def fail(how):
        if how == "raise":
            return 1 // 0
        if how == "exit":
            sys.exit(3)
        if how == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        return threading.Lock() if how else "fine"

    cluster = make(fail)
    job = cluster.submit(how)
    assert job() is None and job.status == DispyJob.Terminated and said in job.exception
    assert cluster.submit(None)() == "fine"


def test_ids_count_up_unless_given_and_zero_is_not_an_id(make):
    cluster = make(power)
    first, named, zero = (
        cluster.submit(2),
        cluster.submit_job_id("a", 2, exponent=3),
        cluster.submit_job_id(0, 3),
    )
    assert (named.id, zero.id) == ("a", first.id + 1)
    first.id = ["anything"]
    assert [job() for job in (first, named, zero)] == [4, 8, 9] and len({first, named, zero}) == 3
    assert cluster.name == "power"


def test_submit_gives_none_for_what_cannot_be_sent(make, logged):
    cluster = make(power)
    assert cluster.submit(threading.Lock()) is None
    assert cluster.submit(2, dispy_job_depends=["missing.txt"]) is None
    assert cluster.submit_node("no..node", 2) is None
    assert cluster.close() is True and cluster.close() is None
    assert cluster.submit(2) is None
    assert all(words in logged.text for words in ("cannot pickle", "missing.txt", "no..node", "is closed"))


def test_large_arguments_and_results_travel(make):
    def doubled(data):
        return data * 2

    assert make(doubled).submit(b"x" * 3_000_000)() == b"x" * 6_000_000


def test_cancelling_a_queued_job_a_running_one_and_one_that_has_ended(make, tmp_path):
    heard = []
    cluster = make(held, nodes=[("east", None, 1)], cluster_status=lambda *event: heard.append(event))
    busy, queued = running(cluster, str(tmp_path / "never")), cluster.submit("/")
    assert cluster.cancel(queued) == 0 and queued.status == DispyJob.Cancelled
    assert queued() is None and queued.status == DispyJob.Cancelled
    assert cluster.cancel(busy) == 0 and busy.status in (DispyJob.Cancelled, DispyJob.Terminated)
    assert busy() is None and busy.status == DispyJob.Terminated and "KeyboardInterrupt" in busy.exception
    assert [cluster.cancel(job) for job in (busy, queued, None)] == [-1] * 3
    until(lambda: (DispyJob.Cancelled, None, queued) in heard)


def test_a_cancelled_job_that_catches_the_interrupt_is_finished(make, tmp_path):
    def stubborn(gate):
        try:
            dispy_provisional_result("begun")
            time.sleep(600)
        except KeyboardInterrupt:
            return held(gate, "best so far")

    cluster = make(stubborn, depends=[held])
    job = cluster.submit(str(tmp_path / "gate"))
    until(lambda: job.result == "begun")
    assert cluster.cancel(job) == 0 and job.status == DispyJob.Cancelled and not job.finish.is_set()
    (tmp_path / "gate").touch()
    assert job() == "best so far" and job.status == DispyJob.Finished


@pytest.mark.slow
def test_a_cancelled_job_that_ignores_the_interrupt_is_killed(make):
    def deaf():
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        dispy_provisional_result("begun")
        time.sleep(600)

    cluster = make(deaf)
    job = cluster.submit()
    until(lambda: job.result == "begun")
    cluster.cancel(job)
    assert job.finish.wait(30) and (job.status, job.result) == (DispyJob.Terminated, None)


def test_both_callbacks_hear_each_step_in_order_on_one_thread(make):
    def count():
        return [dispy_provisional_result(step) for step in (1, 2)]

    of_jobs, of_cluster, threads = [], [], set()

    def job_status(job):
        threads.add(threading.current_thread())
        of_jobs.append((job.status, job.result))

    def cluster_status(status, node, job):
        threads.add(threading.current_thread())
        of_cluster.append((status, node and node.name, job and job.result))

    cluster = make(count, ["east"], [], job_status, cluster_status)
    until(lambda: of_cluster)
    assert cluster.submit()() == [0, 0]
    cluster.shutdown()
    assert of_jobs == [(7, 1), (7, 2), (11, [0, 0])]
    assert of_cluster == [
        *[(4, "east", None), (5, None, None), (6, "east", None)],
        *[(7, "east", 1), (7, "east", 2), (11, "east", [0, 0]), (16, "east", None)],
    ]
    assert len(threads) == 1 and threading.current_thread() not in threads


def test_a_callback_may_submit_and_fail_and_be_replaced(make, logged):
    def again(job):
        if job.result < 100:
            jobs.append(cluster.submit(job.result))
        raise KeyError("dropped")

    cluster, jobs = make(power), []
    cluster.job_status = again
    cluster.submit(2)
    until(lambda: len(jobs) == 2)
    assert [job() for job in jobs] == [16, 256] and "dropped" in logged.text


def test_wait_and_close_give_up_in_time_and_a_stuck_callback_holds_neither(make, tmp_path):
    release = threading.Event()
    cluster = make(held, job_status=lambda job: release.wait())
    job = running(cluster, str(tmp_path / "gate"), 7)
    assert not cluster.wait(0.05) and cluster.close(0.05) is False and cluster.status().jobs_pending == 1
    (tmp_path / "gate").touch()
    assert cluster.wait() is True and cluster() and job.result == 7
    release.set()


def test_terminate_cancels_only_after_a_timeout(make, tmp_path):
    patient, hasty = make(held), make(held)
    spared, stopped = running(patient, str(tmp_path / "gate"), 1), running(hasty, str(tmp_path / "never"))
    closing = threading.Thread(target=patient.close, kwargs={"terminate": True})
    closing.start()
    assert hasty.close(0.05, terminate=True) is True and stopped.status == DispyJob.Terminated
    (tmp_path / "gate").touch()
    closing.join()
    assert spared.result == 1


def test_the_block_closes_the_cluster_and_swallows_its_exception(make, logged):
    with make(power) as cluster:
        job = cluster.submit(3)
        raise ValueError("swallowed")
    assert job.result == 9 and cluster.close() is None and "swallowed" in logged.text


def test_status_counts_each_nodes_jobs(make, capsys):
    cluster = make(power)
    for name in ("east", "east", "west"):
        cluster.submit_node(name, 2)()
    nodes, pending = cluster.status()
    assert {node.name: (node.cpus, node.busy, node.jobs_done) for node in nodes} == {
        "east": (2, 0, 2),
        "west": (2, 0, 1),
    }
    assert pending == 0 and all(node.tx and node.rx and node.cpu_time > 0 for node in nodes)
    cluster.stats(wall_time=2)
    table = capsys.readouterr().out
    headings = [heading.strip() for heading in table.splitlines()[1].split("|")]
    assert headings == ["Node", "CPUs", "Jobs", "Sec/Job", "Node Time Sec", "Sent", "Rcvd"]
    assert "east" in table and "wall time: 2.000 sec, speedup" in table


@pytest.mark.parametrize(
    ("kind", "keywords"),
    [
        (dispy.JobCluster, {"port": 1, "node_port": 2, "ip_addr": "127.0.0.1", "ext_ip_addr": "127.0.0.1"}),
        (
            dispy.JobCluster,
            {"secret": "s", "dest_path": "/d", "poll_interval": 5, "ipv4_udp_multicast": True},
        ),
        (dispy.SharedJobCluster, {"port": 0, "scheduler_port": 1, "scheduler_node": "127.0.0.1"}),
        (dispy.SharedJobCluster, {"client_port": 0, "scheduler_host": "127.0.0.1", "loglevel": logging.INFO}),
    ],
)
def test_the_keywords_of_every_release_are_taken(make, kind, keywords):
    heard = []
    cluster = make(power, kind=kind, callback=heard.append, **keywords)
    job = cluster.submit(5)
    assert job() == 25 and until(lambda: heard) == [job]


@pytest.mark.parametrize(
    ("keywords", "said"),
    [
        ({"computation": 7}, "must be a function or a program"),
        ({"computation": "no-such-program"}, "no-such-program is not a file"),
        ({"depends": ["missing.txt"]}, "missing.txt is not a file"),
        ({"depends": [7]}, "int cannot be sent"),
        ({"job_status": lambda: None}, r"job_status must be a function that takes \(job\)"),
        ({"cluster_status": lambda job: None}, r"takes \(status, node, job\)"),
        ({"setup": 3}, "setup must be a function"),
        ({"setup": power, "cleanup": lambda: None}, "must take the same parameters as power"),
        ({"pulse_interval": 0}, "pulse_interval must be from 0.1 to 1000"),
        ({"ping_interval": "often"}, "ping_interval must be from 1 to 1000"),
        ({"nodes": [7]}, "must be a name or an address"),
        ({"nodes": [{"hots": "east"}]}, "does not describe a node"),
        ({"nodes": ["no..node"]}, "none of the nodes"),
    ],
)
def test_bad_arguments_raise_and_leave_no_job(make, two_nodes, keywords, said):
    with pytest.raises(Exception, match=said):
        make(**{"computation": power} | keywords)
    assert not two_nodes.client.ls(unfinished=True)


def test_the_monitor_leads_to_the_dashboard(make, logged):
    cluster = make(power)
    monitor = dispy.httpd.DispyHTTPServer(cluster, "127.0.0.1", 0, poll_sec=600, show_job_args=False)
    connection = http.client.HTTPConnection(*monitor._server.server_address)
    connection.request("GET", "/")
    assert connection.getresponse().getheader("location") == monitor.url.partition("/login")[0] + "/#/jobs"
    monitor.add_cluster(cluster), monitor.del_cluster(cluster), monitor.shutdown()
    assert cluster.submit(2)() == 4 and monitor.url in logged.text
