"""Builds the disk of a Debian 12 machine with systemd, logind, sshd, NFS and rota's dependencies.

    python tests/vm/disk.py DIRECTORY

It needs root, debootstrap, mke2fs, and apt's package lists, from which it learns the mirror.
"""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

PROJECT = Path(__file__).parents[2]
ACCOUNTS = {"ada": 2001, "bob": 2002, "eve": 2003}
NFS_ACCOUNTS = ("bob", "eve")  # their homes are on NFS
VENV = "/opt/rota"
SITE_PACKAGES = f"{VENV}/lib/python3.11/site-packages"

_PACKAGES = (
    *("linux-image-cloud-amd64", "systemd-sysv", "udev", "dbus", "dbus-user-session", "libpam-systemd"),
    *("polkitd", "openssh-server", "nfs-kernel-server", "python3", "procps", "iproute2"),
)

_FILES = {
    "etc/hostname": "vm\n",
    "etc/hosts": "127.0.0.1 localhost vm\n",
    "etc/resolv.conf": "",
    "etc/systemd/network/wired.network": "[Match]\nName=e*\n[Network]\nAddress=10.0.2.15/24\n",
    "etc/systemd/logind.conf.d/kill.conf": "[Login]\nKillUserProcesses=yes\nUserStopDelaySec=0\n",
    "etc/ssh/sshd_config.d/key.conf": "AuthorizedKeysFile /etc/ssh/everyone\n",
    "etc/exports": "/srv/homes 127.0.0.1(rw,sync,root_squash,no_subtree_check)\n",
    "etc/fstab": "/dev/vda / ext4 defaults 0 0\n"
    "127.0.0.1:/srv/homes /nfs nfs nofail,x-systemd.after=nfs-server.service 0 0\n",
    f"{VENV[1:]}/bin/rota": f"#!{VENV}/bin/python\nfrom rota.cli.main import main\nmain()\n",
}


def build(directory):
    root = directory / "root"
    if root.exists():
        _run("rm", "-rf", "--one-file-system", root)
    root.mkdir(parents=True)
    _install_debian(root)
    _install_dependencies(root)
    _configure(root)
    _make_keys(root, directory)
    shutil.copy(next(root.glob("boot/vmlinuz-*")), directory / "kernel")
    shutil.copy(next(root.glob("boot/initrd.img-*")), directory / "initrd")
    partial = directory / "disk.partial"
    partial.unlink(missing_ok=True)
    _run("mke2fs", "-q", "-t", "ext4", "-d", root, partial, "4G")
    partial.rename(directory / "disk")
    _run("rm", "-rf", "--one-file-system", root)


def _install_debian(root):
    query = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Origin: Debian", "Label: Debian"]
    mirrors = subprocess.check_output(query, text=True).split()
    if not mirrors:
        sys.exit("apt knows no Debian mirror: run `apt-get update`")
    _run("unshare", "--mount", "debootstrap", "--variant=minbase", "bookworm", root, mirrors[0])
    _write(root / "usr/sbin/policy-rc.d", "#!/bin/sh\nexit 101\n", 0o755)  # no daemon starts here
    _write(root / "etc/initramfs-tools/conf.d/few", "MODULES=list\n")
    install = [
        "apt-get",
        "install",
        "--yes",
        "--no-install-recommends",
        "-o",
        "Dpkg::Options::=--force-unsafe-io",
    ]
    _run("chroot", root, "apt-get", "update")
    _run("chroot", root, *install, "--download-only", *_PACKAGES)
    _inside(root, " ".join([*install, *_PACKAGES]))
    (root / "usr/sbin/policy-rc.d").unlink()


def _install_dependencies(root):
    """rota itself is copied in at each boot, so that a change to it needs no new disk."""
    _inside(root, f"python3 -m venv --without-pip {VENV}")
    dependencies = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]["dependencies"]
    _run(
        *(sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--only-binary=:all:"),
        *("--python-version=3.11", f"--target={root}{SITE_PACKAGES}"),
        *(f"--constraint={PROJECT / 'constraints.txt'}", *dependencies),
    )
    _inside(root, f"python3 -m compileall -q {SITE_PACKAGES}")


def _configure(root):
    for name, text in _FILES.items():
        _write(root / name, text, 0o755 if text.startswith("#!") else 0o644)
    lines = [
        "apt-get clean",
        r"printf 'virtio_pci\nvirtio_blk\next4\n' >> /etc/initramfs-tools/modules",
        "update-initramfs -u",
        "systemctl enable systemd-networkd",
        "systemctl mask systemd-networkd-wait-online.service",
        "systemctl mask {apt-daily,apt-daily-upgrade,e2scrub_all,fstrim}.timer e2scrub_reap.service",
        f"ln -s {VENV}/bin/rota /usr/local/bin/rota",
        "mkdir /nfs /srv/homes",
    ]
    for account, uid in ACCOUNTS.items():
        seen, stored = ("/nfs", "/srv/homes") if account in NFS_ACCOUNTS else ("/home", "/home")
        lines += [
            f"useradd --uid {uid} --shell /bin/bash --password '*' --home-dir {seen}/{account} {account}",
            f"install -d -m 700 -o {account} -g {account} {stored}/{account}",
        ]
    _inside(root, "\n".join(lines))


def _make_keys(root, directory):
    key = directory / "key"
    key.unlink(missing_ok=True)
    _run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", key)
    _write(root / "etc/ssh/everyone", key.with_suffix(".pub").read_text())
    _write(directory / "known_hosts", "* " + (root / "etc/ssh/ssh_host_ed25519_key.pub").read_text())


def _inside(root, code):
    """With no network, and no view of this machine's processes."""
    _run(
        *("unshare", "--net", "--uts", "--mount", "--pid", "--fork", f"--mount-proc={root}/proc"),
        *("chroot", root, "env", "-i", "PATH=/usr/sbin:/usr/bin", "DEBIAN_FRONTEND=noninteractive"),
        *("bash", "-ec", code),
    )


def _write(path, text, mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)


def _run(*command):
    subprocess.run(list(map(str, command)), stdin=subprocess.DEVNULL, check=True)


if __name__ == "__main__":
    build(Path(sys.argv[1]).resolve())
