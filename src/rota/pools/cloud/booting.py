"""A cloud machine's user data: a script that cloud-init runs once, as root, on a stock Linux image.

Whatever happens, it ends by powering the machine off, so that a dead server costs no money. Its one secret is
the machine's credential, which only the shell's built-in commands handle, so that it is on no command line.
The server's side is `rota.server.routes.boot`.
"""

import base64
import hashlib
import math
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

from rota.errors import RefusedError
from rota.model.version import PYTHON_VERSION
from rota.pools import setup_lines
from rota.pools.condor_demand import condor_startd
from rota.pools.contract import Order, Place
from rota.ssh.probing import ASK_PYTHON

MOST_BYTES = 16_384
_SAYS = "rota-boot: "

# cloud-init waits for this script and for whoever holds its output, and the boot is not over until then.
_START = rf"""
export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin HOME=/root USER=root LOGNAME=root
log=/var/log/rota-boot.log
off() {{
    trap '' EXIT HUP INT TERM
    if mkdir /run/rota-ending 2> /dev/null || [ ! -d /run/rota-ending ]; then
        {{ echo; {{ echo "$1"; tail -n 4 "$log" | cut -c 1-300; }} | sed 's/^/{_SAYS}/'; }} >> /dev/console
    fi
    poweroff || shutdown -h now
    sleep 120
    poweroff -f
    exit 1
}}
if [ "$1" != detached ]; then
    command -v setsid > /dev/null && (umask 077; : > "$log") || off "it has no setsid, or no room for $log"
    setsid sh "$0" detached < /dev/null >> "$log" 2>&1 &
    exit 0
fi
trap 'off "its start-up script was stopped"' EXIT HUP INT TERM
umask 022
cd /

# The mark belongs to this instance, so an image that is made of it still boots.
cloud=/var/lib/cloud
[ ! -e $cloud/instance/rota-booted ] || off "it was rebooted"
mkdir -p $cloud/instance $cloud/scripts/per-boot /opt && touch $cloud/instance/rota-booted &&
    printf '%s\n' '#!/bin/sh' "[ -e $cloud/instance/rota-booted ] || exit 0" \
        "echo '{_SAYS}it was rebooted' >> /dev/console" 'poweroff || shutdown -h now' \
        > $cloud/scripts/per-boot/rota-off && chmod 755 $cloud/scripts/per-boot/rota-off &&
    own=$(mktemp -d /opt/rota.XXXXXX) && chmod 755 "$own" || off "it cannot write to its disk"
# By the clock, because a task may well kill every `sleep` that it finds.
nap() {{
    end=$(($(cut -d . -f 1 /proc/uptime) + $1))
    while left=$((end - $(cut -d . -f 1 /proc/uptime))); [ $left -gt 0 ]; do sleep $left; done
}}
(nap "$join_s"; [ -e "$own/started" ] || off "it was not set up within $join_s s") &
[ -z "$life_s" ] || (nap "$life_s"; off "it reached the end of its lifetime") &
for program in curl tar gzip; do
    command -v $program > /dev/null || off "its image has no $program"
done

glibc=$(getconf GNU_LIBC_VERSION 2> /dev/null)
platform="arch=$(uname -m)&glibc=${{glibc#glibc }}"
# curl checks the pinned key even when told to check nothing else, and before it sends anything.
ask() {{
    pause=1
    while :; do
        for endpoint in $endpoints; do
            status=$(umask 077; printf 'header = "Authorization: Bearer %s"\n' "$secret" |
                curl -q --config - --silent --show-error --globoff --noproxy '*' --insecure \
                    --pinnedpubkey "$pin" --connect-timeout 5 --speed-limit 1 --speed-time 600 --request "$1" \
                    --output "$own/reply" --write-out '%{{http_code}}' "https://$endpoint/api/v1/boot$2")
            case $?:$status in
                0:2??) return 0 ;;
                0:4??) return 1 ;;
                2:* | 4:* | 23:*) off "its curl is too old, or its disk is full" ;;
            esac
            echo "no answer from the server at $endpoint"
        done
        sleep $pause
        [ $pause -ge 10 ] || pause=$((pause + 1))
    done
}}
fetch() {{
    ask GET "/$1?$platform" || off "the server refused it the $1: $(head -c 500 "$own/reply")"
    mkdir -p "$2" && tar -xzpof "$own/reply" -C "$2" $3 || off "it cannot unpack the $1"
    rm -f "$own/reply"
    : > "$log"
}}
set -f
"""

