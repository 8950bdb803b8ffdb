"""Machines that really boot from their user data, and the server that supplies them."""

import contextlib
import functools
import re
import subprocess
import sys

import psutil
import pytest

from rota.pools.cloud.booting import last_words

from engines import ec2, htcondor
from engines.ec2.pool import Pool, new_certificate
from support.clusters import gate, until

pytestmark = pytest.mark.xdist_group("booting")
OFF = "Client.InstanceInitiatedShutdown"
LISTENER = """
import socket, ssl, sys

context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain(sys.argv[1])
server = socket.create_server(("127.0.0.1", 0))
print(server.getsockname()[1], flush=True)
while True:
    try:
        with context.wrap_socket(server.accept()[0], server_side=True) as connection:
            print(heard := connection.recv(9999), flush=True)
            if heard:
                connection.sendall(b"HTTP/1.0 403 No\\r\\ncontent-length: 7\\r\\n\\r\\ngo away")
    except OSError:
        print(b"", flush=True)
"""


@pytest.fixture(scope="module")
def clouds(need):
    need(ec2)
    with ec2.Lab() as lab:
        yield lab


@pytest.fixture
def lab(clouds):
    yield clouds
    clouds.reset()


@pytest.fixture
def make(lab):
    return functools.partial(Pool, lab)


@pytest.fixture
def head(lab):
    head = ec2.Head(lab)
    yield head
    head.close()


