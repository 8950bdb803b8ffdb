"""The script with which a cloud's machine joins an HTCondor pool, and leaves it.

Its settings come after the image's own, which therefore decide how it authenticates and where it keeps files.
What it accepts, and how much each job takes of it, are condor_jobs and core.shapes.serves again in ClassAd.
"""

import math
import re
import shlex
from collections.abc import Iterator
from urllib.parse import urlsplit

from rota.model.cluster.clouds import USUAL_ARCH, check_word
from rota.model.cluster.pools import PoolSpec
from rota.pools.condor_demand.condor_jobs import (
    LEAST_MEMORY_MB,
    NAMES_A_VM_TYPE,
    USUAL_MEMORY_MB,
    VM_ATTRIBUTES,
    quoted,
)
from rota.pools.contract import Boot, Order, Place

IDLE_MARGIN_S = 900  # a server that is alive comes first, even after a restart or a slow negotiation
MOST_KEEP_ALIVE_S = 86_400
_SPELLINGS = {USUAL_ARCH: "x86[_-]64|amd64|x64|x86|i[36]86", "aarch64": "aarch64|arm64"}

# A subshell, so that its variables and exits are not the caller's. EXECUTE has a directory for each running job.
_SCRIPT = """(
PATH=$PATH:/usr/sbin:/usr/bin
command -v condor_master > /dev/null || {{ echo 'HTCondor is not installed on this image' >&2; exit 1; }}
[ ! -d /run/systemd/system ] || systemctl mask --runtime --now condor.service
settings=$(mktemp /run/rota-condor.XXXXXX) && condor_config_val -writeconfig "$settings" || exit 1
printf '%s\\n' {settings} >> "$settings"
chmod 644 "$settings"
export CONDOR_CONFIG="$settings"
for place in LOG LOCK RUN SPOOL EXECUTE; do
    place=$(condor_config_val $place) || exit 1
    [ -d "$place" ] || install -d -o condor "$place" || exit 1
done
log=$(condor_config_val LOG) execute=$(condor_config_val EXECUTE) startd= why='it was switched off, or failed'
rm -rf "$log/rota_startd" "$log/rota_history" "$execute"/dir_*
touch "$execute"
unwanted() {{
    for job in "$execute"/dir_*; do [ -e "$job" ] && return 1; done
    idle=$(($(date +%s) - $(stat -c %Y "$execute") - {idle_s}))
    [ $idle -gt 0 ] || return 1
    kept=$(condor_history -file "$log/rota_history" -af {keep_alive_s} 2> /dev/null | sort -n | tail -n 1)
    [ $idle -gt "${{kept:-0}}" ]
}}
condor_master -f < /dev/null &
master=$!
while sleep 1 && kill -0 $master 2> /dev/null; do
    if unwanted; then why='no job came for a long time'; break; fi
    if [ -z "$startd" ]; then startd=$(cat "$log/rota_startd" 2> /dev/null) || :
    elif ! kill -0 "$startd" 2> /dev/null; then break
    fi
done
kill $master 2> /dev/null || :
wait $master || :
tail -q -n 3 "$log/MasterLog" "$log/StartLog"
echo "HTCondor has stopped: $why"
)
"""


def daemon_name(machine: str) -> str:
    """With an @ of its own, HTCondor neither appends the host's name to it nor looks it up."""
    return f"{machine}@rota"


def aliases(spec: PoolSpec) -> tuple[str, str]:
    """What a job may call this cloud, in lower case: its pool's name, and its endpoint's host."""
    if spec.kind == "openstack":
        url = spec.options.get("auth", {}).get("auth_url", "")
    else:
        url = spec.options.get("endpoint_url") or f"//ec2.{spec.options.get('region')}.amazonaws.com"
    return spec.name.lower(), urlsplit(url).hostname or spec.name.lower()


def script(place: Place, order: Order) -> str:
    """For sh, as root. It returns once the machine has left the pool."""
    assert order.boot
    lines = [f"{name} = {value}" for name, value in _settings(place.spec, order.name, order.boot).items()]
    if order.boot.shape.type.gpus:
        lines.append("use feature : GPUs")
    minutes = "real(VMKeepAlive)"
    return _SCRIPT.format(
        settings=shlex.quote("\n".join(lines)),
        idle_s=math.ceil(place.spec.idle_timeout_s + IDLE_MARGIN_S),
        keep_alive_s=shlex.quote(
            f"({minutes} > 0) =?= true ? int(min({{{minutes} * 60, {MOST_KEEP_ALIVE_S}}})) : 0"
        ),
    )