_FETCH_AGENT = f"""
python=
for candidate in python{PYTHON_VERSION} python3 python; do
    $candidate -I -S -c {shlex.quote(ASK_PYTHON)} > /dev/null 2>&1 && python=$(command -v $candidate) && break
done
if [ -z "$python" ]; then
    fetch python "$own/python" --strip-components=1
    python=$own/python/bin/python{PYTHON_VERSION}
fi
fetch library "$own/library" --strip-components=1
fetch uv "$own/uv" --strip-components=1
export ROTA_UV="$own/uv/uv"
(umask 077; printf '%s\\n' "$token" > "$own/token")
"""

# On a machine that users share. Their command lines are their own.
_HIDE_PROCESSES = 'mount -o remount,hidepid=2 /proc || off "it cannot hide processes from other users"'

# Some images keep /tmp in memory.
_SCRATCH_ON_VOLUME = '[ "$(stat -f -c %T /tmp)" != tmpfs ] || export TMPDIR=/var/tmp'

# In a shell of its own, so that no mistake in a setup line can keep the machine from powering off.
_RUN = """
(umask 077; printf '%s\\n' "$run" > "$own/run")
sh -e "$own/run" "$own" "$python"
status=$?
[ -e "$own/started" ] || off "a setup line failed with status $status"
off "$what ended with status $status"
"""
_MAIN = "import sys; sys.path.append(sys.argv.pop(1)); from rota.cli.main import main; main()"


def user_data(place: Place, order: Order, setup: Sequence[str], *, has_files: bool) -> str:
    spec, boot = place.spec, order.boot
    assert boot and spec.cloud
    values = {
        "endpoints": " ".join(boot.endpoints),
        "pin": _pin(boot.certificate),
        "secret": boot.secret,
        "join_s": str(math.ceil(spec.join_timeout_s)),
        "life_s": str(math.ceil(spec.lifetime_s)) if spec.lifetime_s else "",
    }
    steps = [_START, "fetch files /" if has_files else ""]
    if spec.cloud.demand:
        # No agent will use the credential up, and any job could read it from the cloud's metadata.
        steps.append("ask DELETE ''")
        values["what"], program = "HTCondor", f"set +e\n{condor_startd.script(place, order)}"
    else:
        steps.append(_FETCH_AGENT)
        values |= {"what": "its agent", "token": order.token}
        arguments = order.arguments
        if boot.owner is None:
            steps.append(_HIDE_PROCESSES)
            arguments += ("--make-accounts",)
        program = f'exec "$rota_python" -I -S -X utf8 -c {shlex.quote(_MAIN)} "$rota_own/library" '
        program += f'{shlex.join(arguments)} < "$rota_own/token"'
    lines = [
        "rota_own=$1 rota_python=$2; shift 2",
        *([_SCRATCH_ON_VOLUME] if boot.shape.disk_bytes else []),
        *setup_lines.recorded(setup, setup),
        ': > "$rota_own/started"',
        program,
    ]
    values["run"] = "\n".join(lines)
    assignments = (f"{name}={shlex.quote(value)}" for name, value in values.items())
    script = "\n".join(["#!/bin/sh", *assignments, *steps, _RUN])
    if (size := len(script.encode())) > MOST_BYTES:
        raise RefusedError(
            f"a machine's user data would have {size:,} bytes, and a cloud takes {MOST_BYTES:,}",
            "move the pool's setup lines into a script, and send that with its files",
        )
    return script


def last_words(console: str) -> str:
    """What the script said as it powered off, or else the console's last lines."""
    lines = [line for raw in console.splitlines() if (line := re.sub(r"\x1b\[[\d;?]*\w|[\0-\x1f]", "", raw))]
    own = [line.partition(_SAYS)[2] for line in lines if _SAYS in line]
    said = "\n".join(line[:600] for line in filter(None, own[:5] or lines[-3:]))
    return re.sub(r"rota-join-\S+|(?<=Bearer )\S+|(?<=secret=)\S+", "...", said)[:900]


def check_files(files: Mapping[str, str]) -> None:
    for target, source in files.items():
        path = PurePosixPath(target)
        if not path.is_absolute() or ".." in path.parts or not path.name or "\0" in target:
            raise ValueError(f"`files` needs a full path on the machine, not {target[:100]!r}")
        if not source.startswith(("/", "~")) or "\0" in source:
            raise ValueError(f"`files` needs a full path on the server, not {source[:100]!r}")


def _pin(certificate: Path) -> str:
    """As curl takes it, which is of the public key and not of the whole certificate."""
    from cryptography import x509
    from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

    try:
        key = x509.load_pem_x509_certificates(certificate.read_bytes())[0].public_key()
    except (OSError, ValueError) as error:
        raise RefusedError(f"cannot read the server's certificate {certificate}: {error}") from None
    digest = hashlib.sha256(key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)).digest()
    return f"sha256//{base64.b64encode(digest).decode()}"
