import hashlib
import os
import subprocess

from support.clusters import lines


def test_one_task_reads_what_is_piped_in(cluster):
    assert cluster.rota("run", "--", "sort", input="b\na\n").stdout == "a\nb\n"
    assert cluster.rota("run", "--", "wc", "-c", input="").stdout == "0\n"


def test_much_binary_input_arrives_whole(cluster):
    (path := cluster.cwd / "data").write_bytes(data := os.urandom(20 << 20))
    with path.open("rb") as file:
        process = cluster.spawn("run", "--", "sha256sum", stdin=file, stdout=subprocess.PIPE)
    assert process.communicate()[0].split()[0] == hashlib.sha256(data).hexdigest()


def test_a_task_that_stops_reading_ends_an_endless_pipe(cluster):
    with subprocess.Popen(["yes"], stdout=subprocess.PIPE) as yes:
        process = cluster.spawn("run", "--", "head", "-2", stdin=yes.stdout, stdout=subprocess.PIPE)
        assert (process.communicate()[0], process.returncode) == ("y\ny\n", 0)


def test_a_retry_gets_the_input_from_its_start(cluster):
    code = 'cat > seen$ROTA_ATTEMPT; [ "$ROTA_ATTEMPT" = 2 ]'
    cluster.rota("run", "--retries", 1, "--", "sh", "-c", code, input="one\ntwo\n")
    assert lines(cluster.cwd / "seen1") == lines(cluster.cwd / "seen2") == ["one", "two"]


def test_input_flows_as_it_comes_and_over_a_server_restart(fresh):
    fresh.serve()
    process = fresh.spawn("run", "--", "cat", stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    print("first", file=process.stdin, flush=True)
    assert process.stdout.readline() == "first\n"
    fresh.kill("server")
    print("second", file=process.stdin, flush=True)
    fresh.start_server()
    assert (process.communicate("third\n")[0], process.returncode) == ("second\nthird\n", 0)
