"""A personal cluster, and the end of the login that started it. This machine has KillUserProcesses=yes."""

import shlex

from vm.disk import ACCOUNTS
from vm.machine import gated, hog

WARNING = "will kill the cluster"


def submit(vm, account, name, options=""):
    """Log in, start a task, and log out once it runs. Gives what rota said."""
    task = shlex.quote(gated(name))
    code = f"rota submit {options} -- sh -c {task}; until [ -s {name}.started ]; do sleep 1; done"
    return vm.run(account, code).stderr


def has_no_session(account):
    return f"! loginctl list-sessions --no-legend | grep -qw {account}"


def test_it_outlives_a_lingering_users_login_with_real_limits_and_its_home_on_nfs(vm):
    vm.run("bob", "loginctl enable-linger")
    assert submit(vm, "bob", "linger", "--array 1-2 --max-running 1") == ""
    vm.wait_for(has_no_session("bob"))
    server = "$(grep -oP '(?<=\"pid\":)\\d+' /srv/homes/bob/.local/state/rota/vm/server.lock)"
    vm.root(f"kill -9 {server}; touch /srv/homes/bob/linger.gate")
    vm.wait_for("[ $(wc -l < /srv/homes/bob/linger.started) = 2 ]")  # with no client, and no login

    private_tmp = "unshare --user --map-current-user --keep-caps --mount sh -ec"
    code = f"""rota wait 1; [ $(wc -l < linger.started) = 2 ]
        {private_tmp} 'mount -t tmpfs tmpfs /tmp; rota nodes'
        ! rota run --mem 50M -- {hog(200)}; rota down"""
    said = vm.run("bob", code)
    assert "cgroup" in said.stdout and "more than the 50M that it asked for" in said.stderr
    vm.wait_for("! find /sys/fs/cgroup/user.slice | grep -q /rota-")


def test_a_task_is_held_to_its_cpus_where_a_user_gets_no_cpu_controller(vm):
    """As before systemd 252."""
    unit = f"user@{ACCOUNTS['bob']}.service"
    vm.root(f"""mkdir /run/systemd/system/{unit}.d; systemctl stop {unit}
        printf '[Service]\\nDelegate=\\nDelegate=memory pids\\n' > /run/systemd/system/{unit}.d/few.conf
        systemctl daemon-reload; systemctl start {unit}""")
    spin = "import os\nos.fork(), os.fork()\nwhile len(os.sched_getaffinity(0)) > 1: pass"
    code = f"rota run --time 4m -- python3 -c {shlex.quote(spin)}; rota nodes; rota down"
    assert "cgroup" in vm.run("bob", code).stdout


def test_without_linger_the_submit_says_what_a_logout_will_do(vm):
    said = submit(vm, "ada", "doomed")
    assert WARNING in said and "loginctl enable-linger" in said
    vm.wait_for("! pgrep -u ada")
    vm.run("ada", "touch doomed.gate; rota wait 1; rota down; [ $(wc -l < doomed.started) = 2 ]")


def test_with_no_systemd_of_the_users_it_says_so_too(vm):
    vm.wait_for("! pgrep -u ada")
    vm.root(f"systemctl mask --runtime user@{ACCOUNTS['ada']}.service")
    try:
        said = vm.run("ada", "rota run -- true; rota down").stderr
    finally:
        vm.root(f"systemctl unmask --runtime user@{ACCOUNTS['ada']}.service")
    assert WARNING in said and "when the login that started it ends" in said


def test_where_logouts_kill_nothing_it_needs_no_linger_and_tasks_outlive_rota_down(vm):
    """As on most hosts. There the user's systemd ends with the last session, unless something stays in one."""
    vm.root("""printf '[Login]\\nKillExcludeUsers=root eve\\n' > /etc/systemd/logind.conf.d/spare.conf
        systemctl restart systemd-logind""")
    assert submit(vm, "eve", "spared") == ""
    vm.run("eve", "rota down")
    vm.wait_for("[ $(loginctl show-user eve -P State) = closing ]")
    # Longer than the process in the session takes to notice that the server has gone.
    vm.root("sleep 15; touch /srv/homes/eve/spared.gate")
    vm.wait_for("! pgrep -u eve")
    vm.run("eve", "rota wait 1; rota down; [ $(wc -l < spared.started) = 1 ]")
