"""A task in a container behaves as one outside does."""

import signal

import pytest

from engines import box
from support.clusters import lines, until


def test_a_task_runs_in_the_image_as_its_owner_in_its_directory(site, image):
    code = "cat /srv/app/edition; id -un; pwd; echo $HOME; echo made > out; echo data > /mnt/data/$ROTA_SLOT"
    said = site.run(image, f"{code}; echo $ROTA_SLOT").stdout.split()
    assert said[:4] == ["first", "tester", str(site.cwd), str(site.lab.home())]
    assert (site.cwd / "out").stat().st_uid == box.UIDS["tester"]
    assert site.lab.shell(f"cat /mnt/data/{said[4]}") == "data\n"
    assert site.json("nodes")[0]["container_runtimes"][0] == site.runtime
    assert site.runtime in site.rota("nodes").stdout


def test_a_container_gives_no_privilege_and_keeps_the_owners_groups(site, image):
    site.lab.shell(f"cd {site.cwd}; umask 007; echo ours > group; echo theirs > closed; chgrp project group")
    code = """grep -E 'CapEff|CapPrm|NoNewPrivs' /proc/self/status | cut -f 2; cat group
        cat closed || touch /bin/new || chown 0 . || echo refused"""
    assert site.run(image, code).stdout.split() == ["0" * 16, "0" * 16, "1", "ours", "refused"]


def test_the_images_variables_win_over_the_submitters_and_named_ones_over_both(site, image):
    env = {
        "LD_LIBRARY_PATH": "/host/lib",
        "CONDA_PREFIX": "/host/conda",
        "SSL_CERT_FILE": "/host/conda/ssl/cert.pem",
        "FLAVOUR": "of the host",
        "ODD": "a 'b' $(c) `d`,\ne=f",
    }
    code = (
        'printf "%s|" "$PATH" "$LD_LIBRARY_PATH" "$CONDA_PREFIX$SSL_CERT_FILE" "$FLAVOUR" "$ODD" $ROTA_CPUS'
    )
    path, libraries, *rest = site.run(image, code, env=env).stdout.split("|")
    assert path.startswith("/opt/tools/bin:/bin") and libraries.startswith("/opt/tools/lib")
    assert rest == ["", "of the image", env["ODD"], "1", ""]
    assert site.run(image, "echo $FLAVOUR", "--env", "FLAVOUR=named").stdout == "named\n"


def test_each_ending_has_the_cause_that_it_has_outside(site, image):
    code = "case $ROTA_TASK in 1) exit 125;; 2) exit 137;; 3) kill -SEGV $$;; 4) kill -KILL $PPID; sleep 60;; esac"
    job = site.submit(image, code, "--array", "1-5", "--max-running", "1")
    site.rota("wait", job, status=None)
    attempts = (
        f"import rota; print([(a.cause, a.exit_code, a.signal) for a in rota.Client().attempts({job})])"
    )
    assert site.python("-c", attempts.replace("a.cause", "str(a.cause)")).stdout.strip() == str(
        [
            ("exit_code", 125, None),
            ("exit_code", 137, None),
            ("signal", None, int(signal.SIGSEGV)),
            ("signal", None, int(signal.SIGKILL)),
            ("success", 0, None),
        ]
    )
    missing = site.rota("run", "--container", image, "--", "podman", status=127)
    assert "podman: command not found" in missing.stderr


def test_a_task_has_its_input_result_file_and_temporary_directory(site, image):
    site.write("input", "7")
    code = """[ -z "$(ls $TMPDIR)" ] && touch $TMPDIR/left && echo '{"score":' $(cat) '}' > $ROTA_RESULT"""
    job = site.submit(image, code, "--stdin", "input", "--array", "1-2", "--max-running", "1")
    site.rota("wait", job)
    assert [row["score"] for row in site.json("results", job)] == [7, 7]
    assert site.run(image, "tr a-z A-Z", input="piped\n").stdout == "PIPED\n"


def test_a_task_has_the_submitters_umask_and_resource_limits(site, image):
    rota = " ".join(site._command("tester", ["-m", "rota"])[len(site.lab.enter()) :])
    code = f"umask 027; ulimit -Sn 321; {rota} run --nice 5 --container {image} -- sh -c "
    said = site.lab.shell(code + """'umask; ulimit -n; cut -d " " -f 19 /proc/self/stat'""", "tester")
    assert said.split()[-3:] == ["0027", "321", "5"]


def test_a_terminal_is_the_tasks_own(site, image):
    typed = "[ -t 0 ] && echo on $(tty) > /dev/tty; exit 3\n"
    said = site.rota("run", "--pty", "--container", image, "--", "sh", input=typed, status=3).stdout
    assert "on /dev/pts/" in said


def test_a_signal_and_a_warning_each_arrive_once_and_the_time_limit_holds(site, image):
    code = """trap 'echo warned >> got' USR1; trap 'echo signalled >> got' USR2; trap 'echo ended >> got; exit' TERM
        touch started; while :; do sleep 0.05; done"""
    job = site.submit(image, code)
    until((site.cwd / "started").exists)
    site.python("-c", f"import rota; rota.Client().signal({job}, 'USR2')")
    until(lambda: lines(site.cwd / "got"))
    site.rota("cancel", job)
    site.rota("wait", job, status=None)
    assert "time limit" in site.run(image, code, "--time", "2s", "--warn", "1s", status=None).stderr
    assert lines(site.cwd / "got") == ["signalled", "ended", "warned", "ended"]


