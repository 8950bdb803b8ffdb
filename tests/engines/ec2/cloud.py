"""The lab's clouds: moto, and in front of it what moto lacks of EC2. This runs inside the box, as root.

The lab calls the methods of `Clouds` over this program's standard streams.
"""

import base64
import io
import logging
import os
import pickle
import re
import socket
import sys
import threading
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlencode
from xml.sax.saxutils import escape

from machine import Machine
from moto.core import DEFAULT_ACCOUNT_ID
from moto.ec2.models import ec2_backends
from moto.ec2.models.amis import Ami
from moto.ec2.models.instance_types import INSTANCE_TYPES
from moto.ec2.models.instances import StateReason
from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import make_server
from werkzeug.test import run_wsgi_app
from werkzeug.wrappers import Response


class Refusal(Exception):
    def reply(self):
        code, message, status = (*self.args, 400)[:3]
        error = f"<Error><Code>{code}</Code><Message>{escape(message)}</Message></Error>"
        return Response(f"<Response><Errors>{error}</Errors><RequestID>0</RequestID></Response>", status)


class Clouds:
    def __init__(self, directory, clouds, hidden, **of_machines):
        self._directory, self._hidden, self._of_machines = Path(directory), hidden, of_machines
        self._moto, self.lock = create_backend_app("ec2"), threading.Condition()
        self._names = {cloud["region"]: name for name, cloud in clouds.items()}
        self._backends = {name: ec2_backends[DEFAULT_ACCOUNT_ID][c["region"]] for name, c in clouds.items()}
        self._faults, self._records, self._machines, self._tokens, self._requests = {}, {}, {}, {}, []
        for name, backend in self._backends.items():
            for image in clouds[name]["images"]:
                backend.amis[image] = Ami(backend, image, name=image, architecture="x86_64")
            backend.describe_instances = self._listing(backend.describe_instances)

    # What the lab calls

    def set(self, **of_machines):
        self._of_machines |= of_machines

    def add_fault(self, key, fault):
        self._faults[key] = SimpleNamespace(key=key, **fault)

    def remove_faults(self, keys):
        for key in list(self._faults) if keys is None else keys:
            self._faults.pop(key, None)
        self.lock.notify_all()

    def requests(self):
        return self._requests

    def instances(self):
        return [
            record | {"state": (found := self._instance(key)).state, "reason": found.state_reason.code}
            for key, record in self._records.items()
        ]

    def console(self, key):
        return self._machines[key].console() if key in self._machines else ""

    def network(self, cloud, group):
        backend = self._backends[cloud]
        vpc = backend.create_vpc("10.7.0.0/16")
        subnet = backend.create_subnet(vpc.id, "10.7.0.0/24")
        return subnet.id, backend.create_security_group(group, group, vpc_id=vpc.id).id

    def end(self, key, state, code, message):
        if (instance := self._instance(key)).state != "terminated":
            if state == "terminated":
                instance.terminate()
            instance._state.name, instance.state_reason = state, StateReason(f"{code}: {message}", code)
        if key in self._machines and state not in ("pending", "running"):
            self._machines[key].kill()

    # The API

    def serve(self, environ, start_response):
        asked = dict(parse_qsl(environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"])).decode()))
        cloud = self._names[re.search(r"/([\w-]+)/ec2/", environ["HTTP_AUTHORIZATION"])[1]]
        key = re.search(r"Credential=(\w+)", environ["HTTP_AUTHORIZATION"])[1]
        with self.lock:
            self._requests.append(asked | {"cloud": cloud})
            try:
                if fault := self._fault("fail", cloud, asked | {"AccessKey": key}):
                    raise Refusal(fault.code, fault.message, fault.status)
                reply = self._answer(cloud, asked, environ)
            except Refusal as refusal:
                reply = refusal.reply()
            if fault := self._fault("hang", cloud, asked):
                self.lock.wait_for(lambda: fault.key not in self._faults)
            if self._fault("lose", cloud, asked):
                environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        return reply(environ, start_response)

    def _fault(self, kind, cloud, asked):
        for fault in self._faults.values():
            wanted = fault.kind == kind and fault.cloud in (None, cloud) and fault.times != 0
            if wanted and all(asked.get(name) == value for name, value in fault.where.items() if value):
                if fault.after:
                    fault.after -= 1
                    continue
                fault.times = fault.times and fault.times - 1
                return fault
        return None

    def _answer(self, cloud, asked, environ):
        if asked["Action"] == "RunInstances":
            return self._run(cloud, asked, environ)
        if asked["Action"] == "GetConsoleOutput":
            output = base64.b64encode(self.console(asked["InstanceId"]).encode()).decode()
            return Response(f"<GetConsoleOutputResponse><output>{output}</output></GetConsoleOutputResponse>")
        if asked["Action"] == "DescribeInstances":
            asked = asked | {"MaxResults": "5"}  # EC2 may give fewer than were asked for
        reply = self._pass_on(asked, environ)
        for key, machine in self._machines.items():
            if self._instance(key).state == "terminated":
                machine.kill()
        return reply

    def _pass_on(self, asked, environ):
        body = urlencode(asked).encode()
        environ = environ | {"wsgi.input": io.BytesIO(body), "CONTENT_LENGTH": str(len(body))}
        return Response(*run_wsgi_app(self._moto, environ, buffered=True))

    def _run(self, cloud, asked, environ):
        backend, token = self._backends[cloud], (cloud, asked["ClientToken"])
        if token in self._tokens and not self._fault("no_tokens", cloud, asked):
            if self._tokens[token][0] != asked:
                raise Refusal("IdempotentParameterMismatch", "The token was used with other arguments")
            return Response(self._tokens[token][1])
        image, kind, user_data = asked["ImageId"], asked["InstanceType"], base64.b64decode(asked["UserData"])
        if image not in backend.amis:
            raise Refusal("InvalidAMIID.NotFound", f"The image id '[{image}]' does not exist")
        if len(user_data) > 16_384:
            raise Refusal("InvalidParameterValue", "User data is limited to 16384 bytes")
        if kind in INSTANCE_TYPES and "x86_64" not in str(INSTANCE_TYPES[kind]["ProcessorInfo"]):
            raise Refusal("InvalidParameterValue", f"The architecture of {kind} does not match the image's")
        if "SubnetId" in asked and "SecurityGroup.1" in asked:
            raise Refusal("InvalidParameterCombination", "groupName cannot be used with the parameter subnet")
        passed = asked
        if self._fault("no_tags", cloud, asked):
            passed = {name: value for name, value in asked.items() if not name.startswith("TagSpec")}
        if (reply := self._pass_on(passed, environ)).status_code == 200:
            self._tokens[token] = asked, reply.get_data()
            self._boot(cloud, re.search(r"<instanceId>(.*?)<", reply.get_data(True))[1], asked, user_data)
        return reply

    def _listing(self, describe):
        def late(key):
            return self._records[key]["late"] in self._faults

        return lambda **given: [found for found in describe(**given) if not late(found.instances[0].id)]

    # The machines

    def _instance(self, key):
        return self._backends[self._records[key]["cloud"]].get_instance(key)

    def _boot(self, cloud, key, asked, user_data):
        late, image = self._fault("late", cloud, asked), asked["ImageId"]
        tags = {tag["key"]: tag["value"] for tag in self._backends[cloud].get_instance(key).get_tags()}
        self._records[key] = {
            "id": key,
            "cloud": cloud,
            "name": asked["ClientToken"],
            "image": image,
            "tags": tags,
            "type": asked["InstanceType"],
            "user_data": user_data.decode(),
            "request": asked,
            "spot": "InstanceMarketOptions.MarketType" in asked,
            "late": late and late.key,
        }
        if not self._fault("dead", cloud, asked):
            directory, variables = self._directory / key, self._of_machines | {"name": key, "image": image}
            self._machines[key] = Machine(directory, user_data.decode(), self._hidden, **variables)
            self._machines[key].start()
            threading.Thread(target=self._watch, args=(key, asked), daemon=True).start()

    def _watch(self, key, asked):
        self._machines[key].wait()
        state = "terminated" if asked.get("InstanceInitiatedShutdownBehavior") == "terminate" else "stopped"
        with self.lock:
            if self._instance(key).state in ("pending", "running"):
                self.end(key, state, "Client.InstanceInitiatedShutdown", "Instance initiated shutdown")


def main():
    replies, sys.stdout = sys.stdout.buffer, sys.stderr
    logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
    clouds = Clouds(**pickle.load(sys.stdin.buffer))
    server = make_server("127.0.0.1", 0, clouds.serve, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    reply = server.server_port
    while True:
        pickle.dump(reply, replies)
        replies.flush()
        if not sys.stdin.buffer.peek():
            break
        method, arguments, options = pickle.load(sys.stdin.buffer)
        with clouds.lock:
            reply = getattr(clouds, method)(*arguments, **options)
    with clouds.lock:
        for instance in clouds.instances():
            clouds.end(instance["id"], "terminated", "Client.UserInitiatedShutdown", "The lab has ended")
        os._exit(0)


if __name__ == "__main__":
    main()
