"""One instance of the lab's clouds, booted as cloud-init would on a stock image. This runs inside the box.

It has the box's network and this machine's programs, read-only, without Python or rota. Its /dev, /run and
processes are its own, and every program that could power a host off is covered by a stand-in.
"""

import shlex
import shutil
import subprocess
import uuid

_DISK = ("etc", "home", "opt", "root", "srv", "usr/local/bin", "usr/local/sbin", "var", "tmp")
_STAND_IN = """#!/bin/sh
case "${0##*/} $*" in
    reboot* | "shutdown -r"* | "systemctl reboot"*) echo reboot > /run/power ;;
    poweroff* | halt* | shutdown* | "systemctl poweroff"*) echo off > /run/power ;;
    *) exit 1 ;;
esac
"""
_BOOT = r"""
echo "$name" > /proc/sys/kernel/hostname
mount -t tmpfs -o mode=755 tmpfs /run
mkdir -m 1777 /run/lock; mkdir /run/box; mount --rbind / /run/box
BOX=/run/box
own=$BOX$directory
if [ ! -d "$own/disk" ]; then
    mkdir "$own/disk"; cd "$own/disk"; mkdir -p $disk var/tmp var/log var/lib/cloud/instance/scripts
    chmod 1777 tmp var/tmp; chmod 700 root; ln -s /run var/run; ln -s /run/lock var/lock
    cp -a /etc/. etc
    echo "$image" > etc/image-id; echo "$machine_id" > etc/machine-id; echo "$address $name" >> etc/hosts
    install -m 700 "$own/user-data" var/lib/cloud/instance/scripts/part-001
    for program in poweroff shutdown halt reboot; do install "$own/stand-in" usr/local/sbin/$program; done
fi
cd /
mount -t tmpfs -o mode=755 tmpfs /dev
for node in null zero full random urandom tty; do touch /dev/$node; mount --bind $BOX/dev/$node /dev/$node; done
touch /dev/console; mount --bind "$own/console" /dev/console; mkdir -m 1777 /dev/shm
ln -s /proc/self/fd /dev/fd; ln -s fd/0 /dev/stdin; ln -s fd/1 /dev/stdout; ln -s fd/2 /dev/stderr
[ ! -d /sys/fs/cgroup ] || mount -t tmpfs -o ro tmpfs /sys/fs/cgroup
for path in $disk; do mount --bind "$own/disk/$path" /$path; done
for path in "$@"; do [ ! -d "$path" ] || mount -t tmpfs -o ro tmpfs "$path"; done
mkdir -p "$shared"; mount --bind "$BOX$shared" "$shared"
for program in /usr/sbin/poweroff /usr/sbin/shutdown /usr/sbin/halt /usr/sbin/reboot /usr/bin/systemctl; do
    [ ! -e $program ] || mount --bind /usr/local/sbin/poweroff $program
done
touch /run/absent
for program in /usr/bin/python3 /usr/bin/python3.*[0-9]; do
    [ -n "$with_python" ] || [ ! -x $program ] || mount --bind /run/absent $program
done
eval "$hook"
umount -l /run/box
mount -o remount,bind,ro /
mkfifo -m 600 /run/power; exec 3<> /run/power
(
    exec 3>&-; cd /; set +e
    for script in /var/lib/cloud/scripts/per-boot/*; do [ ! -x "$script" ] || env -i PATH="$PATH" "$script"; done
    # Through a pipe, because cloud-init too waits for whoever holds the script's output.
    if mkdir /var/lib/cloud/instance/sem 2> /dev/null; then
        env -i PATH="$PATH" /var/lib/cloud/instance/scripts/part-001 2>&1 | cat
    fi
    echo "the boot is over"
) &
# While it waits for head, the shell reaps the machine's orphans.
[ "$(head -n 1 <&3)" = off ] || exit 75
"""
_REBOOT = 75


class Machine:
    def __init__(self, directory, user_data, hidden, **variables):
        self.directory, self._hidden, self._process, self._killed = directory, hidden, None, False
        directory.mkdir(mode=0o700)
        (directory / "user-data").write_text(user_data)
        (directory / "stand-in").write_text(_STAND_IN)
        variables |= {"directory": directory, "disk": " ".join(_DISK), "machine_id": uuid.uuid4().hex}
        self._script = "".join(f"{k}={shlex.quote(str(v))}\n" for k, v in variables.items()) + _BOOT

    def start(self):
        namespaces = "--mount", "--pid", "--uts", "--ipc", "--fork", "--mount-proc", "--kill-child"
        with (self.directory / "console").open("a") as console:
            self._process = subprocess.Popen(
                ["unshare", *namespaces, "bash", "-ec", self._script, "init", *self._hidden],
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
                env={"PATH": "/usr/local/sbin:/usr/sbin:/usr/bin"},
                umask=0o022,
            )

    def wait(self):
        """Until it is off."""
        while self._process.wait() == _REBOOT and not self._killed:
            self.start()
        shutil.rmtree(self.directory / "disk", ignore_errors=True)

    def kill(self):
        self._killed = True
        self._process.kill()

    def console(self):
        return (self.directory / "console").read_text(errors="replace")