@pytest.fixture
def listen(lab):
    """Starts a server in the box that prints what each connection sent, and refuses it."""
    started = []

    def start(certificate):
        command = [*lab.prefix, sys.executable, "-c", LISTENER, certificate]
        started.append(process := subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        return f"127.0.0.1:{int(process.stdout.readline())}", process.stdout

    yield start
    for process in started:
        process.kill()
        process.communicate()


def powered_off(lab, instance):
    """What it said, once it has powered itself off."""
    until(lambda: instance.id not in [each.id for each in lab.instances()], 100)
    [ended] = (each for each in lab.instances(ended=True) if each.id == instance.id)
    assert ended.reason == OFF
    return last_words(lab.console(instance))


def ask(lab, instance, path):
    """The status and the reply for a request with the machine's own secret."""
    secret, endpoint = (
        re.search(rf"\n{name}='?([^\s']+)", instance.user_data)[1] for name in ("secret", "endpoints")
    )
    url = f"https://{endpoint}/api/v1/boot/{path}"
    return lab.box.shell(
        f"curl -sk -o /dev/null -w '%{{http_code}}' -H 'Authorization: Bearer {secret}' '{url}'"
    )


def reason(head, job):
    return head.json("show", job)["message"] or ""


def test_a_server_with_another_certificate_gets_nothing(lab, make, listen):
    pool = make()
    (wrong, heard_by_wrong), (right, heard) = listen(new_certificate(lab)), listen(pool.certificate)
    instance = pool.launch(endpoints=("127.0.0.1:1", wrong, right))
    assert heard_by_wrong.readline() == "b''\n" and "Bearer sesame" in heard.readline()
    powered_off(lab, instance)
    said = pool.call("last_words", instance.name)
    assert "refused it the python: go away" in said and "sesame" not in said


@pytest.mark.parametrize(
    ("settings", "hook", "words"),
    [
        ({"join_timeout": "2s"}, "", "not set up within 2 s"),
        ({"lifetime": "2s"}, "", "the end of its lifetime"),
        ({}, "mount --bind /run/absent /usr/bin/curl", "curl"),
        ({}, "mount -o remount,bind,ro /opt", "cannot write to its disk"),
    ],
)
def test_a_machine_that_cannot_start_powers_off_and_says_why(lab, make, settings, hook, words):
    lab.machines_have(hook=hook)
    assert words in powered_off(lab, make(**settings).launch())


def test_the_boot_is_not_held_up_and_a_reboot_powers_off(lab, make):
    lab.machines_have(hook="(until [ -e /root/now ]; do sleep 0.05; done; rm /root/now; reboot) &")
    instance = make().launch()
    until(lambda: "the boot is over" in lab.console(instance))
    until(lambda: "no answer" in (lab.disk(instance) / "var/log/rota-boot.log").read_text())
    (lab.disk(instance) / "root/now").touch()
    assert powered_off(lab, instance) == "it was rebooted"


def test_a_job_runs_with_the_pools_files_and_setup_and_the_secret_works_once(lab, head):
    lab.box.shell(
        f"""cd {head.cwd}; mkdir -m 700 closed; echo key > key; echo 'echo tool' > tool; echo inner > closed/inner
        chmod 600 key; chmod 755 tool; chmod 644 closed/inner; mkdir closed/below; ln -s ../inner closed/below/link""",
        "tester",
    )
    targets = {"key": "/etc/site/it's a key", "tool": "/usr/local/bin/tool", "closed": "/etc/closed"}
    files = {target: str(head.cwd / name) for name, target in targets.items()}
    setup = [
        f"touch {lab.shared}/setting-up",
        gate(lab.shared / "set-up"),
        "export FROM=$(tool)",
        "env > /root/env",
    ]
    head.add_pool(files=files, setup=setup, idle_timeout="5m")
    code = """cat /etc/image-id /etc/site/*; grep ^FROM= /root/env; $(sed -n s/^ROTA_UV=//p /root/env) -V | cut -c-2
        stat -c '%a %U' /etc/site/* /usr/local/bin/tool /etc/closed/below/link /etc/site /etc"""
    job = head.submit(code, "--pool", "east")
    until((lab.shared / "setting-up").exists, 100)
    [instance] = lab.instances()
    paths = "files?arch=x86_64", "python?arch=../x", "uv?arch=x86_64&glibc=new", "other?arch=x86_64"
    assert [ask(lab, instance, path) for path in paths] == ["200", "400", "400", "404"]
    (lab.shared / "set-up").touch()
    head.rota("wait", job)
    modes = ["600 root", "755 root", "600 root", "755 root", "755 root"]
    assert head.rota("logs", job).stdout.splitlines() == [instance.image, "key", "FROM=tool", "uv", *modes]
    assert ask(lab, instance, paths[0]) == "403"
    commands = " ".join(" ".join(each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"]))
    for name in ("secret", "token"):
        assert re.search(rf"\n{name}='?([^\s']+)", instance.user_data)[1] not in commands


def test_an_images_own_python_is_used_and_the_machine_powers_off_if_the_server_stays_dead(lab, head):
    if sys.version_info[:2] != tuple(
        map(int, lab.box.shell("/usr/bin/python3 -V").split()[1].split(".")[:2])
    ):
        pytest.skip("the system's Python is of another version")
    lab.machines_have(python=True)
    head.configure(lost_after="3s")
    head.add_pool(idle_timeout="5m")
    head.rota("wait", head.submit("test ! -e /opt/rota.*/python", "--pool", "east"))
    [instance] = lab.instances()
    # The agent too, or it would start the server again.
    lab.box.shell(f"kill -9 {head.pid('agent')} {head.pid('server')}", "tester")
    assert "its agent ended" in powered_off(lab, instance)


def test_booked_disk_is_on_the_volume_even_if_the_image_keeps_tmp_in_memory(lab, head):
    lab.machines_have(python=True, hook="mount -t tmpfs -o size=64M tmpfs /tmp")
    head.add_pool(idle_timeout="5m")
    job = head.submit('echo "$TMPDIR"', "--pool", "east", "--disk", "1G")
    head.rota("wait", job)
    assert head.rota("logs", job).stdout.startswith("/var/tmp/")
    assert [node["disk_bytes"] for node in head.json("nodes") if node["pool"]] == [1 << 30]


def test_a_failing_setup_line_powers_the_machine_off_and_is_the_jobs_reason(lab, head):
    lab.machines_have(python=True)
    head.add_pool(setup=["set -x", "ls /no/such/module", "touch /root/never"], max_machines=1)
    job = head.submit("true", "--pool", "east")
    said = powered_off(lab, until(lab.instances, 100)[0])
    assert "a setup line failed" in said and "/no/such/module" in said
    until(lambda: "/no/such/module" in reason(head, job), 100)


def test_what_the_server_cannot_supply_is_the_jobs_reason(lab, head):
    lab.box.shell(f"cd {head.cwd}; mkdir keys; echo key > keys/locked; chmod 0 keys/locked", "tester")
    head.add_pool(files={"/etc/keys": str(head.cwd / "keys")}, max_machines=1)
    job = head.submit("true", "--pool", "east")
    until(lambda: re.search("cannot send .*keys/locked", reason(head, job)), 100)


def test_a_machine_for_htcondor_gets_only_the_files_and_gives_up_its_secret(need):
    need(ec2)
    need(htcondor)
    with htcondor.Lab() as queue, ec2.Lab(queue.box) as lab, contextlib.closing(ec2.Head(lab)) as head:
        setup = [f"cp /etc/site/hosts {lab.shared}/hosts", gate(lab.shared / "looked"), "false"]
        settings = {"files": {"/etc/site/hosts": "/etc/hosts"}, "setup": setup, "min_machines": 1}
        head.add_pool(demand="htcondor", collector=lab.box.address, **settings)
        until((lab.shared / "hosts").exists, 40)
        [instance] = lab.instances()
        assert not list(lab.disk(instance).glob("opt/*/library"))
        assert ask(lab, instance, "files?arch=x86_64") == "403"
        (lab.shared / "looked").touch()
        assert "a setup line failed" in powered_off(lab, instance)


def test_last_words_are_short_and_hold_no_credential():
    noise = "[  OK  ] \x1b[0;32mStopped\x1b[0m a service\r\n" * 500
    assert last_words(noise) == "\n".join(["[  OK  ] Stopped a service"] * 3)
    said = "login: rota-boot: it failed\r\nrota-boot: + echo rota-join-abc Bearer xyz\r\n"
    assert last_words(noise + said + noise) == "it failed\n+ echo ... Bearer ..."
