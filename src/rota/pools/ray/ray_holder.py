"""The actor that holds one machine's resources for as long as its agent runs.

It is sent by value to a Python that may lack rota, so it imports only the standard library and Ray.
"""

import json
import os
import subprocess
import sys
import threading
import time
from typing import Any

NAMESPACE = "rota"
_KEPT_BYTES = 4_000


class Holder:
    def __init__(self, name: str, minder: str, node_request: dict[str, Any]) -> None:
        """The token is an argument, as Ray shows those to nobody, unlike an environment or a command."""
        import ray

        self._name, lifetime_s = name, node_request["lifetime_s"]
        self._ends_at = lifetime_s and time.time() + lifetime_s
        self._write_note(b"", finished=False)
        # Ray sets the variable only if it assigned some.
        gpus = {} if ray.get_gpu_ids() else {"CUDA_VISIBLE_DEVICES": ""}
        self._minder = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", "import json; exec(json.loads(input()))", name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | gpus,
            start_new_session=True,
        )
        assert self._minder.stdin
        self._minder.stdin.write(f"{json.dumps(minder)}\n{json.dumps(node_request)}\n".encode())
        self._minder.stdin.flush()
        threading.Thread(target=self._follow, daemon=True).start()

    def _follow(self) -> None:
        assert self._minder.stdout
        output = b""
        try:
            while more := os.read(self._minder.stdout.fileno(), 1 << 16):
                output = (output + more)[-_KEPT_BYTES:]
                self._write_note(output, finished=False)
            self._write_note(output, finished=True)
        finally:
            os._exit(0)  # Ray's own way out works only inside a call

    def _write_note(self, output: bytes, *, finished: bool) -> None:
        from ray.experimental import internal_kv

        note = {"ends_at": self._ends_at, "output": output.decode(errors="replace"), "finished": finished}
        internal_kv._internal_kv_put(self._name, json.dumps(note), namespace=NAMESPACE)
