"""`rota fetch` on tasks that are still running in a copy."""

import os
import threading

import pytest

from support.clusters import gate, lines, until
from support.stepped_jobs import tree, visible

slow = pytest.mark.slow


@pytest.fixture(params=["home", "elsewhere"])
def to(request, tmp_path_factory):
    return None if request.param == "home" else tmp_path_factory.mktemp("elsewhere")


def test_a_reader_that_holds_a_log_open_follows_it_to_the_end(cluster, stepped):
    job = stepped(
        "mkdir runs; printf 'a\\0' > runs/events", "printf 'b\\0' >> runs/events", "printf c >> runs/events"
    )
    job.step()
    assert "fetched 1 file (2B); 1 task still running" in cluster.rota("fetch", job.id).stderr
    with open(cluster.cwd / "runs/events", "rb", buffering=0) as reader:
        assert reader.read() == b"a\0"
        job.step()
        assert job.fetch().size_bytes == 2
        assert reader.read() == b"b\0"
        job.step()
        job.wait()
        assert reader.read() == b"c"
    assert tree(cluster.cwd) == {"runs/events": "a\0b\0c"}


@slow
def test_the_end_is_as_if_nobody_had_fetched(cluster, stepped, to):
    there = to or cluster.cwd
    (cluster.cwd / "all.csv").write_text("x\n")
    (cluster.cwd / "conf").write_text("old\n")
    (cluster.cwd / "kept").write_text("old\n")
    job = stepped(
        "echo 1 >> all.csv; echo draft > conf; mkdir tmp; echo t > tmp/t; echo w > model.tmp; echo early > early",
        "echo 2 >> all.csv; echo redraft > conf; rm early; cp -p kept saved; echo changed > kept",
        "echo 3 >> all.csv; echo final > conf; rm -r tmp; mv model.tmp model; mv saved kept",
    )
    job.step()
    job.fetch(to)
    assert visible(there).items() >= {"all.csv": "x\n1\n", "conf": "draft\n", "early": "early\n"}.items()
    job.step()
    assert job.fetch(to).removed == 1
    assert (job.fetch(to).written, job.fetch(to).size_bytes) == (0, 0)
    assert visible(there) == {
        "all.csv": "x\n1\n2\n",
        "conf": "redraft\n",
        "kept": "changed\n",
        "saved": "old\n",
        "tmp/t": "t\n",
        "model.tmp": "w\n",
    }
    job.step()
    job.wait()
    assert not job.fetch(to).notes()
    ended = {"all.csv": "x\n1\n2\n3\n", "conf": "final\n", "model": "w\n"}
    assert tree(cluster.cwd) == ended | {"kept": "old\n"}
    assert {path: text for path, text in tree(there).items() if path != "kept"} == ended


@slow
def test_a_temporary_file_goes_with_nobody_waiting_and_nothing_else_written(cluster, stepped):
    job = stepped("mkdir work; echo t > work/t", "rm -r work")
    job.step()
    job.fetch()
    assert visible(cluster.cwd) == {"work/t": "t\n"}
    job.step()
    until(lambda: not os.listdir(cluster.cwd))


@slow
@pytest.mark.parametrize("has_header", [True, False])
def test_tasks_that_append_to_one_table_double_no_row(cluster, stepped, to, has_header):
    table = (to or cluster.cwd) / "all.csv"
    if has_header:
        (cluster.cwd / "all.csv").write_text("x\n")
    job = stepped(
        "[ -f all.csv ] || echo x > all.csv; printf '%s1\\n%s' $ROTA_TASK $ROTA_TASK >> all.csv",
        "echo 2 >> all.csv",
        "echo ${ROTA_TASK}3 >> all.csv",
        tasks=2,
    )
    for expected in (["11", "21"], ["11", "12", "21", "22"]):
        job.step(1)
        job.step(2)
        job.fetch(to)
        assert lines(table)[0] == "x" and sorted(lines(table)[1:]) == expected
    job.step(2)
    until(lambda: cluster.client.task(f"{job.id}.2").state == "succeeded")
    for _ in range(2):
        job.fetch(to)
        assert lines(table) == ["x", "21", "22", "23", "11", "12"]
    job.step(1)
    job.wait()
    job.fetch(to)
    assert tree(to or cluster.cwd) == {"all.csv": "x\n21\n22\n23\n11\n12\n13\n"}


