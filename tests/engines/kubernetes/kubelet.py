"""A stand-in for the kubelet, which needs a container runtime. It runs as root in the lab's box.

A Pod's first container runs its real command, as tester, with its Secrets, its own processes and its own host
name. The one image that can be pulled is this Python's installation. Its memory limit is a real cgroup's. The kernel
halts whatever reaches that, and all are then killed together, as version 2's memory.oom.group would have it.
"""

import base64
import contextlib
import http.server
import json
import re
import shlex
import ssl
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from datetime import UTC, datetime
from pathlib import Path

import psutil

IMAGE, NODE, API_PORT, PORT = "rota:lab", "node1", 6443, 10250
_PODS = Path("/run/pods")


class Api:
    def __init__(self, certificate, token):
        self._tls = ssl.create_default_context(cafile=certificate)
        self._headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/merge-patch+json"}

    def __call__(self, method, path, body=None):
        """None if there is no such object."""
        url, data = f"https://127.0.0.1:{API_PORT}/api/v1/{path}", body and json.dumps(body).encode()
        try:
            request = urllib.request.Request(url, data, self._headers, method=method)
            with urllib.request.urlopen(request, context=self._tls) as reply:
                return json.load(reply)
        except urllib.error.HTTPError as error:
            if error.code != 404:
                raise
            return None


class Pod:
    def __init__(self, api, pod, memory_cgroup):
        self._api, self._spec, self._container = api, pod["spec"], pod["spec"]["containers"][0]
        self._name, self._namespace = pod["metadata"]["name"], f"namespaces/{pod['metadata']['namespace']}"
        self._directory, self._started_at = _PODS / self._name, time.time()
        self._process = self._reported = self._kill_at = None
        self._failure = {}
        self._was_oom_killed = False
        self._limit = self._container["resources"].get("limits", {}).get("memory")
        self._cgroup = memory_cgroup and self._limit and Path(memory_cgroup, pod["metadata"]["uid"])

    def tend(self, metadata):
        if "deletionTimestamp" in metadata:
            if not self._running():
                self._api("DELETE", f"{self._namespace}/pods/{self._name}?gracePeriodSeconds=0")
            self._stop()
        elif not self._process:
            self._start()
        elif not self._running():
            self._report_exit()
        elif self._cgroup and "under_oom 1" in (self._cgroup / "memory.oom_control").read_text():
            self._was_oom_killed = True
            self.kill()
        elif time.time() - self._started_at > self._spec.get("activeDeadlineSeconds", float("inf")):
            message = "Pod was active on the node longer than the specified deadline"
            self._failure = {"reason": "DeadlineExceeded", "message": message}
            self._stop()

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.wait()

    def _running(self):
        return self._process and self._process.poll() is None

    def _limiting(self):
        """Shell code."""
        from kubernetes.utils import parse_quantity  # an extra, which `make test` does not install

        if not self._cgroup:
            return ""
        return f"""mkdir {self._cgroup}; cd {self._cgroup}; echo 0 > memory.swappiness; echo 1 > memory.oom_control
            echo {parse_quantity(self._limit)} > memory.limit_in_bytes; echo $$ > cgroup.procs"""

    def _stop(self):
        if self._running() and not self._kill_at:
            self._kill_at = time.time() + self._spec["terminationGracePeriodSeconds"]
            with contextlib.suppress(psutil.Error, IndexError):
                psutil.Process(self._process.pid).children()[0].children()[0].terminate()
        elif self._kill_at and time.time() > self._kill_at:
            self.kill()

    def _start(self):
        image = self._container["image"]
        if image != IMAGE:
            waiting = {"reason": "ImagePullBackOff", "message": f'Back-off pulling image "{image}"'}
            if image != image.lower():
                waiting = {"reason": "InvalidImageName", "message": "repository name must be lowercase"}
            return self._report("Pending", waiting=waiting)
        if (mounts := self._mounts()) is None:
            return self._report("Pending", waiting={"reason": "ContainerCreating"})
        argv = [re.sub(r"\$\$", "$", word) for word in self._container["command"] + self._container["args"]]
        script = f"""echo {self._name} > /proc/sys/kernel/hostname
            {mounts}
            {self._limiting()}
            mount -t tmpfs tmpfs /var/tmp; cd /var/tmp
            setpriv --reuid=tester --regid=tester --clear-groups "$@"
            exit"""
        env = {
            "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin",
            "HOME": "/var/tmp",
            "TMPDIR": "/var/tmp",
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
        }
        env |= {each["name"]: each["value"] for each in self._container.get("env", [])}
        unshare = ["unshare", "--pid", "--uts", "--fork", "--mount-proc", "--kill-child"]
        with (self._directory / "log").open("w") as log:
            self._process = subprocess.Popen(
                [*unshare, "bash", "-ec", script, "pause", *argv], stdout=log, stderr=log, env=env
            )
        return self._report("Running", running={})

    def _mounts(self):
        """Shell code, or None while a Secret is missing."""
        secrets = {each["name"]: each["secret"] for each in self._spec["volumes"] if "secret" in each}
        lines = []
        for mount in self._container["volumeMounts"]:
            (source := self._directory / mount["name"]).mkdir(parents=True, exist_ok=True)
            if volume := secrets.get(mount["name"]):
                if not (secret := self._api("GET", f"{self._namespace}/secrets/{volume['secretName']}")):
                    return None
                for key, value in secret["data"].items():
                    (source / key).write_bytes(base64.b64decode(value))
                    (source / key).chmod(volume["defaultMode"])
                lines.append(shlex.join(["mount", "--mkdir", "--bind", str(source), mount["mountPath"]]))
        return "\n".join(lines)

    def _report_exit(self):
        code = self._process.returncode if self._process.returncode >= 0 else 128 - self._process.returncode
        ending = {"exitCode": code, "reason": "Error" if code else "Completed"}
        if self._was_oom_killed:
            ending = {"exitCode": 137, "reason": "OOMKilled"}
        if code and self._container["terminationMessagePolicy"] == "FallbackToLogsOnError":
            ending["message"] = (self._directory / "log").read_text()[-2048:]
        self._report("Failed" if code or self._failure else "Succeeded", terminated=ending)

    def _report(self, phase, **state):
        container = {key: self._container[key] for key in ("name", "image")} | {"state": state}
        started = datetime.fromtimestamp(self._started_at, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        status = {"phase": phase, "startTime": started, "containerStatuses": [container], **self._failure}
        if status != self._reported:
            self._api("PATCH", f"{self._namespace}/pods/{self._name}/status", {"status": status})
            self._reported = status


class Logs(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        log = _PODS / self.path.split("/")[3] / "log"  # /containerLogs/NAMESPACE/POD/CONTAINER
        self.send_response(200 if log.exists() else 400)
        self.end_headers()
        self.wfile.write(log.read_bytes() if log.exists() else b"")


def main(certificate, key, token_file, memory_cgroup=None):
    _PODS.mkdir(mode=0o700)
    server, tls = http.server.HTTPServer(("", PORT), Logs), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    server.socket = tls.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    api, pods = Api(certificate, Path(token_file).read_text()), {}
    while True:
        bound = api("GET", f"pods?fieldSelector=spec.nodeName={NODE}")["items"]
        wanted = {pod["metadata"]["uid"]: pod for pod in bound}
        for uid in pods.keys() - wanted.keys():
            pods.pop(uid).kill()
        for uid, pod in wanted.items():
            pods.setdefault(uid, Pod(api, pod, memory_cgroup)).tend(pod["metadata"])
        time.sleep(0.1)


if __name__ == "__main__":
    main(*sys.argv[1:])
