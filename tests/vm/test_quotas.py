"""A personal cluster on NFS, under a quota. `df` does not show that, and a write fails only at its close."""

import shlex

import pytest
from vm.disk import ACCOUNTS

_SET_QUOTA = f"""
import ctypes, struct, sys
limits = struct.pack("8QI", 60 << 10, 0, 0, 0, 0, 0, 0, 0, 1)  # 60M, as a hard limit on blocks
sys.exit(ctypes.CDLL(None).quotactl(0x800008 << 8, sys.argv[1].encode(), {ACCOUNTS["eve"]}, limits))
"""
_OWN = "export ROTA_HOME=/quota/eve/state; cd /tmp/eve;"
_FILL = "for size in 1M 4K; do dd if=/dev/zero of=/srv/quota/eve/filler-$RANDOM bs=$size 2> /dev/null || true; done;"


@pytest.fixture
def limited(vm):
    vm.root(f"""mkdir /srv/quota /quota; mke2fs -q -t ext4 -O quota /srv/quota.disk 3G
        mount -o loop,usrquota /srv/quota.disk /srv/quota
        python3 -c {shlex.quote(_SET_QUOTA)} $(findmnt -no SOURCE /srv/quota)
        install -d -m 700 -o eve /srv/quota/eve /tmp/eve; loginctl enable-linger eve
        exportfs -o rw,sync,root_squash,no_subtree_check 127.0.0.1:/srv/quota; mount 127.0.0.1:/srv/quota /quota""")
    yield vm
    vm.run("eve", f"{_OWN} rota down --cancel")
    vm.root("loginctl disable-linger eve")


def test_a_used_up_quota_loses_no_output_and_can_be_left(limited):
    vm = limited
    task = "i=0; until [ -e gate ]; do i=$((i+1)); printf '%09999d\\n' $i; echo $i >> count; sleep 0.2; done"
    submits = f"rota submit -- sh -c {shlex.quote(task)}; rota submit -- sleep 9999"
    vm.run("eve", f"{_OWN} rota run -- head -c 20M /dev/zero > /dev/null; {submits}")
    vm.wait_for("[ -s /tmp/eve/count ] && [ $(stat -c %s /srv/quota/eve/state/reserve) = 16777216 ]")
    vm.run("eve", f"{_OWN} until rota ls 2>&1 | grep -q 'quota is used up'; do {_FILL} done")
    vm.run("eve", f"{_OWN} {_FILL} rota cancel 3; ! rota wait 3; {_FILL} touch gate; rota down")
    said = vm.run("eve", f"{_OWN} {_FILL} rota ls; {_FILL} rota rm 1; rota wait 2; rota logs 2 > printed")
    assert "cancelled" in said.stdout
    printed = vm.root("sed 's/^0*//' /tmp/eve/printed").split()
    assert printed == vm.root("cat /tmp/eve/count").split()