@slow
def test_what_the_user_changes_is_never_destroyed(cluster, stepped):
    (cluster.cwd / "before").write_text("old\n")
    (cluster.cwd / "all.csv").write_text("x\n")
    job = stepped(
        "echo 1 > before; echo 1 > after; echo 1 > temporary; echo 1 >> all.csv; echo 1 >> edited.csv",
        "echo 2 > before; echo 2 > after; rm temporary; echo 2 >> all.csv; echo 2 >> edited.csv",
        "echo 3 >> all.csv",
    )
    job.step()
    (cluster.cwd / "before").write_text("mine\n")
    assert "left before for the task's end" in job.fetch().remarks[0]
    for name in ("after", "temporary", "edited.csv"):
        (cluster.cwd / name).write_text("mine\n")
    with open(cluster.cwd / "all.csv", "a") as table:
        table.write("mine\n")
    job.step()
    mine = dict.fromkeys(("before", "after", "temporary", "edited.csv"), "mine\n")
    for _ in range(2):
        job.fetch()
        assert visible(cluster.cwd) == mine | {"all.csv": "x\n1\nmine\n2\n"}
    job.step()
    job.wait()
    beside = {f"before.{job.id}.1": "2\n", f"after.{job.id}.1": "2\n", f"edited.{job.id}.1.csv": "1\n2\n"}
    assert tree(cluster.cwd) == mine | beside | {"all.csv": "x\n1\nmine\n2\n3\n"}


@slow
def test_overwrite_replaces_the_users_version_and_a_deleted_preview_comes_again(cluster, stepped):
    job = stepped("echo 1 > changed; echo 1 > deleted", "true")
    job.step()
    job.fetch()
    (cluster.cwd / "changed").write_text("mine\n")
    (cluster.cwd / "deleted").unlink()
    job.fetch(overwrite=True)
    assert visible(cluster.cwd) == {"changed": "1\n", "deleted": "1\n"}


@slow
def test_an_older_ignored_file_is_kept_once(cluster, stepped):
    (cluster.cwd / ".gitignore").write_text("*.log\n")
    (cluster.cwd / "train.log").write_text("last week\n")
    job = stepped("echo 1 > train.log", "echo 22 > train.log", "echo 333 > train.log", hold=True)
    (cluster.cwd / "train.log").rename(cluster.cwd / "away")  # or this node would link it in
    cluster.client.release(job.id)
    job.step()
    (cluster.cwd / "away").rename(cluster.cwd / "train.log")
    kept = {".gitignore": "*.log\n", f"train.before-{job.id}.log": "last week\n"}
    job.fetch()
    job.step()
    job.fetch()
    assert visible(cluster.cwd) == kept | {"train.log": "22\n"}
    job.step()
    job.wait()
    assert tree(cluster.cwd) == kept | {"train.log": "333\n"}


@slow
def test_a_loop_follows_a_task_through_its_attempts(cluster, stepped, to):
    job = stepped(
        "echo $ROTA_ATTEMPT >> log; ls > saw$ROTA_ATTEMPT; echo $ROTA_ATTEMPT > state; touch temporary",
        "rm temporary; echo end$ROTA_ATTEMPT > state; status=$((2 - ROTA_ATTEMPT))",
        retries=1,
    )
    job.step()
    job.fetch(to)
    job.step()
    job.step(attempt=2)
    files = {"log": "1\n2\n", "saw1": "log\nsaw1\n", "saw2": "log\nsaw1\nsaw2\nstate\n"}
    for _ in range(2):
        job.fetch(to)
        assert visible(to or cluster.cwd) == files | {"state": "2\n", "temporary": ""}
    job.step(attempt=2)
    job.wait()
    job.fetch(to)
    assert tree(to or cluster.cwd) == files | {"state": "end2\n"}


@slow
def test_only_what_is_new_travels_and_the_server_keeps_none_of_it(cluster, stepped, monkeypatch):
    from rota.server.files.previews import PreviewTransfers

    job = stepped("head -c 20000000 /dev/urandom > big", "echo more >> big", "true")
    sent = []
    add = PreviewTransfers.add

    def counting(transfers, key, name, data):
        sent.append((transfers, len(data)))
        return add(transfers, key, name, data)

    monkeypatch.setattr(PreviewTransfers, "add", counting)
    job.step()
    stored = set(cluster.home.glob("blobs/**/*"))
    job.fetch()
    job.step()
    job.fetch()
    job.fetch()
    assert sum(size_bytes for _, size_bytes in sent) == 20_000_005 == (cluster.cwd / "big").stat().st_size
    assert set(cluster.home.glob("blobs/**/*")) == stored
    assert not sent[0][0]._transfers


