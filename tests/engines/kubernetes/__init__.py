"""A real Kubernetes control plane (API server, scheduler, garbage collector) with one node and a stand-in kubelet."""

import contextlib
import json
import os
import secrets
import shlex
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from rota.host import cgroups

from engines import box
from engines.kubernetes import kubelet
from engines.lab_python import LabPython
from support.clusters import until

NAMESPACE = "research"
# Exactly what the manual says that a pool needs.
RIGHTS = {"pods": ["create", "list", "delete"], "pods/log": ["get"], "secrets": ["create", "get", "delete"]}
_ONLOOKERS_RIGHTS = {"pods": ["get", "list"], "pods/log": ["get"], "events": ["list"]}

_BIN = Path(os.environ.get("ENGINES", ""), "kubernetes/bin").absolute()


def unavailable():
    if not find_spec("kubernetes"):
        return "the Kubernetes lab needs the extra `kubernetes`"
    if not (_BIN / "kube-apiserver").exists():
        return "the Kubernetes lab needs .ci/install-kubernetes, run with the same ENGINES"
    return box.unavailable("openssl")


class Lab:
    libraries = ("kubernetes",)  # which the kind loads

    def __init__(self):
        self.settings = {"kind": "kubernetes", "image": kubelet.IMAGE, "cpus": 1}
        self.refused = {"service_account": "nobody"}, 'serviceaccount "nobody" not found'

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.memory_cgroup = stack.enter_context(_memory_cgroup())
            self.box = stack.enter_context(box.Box("kubernetes"))
            self.directory = self.box.home()
            self._state = self.box.home("root")
            self._state.chmod(0o700)
            self._start()
            self.prefix = [*self.box.enter(), f"KUBECONFIG={self.kubeconfig('tester')}"]
            self.python = stack.enter_context(LabPython.start(self.prefix))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def queue(self):
        listed = self.kubectl("get pods,secrets --output=name").split()
        return sorted({line.partition("/")[2] for line in listed})

    def kill(self, name):
        self.kubectl(f"delete pod {name} --wait=false")

    def seen_by_others(self):
        return self.box.seen_by_others("/run/pods") + self.box.shell(
            f"""export KUBECONFIG={self.kubeconfig("other")}
            /run/bin/kubectl get pods,events,secrets --output=yaml
            for pod in $(/run/bin/kubectl get pods --output=name); do /run/bin/kubectl logs $pod; done""",
            "other",
            check=False,
        )

    def unreachable(self):
        return self.box.blocking(kubelet.API_PORT)

    def kubectl(self, arguments, *, check=True):
        """As the cluster's admin."""
        return self.box.shell(
            f"/run/bin/kubectl --kubeconfig={self.kubeconfig('root')} {arguments}", check=check
        )

    def create(self, *objects):
        path = self._state / "objects.json"
        path.write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))
        self.kubectl(f"create --validate=false --filename={path}")

    def kubeconfig(self, account):
        return self.box.directory / f"{account}.kubeconfig"

    def _start(self):
        tokens = {account: secrets.token_hex(16) for account in box.UIDS}
        (self._state / "token").write_text(tokens["root"])
        (self._state / "users.csv").write_text(
            "".join(
                f"{token},{account},{account},{'system:masters' if account == 'root' else 'people'}\n"
                for account, token in tokens.items()
            )
        )
        certificate, key = self.box.directory / "certificate.pem", self._state / "key.pem"
        for account, token in tokens.items():
            self._write_kubeconfig(account, token, certificate)
        self.box.shell(
            f"""mount --mkdir --bind {shlex.quote(str(_BIN))} /run/bin
            openssl req -x509 -newkey rsa:2048 -noenc -keyout {key} -out {certificate} \
                -subj /CN=lab -addext subjectAltName=IP:127.0.0.1
            chmod 644 {certificate}"""
        )
        self._daemon("/run/bin/etcd", "--data-dir=/run/mounts/etcd")
        self._daemon(
            "/run/bin/kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            f"--advertise-address={self.box.address} --secure-port={kubelet.API_PORT}",
            f"--tls-cert-file={certificate} --tls-private-key-file={key}",
            "--token-auth-file=users.csv --authorization-mode=RBAC",
            f"--service-account-issuer=lab --service-account-key-file={key}",
            f"--service-account-signing-key-file={key} --service-cluster-ip-range=10.93.0.0/24",
            "--disable-admission-plugins=TaintNodesByCondition",  # no controller would lift the taint
        )
        until(lambda: self.kubectl("get --raw=/readyz", check=False) == "ok", 100)
        alone = f"--kubeconfig={self.kubeconfig('root')} --leader-elect=false --secure-port=0"
        self._daemon("/run/bin/kube-scheduler", alone)
        self._daemon(
            "/run/bin/kube-controller-manager", alone, "--controllers=garbagecollector,resourcequota"
        )
        shutil.copy(kubelet.__file__, self._state)  # the box may hide the checkout
        self._daemon(sys.executable, f"kubelet.py {certificate} {key} token {self.memory_cgroup or ''}")
        self.create(
            _object("Namespace", NAMESPACE),
            _object("ServiceAccount", "default"),
            *_grant("tester", RIGHTS),
            *_grant("other", _ONLOOKERS_RIGHTS),
            self._node(),
        )

    def _daemon(self, program, *arguments):
        self.box.shell(
            f"umask 022; {shlex.quote(program)} {' '.join(arguments)} > {Path(program).name}.log 2>&1 &"
        )

    def _write_kubeconfig(self, account, token, certificate):
        cluster = {
            "server": f"https://127.0.0.1:{kubelet.API_PORT}",
            "certificate-authority": str(certificate),
        }
        config = {
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": account, "user": {"token": token}}],
            "contexts": [
                {"name": "lab", "context": {"cluster": "lab", "user": account, "namespace": NAMESPACE}}
            ],
            "current-context": "lab",
        }
        path = self.kubeconfig(account)
        path.touch(0o600)
        path.write_text(json.dumps(config))
        os.chown(path, box.UIDS[account], -1)

    def _node(self):
        capacity = {
            "cpu": "2",
            "memory": "8Gi",
            "pods": "100",
            "nvidia.com/gpu": "2",
            "ephemeral-storage": "9Gi",
        }
        status = {
            "capacity": capacity,
            "allocatable": capacity,
            "addresses": [{"type": "InternalIP", "address": self.box.address}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": kubelet.PORT}},
        }
        return _object("Node", kubelet.NODE, status=status)


@contextlib.contextmanager
def _memory_cgroup():
    """For those of the Pods. None unless this machine has version 1, whose leaves need no delegation."""
    own = cgroups.own_directories().get("memory")
    if not own or not os.access(own, os.W_OK):
        yield None
        return
    (parent := own / f"pods-{secrets.token_hex(4)}").mkdir()
    try:
        yield parent
    finally:
        remove = ["find", parent, "-type", "d", "-delete"]
        until(lambda: not subprocess.run(remove, capture_output=True).returncode)


def _object(kind, name, version="v1", **fields):
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name}, **fields}


def _grant(user, rights):
    version = "rbac.authorization.k8s.io/v1"
    rules = [
        {"apiGroups": [""], "resources": [resource], "verbs": verbs} for resource, verbs in rights.items()
    ]
    binding = {"roleRef": {"kind": "Role", "name": user}, "subjects": [{"kind": "User", "name": user}]}
    return _object("Role", user, version, rules=rules), _object("RoleBinding", user, version, **binding)
