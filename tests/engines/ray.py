"""A real one-node Ray cluster of tester's, with no dashboard."""

import contextlib
import shlex
import sys
from importlib.util import find_spec

from engines import box
from engines.lab_python import LabPython

_RAY = shlex.join([sys.executable, "-m", "ray.scripts.scripts"])
_PORT = 6379


def unavailable():
    return box.unavailable() if find_spec("ray") else "the Ray lab needs the extra `ray`"


class Lab:
    libraries = ()  # the kind leaves Ray to a process of its own

    def __init__(self):
        self.settings = {"kind": "ray", "cpus": 1}
        self.refused = {"resources": {"CPU": 1}}, "Use the 'num_cpus' and 'num_gpus' keyword"

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.box = stack.enter_context(box.Box("ray"))
            self.directory, self.address = self.box.home(), f"{self.box.address}:{_PORT}"
            self.box.variables = {
                "AWS_EC2_METADATA_DISABLED": "true",
                "RAY_USAGE_STATS_ENABLED": "0",
                "RAY_TMPDIR": "/var/tmp",  # the box's own, so that no other cluster is found
                "RAY_ADDRESS": "",
            }
            self.prefix = self.box.enter()
            self.python = stack.enter_context(LabPython.start(self.prefix))
            self._client = stack.enter_context(LabPython.start(self.prefix, {"PATH": box.PATH}))
            self.box.shell(f"{_RAY} get-auth-token --generate", "tester")
            self.start()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def start(self, variables=""):
        self.box.shell(
            f"""{variables} {_RAY} start --head --port={_PORT} \
                --node-ip-address={self.box.address} --include-dashboard=false --disable-usage-stats \
                --num-cpus=2 --num-gpus=2 --resources='{{"licence": 1}}' --object-store-memory=80000000""",
            "tester",
        )

    def stop(self):
        self.box.shell(f"{_RAY} stop --force", "tester")  # it sees only the box's processes

    def queue(self):
        records = self.records()
        return sorted({*records["held"], *records["notes"]})

    def kill(self, name):
        with self._client.fork("ray", __name__) as process:
            process.call(_kill, self.address, name)

    def seen_by_others(self):
        return self.box.seen_by_others("/var/tmp") + self.records()["shown"]

    def unreachable(self):
        return self.box.blocking(_PORT)

    def records(self):
        """From Ray's own tables, which every user of the cluster may read."""
        with self._client.fork("ray", __name__) as process:
            return process.call(_records, self.address)


def _records(address):
    import ray
    from ray._private import state
    from ray.core.generated.gcs_pb2 import ActorTableData

    options = ray._raylet.GcsClientOptions.create(
        address, None, allow_cluster_id_nil=True, fetch_cluster_id_if_nil=False
    )
    state.state._initialize_global_state(options)
    table = state.state._connect_and_get_accessor().get_actor_table(None, None)
    actors = [ActorTableData.FromString(row) for row in table]
    store = ray._raylet.GcsClient(address=address)
    keys = store.internal_kv_keys(b"", b"rota")
    notes = {key.decode(): (store.internal_kv_get(key, b"rota") or b"").decode() for key in keys}
    held = {actor.name: actor.pid for actor in actors if actor.state != ActorTableData.DEAD}
    return {"held": held, "notes": notes, "shown": f"{actors} {state.jobs()} {notes}"}


def _kill(address, name):
    import ray

    ray.init(address)
    ray.kill(ray.get_actor(name, "rota"))
    ray.shutdown()
