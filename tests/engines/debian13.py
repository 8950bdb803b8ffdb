"""Programs from the Debian 13 tree that .ci/install-batch-engines makes.

Inside a chroot this machine's Python would be missing. So a box lays that tree's /usr under its own, and
that tree's libraries, which are newer and serve older programs too, over its own.
"""

import os
import shlex
from pathlib import Path

from engines import box

TREE = Path(os.environ.get("ENGINES", ""), "htcondor").absolute()


def unavailable(daemon):
    if not (TREE / "usr/sbin" / daemon).exists():
        return "this engine's lab needs ENGINES to name the directory that .ci/install-batch-engines filled"
    return box.unavailable()


def mount(host, *packages):
    """The programs of these packages take the place of the box's own."""
    host.shell(
        f"""cd /run/mounts; mkdir own newer; mount --bind /usr own; mount --bind {shlex.quote(str(TREE))}/usr newer
        libraries=lib/$(uname -m)-linux-gnu
        mount -t overlay -o lowerdir=own:newer overlay /usr
        mount -t overlay -o lowerdir=newer/$libraries:own/$libraries overlay /usr/$libraries"""
    )
    for package in packages:
        files = (TREE / f"var/lib/dpkg/info/{package}.list").read_text().splitlines()
        programs = [file for file in files if os.path.dirname(file) in ("/usr/bin", "/usr/sbin")]
        host.shell("\n".join(f"mount --bind /run/mounts/newer/{file[5:]} {file}" for file in programs))