def test_the_memory_limit_holds(site, image):
    hog = "dd if=/dev/zero of=/dev/null bs={}M count=100000"
    assert "more than the 200M" in site.run(image, hog.format(400), "--mem", "200M", status=None).stderr
    site.run(image, "dd if=/dev/zero of=/dev/null bs=100M count=5", "--mem", "200M")


def test_a_task_with_a_gpu_has_the_nodes_driver(site, image):
    code = """echo $CUDA_VISIBLE_DEVICES; IFS=:
        for folder in $LD_LIBRARY_PATH; do [ ! -s $folder/libcuda.so.1 ] || echo driver; done"""
    assert site.run(image, code, "--gpus", "1").stdout.split() == ["0", "driver"]
    assert site.run(image, code, "--gpus", "1", "--env", "LD_LIBRARY_PATH=/x").stdout.split() == [
        "0",
        "driver",
    ]
    assert site.run(image, code).stdout.split() == []
    order = ["--gpus", "1", "--container", image, "--", "sh", "-c", "echo $CUDA_DEVICE_ORDER"]
    assert site.rota("run", *order, env={"CUDA_DEVICE_ORDER": "FASTEST_FIRST"}).stdout == "PCI_BUS_ID\n"


def test_nothing_is_left_after_a_cancel_and_no_secret_shows_meanwhile(site, image):
    code = "trap '' TERM; setsid sleep 4321 & touch started; sleep 4321"
    options = ["--container", image, "--", "sh", "-c", code]
    job = site.rota("submit", *options, env={"API_KEY": "sesame-street"}).stdout.strip()
    until((site.cwd / "started").exists)
    assert any("sleep 4321" in line for line in site.processes())
    assert "sesame-street" not in site.lab.seen_by_others()
    site.rota("cancel", job)
    site.rota("wait", job, status=None)
    assert not any("sleep 4321" in line for line in site.processes())
    until(lambda: not site.processes())
    until(lambda: not list(site.scratch.glob("*/container")))


def test_nothing_is_left_after_the_runner_is_killed(site, image):
    # Which of Podman's locks are taken: after a header, a word for each 32. The bytes between change with any use.
    locks = "cat /dev/shm/libpod_rootless_lock_* | od -An -v -tx4 -j56 -w1288 | cut -c -9"
    site.run(image, "true")
    until(lambda: not site.processes())
    unused_locks = site.lab.shell(locks, check=False)
    job = site.submit(image, "setsid sleep 4321 & echo $PPID > keeper; sleep 4321", "--no-rerun")
    [pid] = until(lambda: lines(site.cwd / "keeper"))
    parent = "$(grep PPid /proc/$pid/status | cut -f 2)"
    site.lab.shell(
        f"pid={pid}; until grep -q fork_server /proc/$pid/cmdline; do pid={parent}; done; kill -9 $pid"
    )
    site.rota("wait", job, status=None)
    until(lambda: not site.processes())
    assert site.lab.shell(locks, check=False) == unused_locks
    assert site.run(image, "echo again").stdout == "again\n"


def test_a_script_names_its_image_and_runs_in_a_snapshot(site, image):
    site.write("data", "as submitted\n")
    script = site.write(
        "job.sh", f"#ROTA --container {image}\ncat data /srv/app/edition > out; pwd > where\n"
    )
    job = site.rota("submit", "--snapshot", "--hold", script).stdout.strip()
    site.write("data", "edited\n")
    site.rota("release", job)
    site.rota("wait", job)
    until(lambda: lines(site.cwd / "out") == ["as submitted", "first"])
    assert until(lambda: lines(site.cwd / "where")) != [str(site.cwd)]


def test_a_batch_scripts_stand_ins_run_in_an_image_with_no_libc(site, image):
    text = """\
        #!/bin/sh
        #SBATCH --output=log --job-name=inside
        srun cat /srv/app/edition
        squeue --noheader --format=%j --jobs=$SLURM_JOB_ID
        """
    site.rota("run", "--container", image, site.write("job.sh", text), status=None)
    assert lines(site.cwd / "log") == ["first", "inside"]


def test_rotas_python_has_its_libraries_in_the_image_and_can_start_itself_again(site, image):
    probe = """
        import subprocess, psutil, ssl
        from rota.host.launch import python_command

        def main():
            print(psutil.Process().uids().real, open("/srv/app/edition").read(), flush=True)
            subprocess.run(python_command("rota.compat.shims.main", "srun", "--help"))
        """
    site.write("probe.py", probe)
    other_module = "s/from rota.compat.shims.main/sys.path.append(str()); from probe/"
    text = f"#!/bin/sh\n#SBATCH --output=log\nsed '{other_module}' $(which srun) | sh\n"
    site.rota("run", "--container", image, site.write("job.sh", text), status=None)
    said = (site.cwd / "log").read_text()
    assert said.startswith(f"{box.UIDS['tester']} first") and "standing in for srun" in said


def test_roots_own_task_runs_too(site, image):
    if site.account != "root":
        pytest.skip("this cluster is tester's")
    assert site.run(image, "id -u; cat /srv/app/edition", account="root").stdout == "0\nfirst\n"
