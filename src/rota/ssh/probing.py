"""What a host is and how busy, found with sh and awk alone.

Load is the number of CPUs that other programs use now. The load average would lag by a minute and count
rota's own tasks, so it serves only where other users' processes are hidden.
"""

import shlex
import sys
from collections import defaultdict

from msgspec import Struct

from rota.errors import RefusedError
from rota.model.files.sites import Site, machine_name, site_of
from rota.model.jobs.environment import SLOT_MARKER
from rota.model.version import PYTHON_VERSION
from rota.ssh.logins import Logins

ROOM_BYTES = 256 << 10  # the least that is needed in /tmp, at either end of a connection


class Facts(Struct, frozen=True):
    target: str
    cpus: int
    load: float
    free_memory_bytes: int
    system: str
    architecture: str
    site: Site
    libc: str = "gnu"  # or "musl"
    glibc_version: tuple[int, ...] = ()
    python: str | None = None  # the path of one that can run the agent
    other_pythons: tuple[str, ...] = ()  # the versions of those that cannot
    cache: str = ""  # rota's directory there
    has_gzip: bool = False
    has_room: bool = True  # in /tmp, where an agent keeps its state


class Choice(Struct, frozen=True):
    target: str
    facts: Facts | None
    used: bool
    why: str
    variables: dict[str, str] = {}  # from the profile of one that is used


# Any Python 3 must be able to run this. It exits with 0 only in one that suits.
ASK_PYTHON = f"""
import os, sys
print("version %d.%d" % sys.version_info[:2])
assert (sys.implementation.cache_tag, sys.abiflags) == {(sys.implementation.cache_tag, sys.abiflags)!r}
import ctypes, ssl
print("python " + os.path.realpath(sys.executable))
"""

_PROBE = rf"""
export LC_ALL=C
echo "system $(uname -s)"
echo "architecture $(uname -m)"
echo "name $(uname -n)"
echo "id $(cat /etc/machine-id)"
echo "cpus $(unset OMP_NUM_THREADS OMP_THREAD_LIMIT; nproc || getconf _NPROCESSORS_ONLN)"
echo "hertz $(getconf CLK_TCK)"
echo "glibc $(getconf GNU_LIBC_VERSION)"
for loader in /lib/ld-musl-*; do [ -e "$loader" ] && echo "musl $loader"; done
case $XDG_CACHE_HOME in /*) echo "cache $XDG_CACHE_HOME/rota" ;; *) echo "cache $HOME/.cache/rota" ;; esac
echo "gzip $(command -v gzip)"
trial="/tmp/rota-trial.$$.$(date +%s)"
(umask 077; set -C; printf '%0{ROOM_BYTES}d' 0 > "$trial") || echo "full /tmp"
rm -f "$trial"
awk '/^Mem(Available|Free):/ {{ print $1, $2 }}' /proc/meminfo
awk '{{ print "mount", $0 }}' /proc/self/mountinfo
for python in python{PYTHON_VERSION} python3 python /usr/bin/python3; do
    "$python" -I -S -c {shlex.quote(ASK_PYTHON)} < /dev/null && break
done
sample() {{
    read -r now rest < /proc/uptime; echo "$1-at $now"
    cat /proc/[0-9]*/stat | awk -v when="$1" '/^[0-9]+ \(/ {{
        pid = $1
        if (sub(/.*\) /, "") && NF > 15) printf "%s %s %s %.0f\n", when, pid, $2, $12 + $13 + $14 + $15
    }}'
}}
if [ -n "$wanted" ] && [ -r /proc/1/stat ]; then
    echo "ours $$"
    ours() {{ grep -l {SLOT_MARKER}= /proc/[0-9]*/environ | awk -F/ '{{ print "ours", $3 }}'; }}
    ours; sample before; sleep 0.3 || sleep 1; sample after; ours
fi
echo "average $(cat /proc/loadavg)"
"""

Sample = dict[int, tuple[int, int]]  # each process's parent, and the ticks of it and the children it reaped


def probe(logins: Logins, target: str, *, sample: bool = True) -> Facts:
    """Without a sample, which takes 0.3 s, the load is the host's load average."""
    done = logins.run(target, f"wanted={'yes' if sample else ''}{_PROBE}")
    said: dict[str, list[str]] = defaultdict(list)
    for line in done.stdout.decode(errors="replace").splitlines():
        key, _, value = line.partition(" ")
        if value:
            said[key].append(value)
    try:
        return _facts(target, said)
    except (ValueError, IndexError):
        last_words = done.stderr.decode(errors="replace").strip()[-200:]
        raise RefusedError(
            f"cannot make out what {target} is: {last_words or 'its answer is incomplete'}",
            "it needs sh, uname and awk",
        ) from None


def ticks_of_others(before: Sample, after: Sample, ours: set[int]) -> int:
    """CPU time between two samples, without our processes and their descendants."""
    parents = {pid: parent for pid, (parent, _) in (before | after).items()}

    def lineage(pid: int) -> list[int]:
        found = []
        while pid in parents and pid not in found:
            found.append(pid)
            pid = parents[pid]
        return found

    used = {pid: ticks - before.get(pid, (0, 0))[1] for pid, (_, ticks) in after.items()}
    for pid in before.keys() - after.keys():
        # Its whole life's time has just been added to whoever reaped it.
        if heir := next((ancestor for ancestor in lineage(pid) if ancestor in after), None):
            used[heir] -= before[pid][1]
    return sum(ticks for pid, ticks in used.items() if ticks > 0 and ours.isdisjoint(lineage(pid)))


def _facts(target: str, said: dict[str, list[str]]) -> Facts:
    def first(key: str, otherwise: str = "") -> str:
        return next(iter(said[key]), otherwise)

    cpus = int(first("cpus", "1"))
    system = said["system"][0]
    free_kb = said["MemAvailable:"] + said["MemFree:"] if system == "Linux" else ["0"]
    glibc = tuple(map(int, first("glibc").removeprefix("glibc ").split(".")[:2])) if said["glibc"] else ()
    return Facts(
        target=target,
        cpus=cpus,
        load=round(_load(said), 2),
        free_memory_bytes=int(free_kb[0]) * 1024,
        system=system,
        architecture=said["architecture"][0],
        site=site_of(machine_name(first("name"), first("id")), "\n".join(said["mount"])),
        libc="musl" if said["musl"] and not glibc else "gnu",
        glibc_version=glibc,
        python=first("python") or None,
        other_pythons=tuple(dict.fromkeys(said["version"][: -1 if said["python"] else None])),
        cache=said["cache"][0],
        has_gzip=bool(said["gzip"]),
        has_room=not said["full"],
    )


def _load(said: dict[str, list[str]]) -> float:
    if not said["after"]:
        return float(said["average"][0].split()[0]) if said["average"] else 0.0
    before, after = (
        {int(pid): (int(parent), int(ticks)) for pid, parent, ticks in map(str.split, said[when])}
        for when in ("before", "after")
    )
    ticks = ticks_of_others(before, after, set(map(int, said["ours"])))
    elapsed_s = max(float(said["after-at"][0]) - float(said["before-at"][0]), 0.3)
    return ticks / int(next(iter(said["hertz"]), 100)) / elapsed_s