@slow
def test_only_collected_files_and_the_chosen_task_come(cluster, stepped):
    job = stepped("echo 1 > $ROTA_TASK.csv; echo 1 > scratch", "true", tasks=2, collect="*.csv")
    job.step(1)
    job.step(2)
    assert cluster.json("fetch", f"{job.id}.2")["running"] == 1
    assert visible(cluster.cwd) == {"2.csv": "1\n"}


@slow
def test_files_that_keep_changing_fail_neither_the_fetch_nor_the_task(cluster, signals):
    program = cluster.script(f"""
        import itertools, os, shutil
        with open("rows.csv", "a") as rows:
            for number in itertools.count():
                print(number, file=rows, flush=True)
                os.makedirs("work")
                for name in ("work/a", "rewritten", "renamed.tmp"):
                    with open(name, "w") as file:
                        file.write(str(number % 10) * 100_000 * (number % 3))
                os.replace("renamed.tmp", "renamed")
                shutil.rmtree("work")
                if os.path.exists("{signals}/stop"):
                    break
        print(number)
    """)
    job = cluster.client.submit(["python3", program], cwd=cluster.cwd, snapshot=True)
    until(lambda: not cluster.client.fetch(job).skipped and lines(cluster.cwd / "rows.csv"))
    for _ in range(5):
        assert not cluster.client.fetch(job).skipped
        rows = lines(cluster.cwd / "rows.csv")
        assert rows == list(map(str, range(len(rows))))
    (signals / "stop").touch()
    assert cluster.client.wait(job).state == "succeeded"
    assert sorted(os.listdir(cluster.cwd)) == [program, "renamed", "rewritten", "rows.csv"]
    assert lines(cluster.cwd / "rows.csv") == list(map(str, range(int(cluster.client.output(job)) + 1)))


@slow
def test_a_task_can_be_cancelled_while_its_files_are_being_sent(cluster, stepped, monkeypatch):
    import asyncio

    from rota.server.files.previews import PreviewTransfers

    job = stepped("echo 1 > log", "true")
    is_sending, may_go_on = threading.Event(), threading.Event()
    add = PreviewTransfers.add

    async def stalling(*args):
        is_sending.set()
        await asyncio.to_thread(may_go_on.wait)
        await add(*args)

    monkeypatch.setattr(PreviewTransfers, "add", stalling)
    job.step()
    outcomes = []
    fetching = threading.Thread(target=lambda: outcomes.append(job.fetch()))
    fetching.start()
    try:
        until(is_sending.is_set)
        cluster.client.cancel(job.id)
        until(lambda: cluster.client.show(job.id).state == "cancelled")
    finally:
        may_go_on.set()
        fetching.join()
    assert not outcomes[0].skipped
    job.wait()
    assert tree(cluster.cwd) == {"log": "1\n"}


def test_a_task_in_place_says_that_its_files_are_there(cluster, stepped):
    job = stepped("true", "true", snapshot=None)
    job.step()
    assert f"task {job.id}.1 runs in place, so its files are already" in cluster.rota("fetch", job.id).stderr
    assert not os.listdir(cluster.cwd)


def test_a_running_call_says_when_its_files_come(cluster, signals):
    with cluster.executor(snapshot=True) as executor:
        executor.submit(os.system, f"touch made {signals}/began; {gate(signals / 'go')}")
        until((signals / "began").exists)
        said = cluster.rota("fetch", executor.job).stderr
        (signals / "go").touch()
    assert "the files of 1 running call come when each call ends" in said
    assert os.listdir(cluster.cwd) == ["made"]


@slow
def test_a_table_that_python_has_yet_to_flush_gets_one_header(cluster, signals):
    program = cluster.script(f"""
        import os, time

        def step(name):
            open(f"{signals}/{{name}}{{task}}", "w").close()
            while not os.path.exists(f"{signals}/after-{{name}}"):
                time.sleep(0.05)

        task = os.environ["ROTA_TASK"]
        is_new = not os.path.exists("all.csv")
        with open("all.csv", "a") as table:
            table.write("task,loss\\n" * is_new + f"{{task}},0.5\\n")
            step("opened")
            table.flush()
            step("flushed")
    """)
    job = cluster.client.submit(["python3", program], cwd=cluster.cwd, snapshot=True, array="1-2")
    for name in ("opened", "flushed"):
        until(lambda name=name: len(list(signals.glob(f"{name}?"))) == 2)
        cluster.client.fetch(job)
        previewed = lines(cluster.cwd / "all.csv")
        (signals / f"after-{name}").touch()
    cluster.client.wait(job)
    assert sorted(previewed) == sorted(lines(cluster.cwd / "all.csv")) == ["1,0.5", "2,0.5", "task,loss"]
