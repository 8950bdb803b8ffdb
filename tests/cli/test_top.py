from support.clusters import gate, until
from support.pseudo_terminal import Terminal


def test_keys_look_at_requeue_and_cancel_running_tasks(cluster):
    job = cluster.shell(
        f"printf '\\033[2Jfrom task %s\\n' $ROTA_TASK; {gate()}", array="1-2", name="[bold]sweep"
    )
    cluster.shell("true", name="behind", cpus=2)
    until(lambda: len(cluster.client.running()) == 2)
    with Terminal(cluster, "top", size=(30, 110)) as terminal:
        terminal.shows("2 of 2").shows("needs 2 CPUs").shows(f"{job}.2").shows("[bold]sweep")
        terminal.type("\x1b[B\r").shows("from task 2").shows(f"Output of task {job}.2")
        terminal.type("c").shows(f"cancel task {job}.2? y/n").type("n").shows("esc back")
        terminal.type("ry")
        until(lambda: terminal.read() or len(cluster.client.task(f"{job}.2").attempts) == 2)
        terminal.type("cy")
        until(lambda: terminal.read() or cluster.client.task(f"{job}.2").state == "cancelled")
        assert terminal.type("q").exit_status() == 0
        assert terminal.modes == terminal.modes_before
    assert cluster.client.task(f"{job}.1").state == "running"


def test_top_says_when_the_server_is_lost(fresh):
    fresh.serve()
    with Terminal(fresh, "top") as terminal:
        terminal.shows("`rota run` starts one")
        fresh.kill("server")
        terminal.shows("the server does not answer")
        fresh.start_server()
        terminal.shows("q quit")


def test_without_a_terminal_it_prints_once(cluster):
    cluster.shell("true", name="kept-back", hold=True)
    said = cluster.rota("top").stdout
    assert "kept-back" in said and "held until" in said and "\x1b" not in said
    assert cluster.json("top")["jobs"]["held"] == 1