def _settings(spec: PoolSpec, name: str, boot: Boot) -> dict[str, object]:
    assert spec.cloud and spec.cloud.demand
    shape = boot.shape
    return {
        "LOCAL_CONFIG_FILE": "",  # they are in the lines before these already
        "LOCAL_CONFIG_DIR": "",
        "DAEMON_LIST": "MASTER STARTD",
        "COLLECTOR_HOST": spec.cloud.demand.collector,
        "CCB_ADDRESS": "$(COLLECTOR_HOST)",  # so that it needs no address or port that others can reach
        "SHARED_PORT_PORT": 0,
        "SEC_ENABLE_REMOTE_ADMINISTRATION": "true",  # whoever administers the collector may switch it off
        "MASTER_NAME": daemon_name(name),
        "STARTD_NAME": daemon_name(name),
        "STARTD_ARGS": "-pidfile $(LOG)/rota_startd",
        "STARTD_HISTORY": "$(LOG)/rota_history",
        "UPDATE_INTERVAL": "min({$(UPDATE_INTERVAL), 30})",  # a restarted collector soon knows it again
        "MASTER_UPDATE_INTERVAL": 30,
        "RUNBENCHMARKS": "false",
        "NUM_CPUS": shape.type.cpus,
        "MEMORY": boot.memory_bytes >> 20,
        "RESERVED_MEMORY": 0,
        "NUM_SLOTS_TYPE_1": 1,
        "SLOT_TYPE_1": "100%",
        "SLOT_TYPE_1_PARTITIONABLE": "true",
        "RotaMachine": quoted("the name of a machine", name),
        "VMType": quoted("a VMType", "default" if shape.vm_type is None else shape.vm_type),
        "ClassAdLifetime": 150,  # after which the collector forgets one that has died
        "STARTD_ATTRS": "$(STARTD_ATTRS) RotaMachine VMType ClassAdLifetime",
        "STARTD_JOB_ATTRS": "$(STARTD_JOB_ATTRS) VMKeepAlive VMHighPriority",
        "MODIFY_REQUEST_EXPR_REQUESTCPUS": _cpus("MY."),
        "MODIFY_REQUEST_EXPR_REQUESTMEMORY": _memory_mb("MY."),
        "IS_OWNER": "false",
        "START": " && ".join(f"({rule})" for rule in ("$(START)", *_rules(spec, boot))),
    }


def _rules(spec: PoolSpec, boot: Boot) -> Iterator[str]:
    shape, cloud = boot.shape, "|".join(map(_exactly, aliases(spec)))
    if boot.owner is not None:
        yield f"TARGET.Owner =?= {quoted('an owner', boot.owner)}"
    yield f"!{_has('VMLoc', '[^ ]')} || {_has('VMAMI', '[^ ]')}"
    wants_stock = f"!{_has('VMAMI', '[^ ,]')}"
    if not shape.usual:  # the pool's image for another architecture
        wants_stock += f" && ({_has('VMCPUArch', '[^ ]')} || {_has('VMInstanceType', '[^ ,]')})"
    yield _chooses("VMAMI", cloud, shape.image, otherwise=wants_stock if shape.stock else "false")
    yield _chooses("VMInstanceType", cloud, shape.type.name, otherwise="true")
    price = f"{_number('TARGET.VMMaximumPrice', 0)} / 100.0"
    yield f"{price} == 0" if shape.max_price is None else f"{price} >= {shape.max_price!r}"
    yield f"!{_has('TargetClouds', '[^ ,]')} || {_has('TargetClouds', _item(f'(?i:{cloud})'))}"
    yield _has("VMNetwork", f"^ *({_exactly(shape.network or '')})? *$")
    arch = _SPELLINGS.get(shape.type.arch) or _exactly(shape.type.arch)
    yield _has("VMCPUArch", f"^ *(?i:{arch})? *$")
    yield f"{_number('TARGET.VMStorage', 0)} <= {shape.disk_bytes >> 30}"
    yield f"MY.Cpus >= {_cpus('TARGET.')} && MY.Memory >= {_memory_mb('TARGET.')}"
    # The job's own requirement then compares the type. unparse sees only the ad that it is evaluated in.
    # This must come last: the negotiator tells jobs apart only by attributes that precede a bare TARGET.
    typed = f"evalInEachContext({NAMES_A_VM_TYPE}, {{TARGET}})[0] =!= false"
    given = [f"TARGET.{name} =!= undefined" for name in VM_ATTRIBUTES if shape.vm_type is None]
    yield " || ".join([*given, typed])


def _chooses(attribute: str, cloud: str, value: str, otherwise: str) -> str:
    """The entry for this cloud decides, or else the one for no cloud in particular."""
    check_word(attribute, value)
    key, ours = f"(?i:{cloud}) *: *", _exactly(value)
    own, general = (
        f"{_has(attribute, _item(start + anything))} ? {_has(attribute, _item(start + ours))}"
        for start, anything in ((key, "[^,]*"), ("", "[^,: ][^,:]*"))
    )
    return f"{own} : ({general} : {otherwise})"


def _cpus(job: str) -> str:
    return f"max({{ceiling({job}RequestCpus ?: 1), {_per_core(job)} ? 1 : {_cores(job)}}})"


def _memory_mb(job: str) -> str:
    share = f"int({_number(f'{job}VMMem', USUAL_MEMORY_MB)} / ({_per_core(job)} ? {_cores(job)} : 1))"
    return f"max({{ceiling({job}RequestMemory ?: 0), {share}, {LEAST_MEMORY_MB}}})"


def _cores(job: str) -> str:
    return f"ceiling({_number(f'{job}VMCPUCores', 1)})"


def _per_core(job: str) -> str:
    return _has("VMJobPerCore", "^ *(?i:true|1) *$", job)


def _number(attribute: str, usual: int) -> str:
    return f"((real({attribute}) > 0) =?= true ? real({attribute}) : {usual})"


def _has(attribute: str, pattern: str, job: str = "TARGET.") -> str:
    return f'regexp("{pattern}", string({job}{attribute} ?: ""))'


def _item(pattern: str) -> str:
    return f"(^|,) *{pattern} *(,|$)"


def _exactly(text: str) -> str:
    """A pattern without backslashes."""
    quoted("a name on a cloud", text)
    return re.sub(r"[^\w:/ ^-]", r"[\g<0>]", text)
