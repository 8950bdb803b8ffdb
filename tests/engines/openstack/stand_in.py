"""As much of Keystone, Nova, Glance, Neutron and Cinder as rota uses, written from their API references.

It has the methods of `real.Site`, and the same tests run on both. A server takes a step each time that it is listed.
"""

import json
import re
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

from engines.openstack import inventory

_BASE = f"http://127.0.0.1:{inventory.NOVA_PORT}"
_VERSIONS = {
    "compute": "v2.1",
    "image": "v2.0",
    "network": "v2.0",
    "block-storage": "v3.0",
    "identity": "v3.14",
}
_PATHS = {"compute": "v2.1", "image": "v2", "network": "v2.0", "block-storage": "v3"}
_PAGE = 2
_PATIENT_LISTINGS = 10  # for a volume


class Refusal(Exception):
    """With a status and a message."""


class Site:
    def __init__(self):
        self._lock = threading.Lock()
        self._servers, self._volumes, self._tokens = {}, {}, {}
        self._password, self._cores, self._slow = inventory.PASSWORD, 20, False
        self._networks = [{"id": _new_id(), "name": name} for name in inventory.NETWORKS]
        self._images = list(map(_image, inventory.IMAGES))
        for port in (urlsplit(inventory.AUTH_URL).port, inventory.NOVA_PORT):
            server = ThreadingHTTPServer(("127.0.0.1", port), _Handler)
            server.site = self
            threading.Thread(target=server.serve_forever, daemon=True).start()

    def servers(self):
        with self._lock:
            self._step()
            return self._live()

    def leftovers(self):
        ports = sum(server["status"] in ("ACTIVE", "SHUTOFF") for server in self.servers())
        return {"ports": ports, "volumes": [*self._volumes.values()]}

    def stop(self, key):
        if self._servers[key]["status"] == "ACTIVE":
            self._servers[key]["status"] = "SHUTOFF"

    def delete(self, key):
        server = self._servers[key]
        if server["status"] in ("ACTIVE", "SHUTOFF") and server["boot"].get("delete_on_termination"):
            del self._volumes[server["volume"]]
        server.update(status="DELETED", tags=[], metadata={})

    def rename(self, key, name):
        self._servers[key]["name"] = name

    def set_quota(self, cores):
        self._cores = cores

    def set_password(self, password):
        self._password, self._tokens = password, {}

    def slow_volumes(self, slow):
        self._slow = slow

    # The API

    def answer(self, method, path, query, token, body):
        """A status, a reply, and perhaps a new token."""
        match method, path.strip("/").split("/"):
            case "POST", ["v3", "auth", "tokens"]:
                return self._log_in(body["auth"])
            case "GET", ["v3"]:
                return 200, {"version": _version("identity", inventory.AUTH_URL)}
            case "GET", [service] | [service, _]:
                return 200, {"versions": [_version(service, f"{_BASE}/{service}/{_PATHS[service]}")]}
            case _, [_, _, *rest] if token in self._tokens:
                with self._lock:
                    return self._serve(method, rest, query, self._tokens[token], body)
        raise Refusal(401, "The request you have made requires authentication.")

    def _serve(self, method, path, query, project, body):
        match method, path:
            case "GET", ["servers", "detail"]:
                return 200, self._list(project, query)
            case "POST", ["servers"]:
                return 202, {"server": {"id": self._create(project, body["server"])}}
            case "GET", ["servers", key]:
                return 200, {"server": _one(self._live(), key)}
            case "DELETE", ["servers", key]:
                return 204, self.delete(_one(self._live(), key)["id"])
            case "POST", ["servers", _, "action"]:
                return 200, {"output": "FAKE CONSOLE OUTPUT\nANOTHER\nLAST LINE"}
            case "GET", ["flavors", "detail"]:
                return 200, {"flavors": [{"id": k, "name": k} | v for k, v in inventory.FLAVORS.items()]}
            case "GET", ["images"]:
                return 200, {"images": [each for each in self._images if each["name"] == query.get("name")]}
            case "GET", ["images", key]:
                return 200, _one(self._images, key)
            case "GET", ["networks"]:
                return 200, {"networks": [each for each in self._networks if each["name"] == query["name"]]}
            case "DELETE", ["volumes", key] if key in self._volumes:
                if self._slow:
                    raise Refusal(400, "Invalid volume: Volume status must be available or error")
                del self._volumes[key]
                return 202, None
        raise Refusal(404, "The resource could not be found.")

    def _log_in(self, auth):
        if auth["identity"]["password"]["user"]["password"] != self._password:
            raise Refusal(401, "The request you have made requires authentication.")
        project = self._tokens[token := _new_id()] = auth["scope"]["project"]["name"]
        catalog = [
            {
                "type": kind,
                "endpoints": [{"interface": "public", "region_id": "lab", "url": f"{_BASE}/{kind}"}],
            }
            for kind in _PATHS
        ]
        said = {"expires_at": "2999-01-01T00:00:00Z", "project": {"id": project}, "catalog": catalog}
        return 201, {"token": said}, token

    def _live(self):
        return [dict(server) for server in self._servers.values() if server["status"] != "DELETED"]

    def _list(self, project, query):
        self._step()
        keys = [*self._servers]
        after = keys[keys.index(query["marker"]) + 1 :] if "marker" in query else keys
        found = [
            {
                key: value for key, value in server.items() if key != "fault"
            }  # as for one that never had a host
            for server in map(self._servers.get, after)
            if server["project"] == project
            and (server["status"] != "DELETED" or "changes-since" in query)
            and re.search(query.get("name", ""), server["name"])
            and query.get("tags") in (None, *server["tags"])
        ][:_PAGE]
        if len(found) < _PAGE:
            return {"servers": found}
        url = f"{_BASE}/compute/v2.1/servers/detail?{urlencode(query | {'marker': found[-1]['id']})}"
        return {"servers": found, "servers_links": [{"rel": "next", "href": url}]}

    def _create(self, project, asked):
        if "key_name" in asked:
            raise Refusal(400, "Invalid key_name provided.")
        if asked.get("availability_zone", "nova") != "nova":
            raise Refusal(400, "The requested availability zone is not available")
        for group in {each["name"] for each in asked.get("security_groups", ())} - {"default"}:
            raise Refusal(400, f"Security group {group} not found.")
        if asked["networks"] == "auto":
            raise Refusal(409, "Multiple possible networks found, use a Network ID to be more specific.")
        flavor = inventory.FLAVORS[asked["flavorRef"]]
        if flavor["vcpus"] + sum(each["flavor"]["vcpus"] for each in self._live()) > self._cores:
            raise Refusal(403, f"Quota exceeded for cores: Requested {flavor['vcpus']}")
        [boot] = asked.get("block_device_mapping_v2", [{}])
        if not (boot or flavor["disk"]):
            raise Refusal(403, "Only volume-backed servers are allowed for flavors with zero disk.")
        server = {key: asked[key] for key in ("name", "tags", "metadata", "user_data")}
        server |= {"id": _new_id(), "status": "BUILD", "project": project, "flavor": flavor, "boot": boot}
        server |= {"image": "" if boot else {"id": asked["imageRef"]}, "volume": _new_id(), "waited": 0}
        if boot:
            self._volumes[server["volume"]] = boot["volume_size"]
        self._servers[server["id"]] = server
        return server["id"]

    def _step(self):
        for server in (each for each in self._servers.values() if each["status"] == "BUILD"):
            server["waited"] += 1
            is_filling = server["boot"] and self._slow
            fault = None
            if "resources:VGPU" in server["flavor"]["extra_specs"]:
                fault = "No valid host was found. "
            elif is_filling and server["waited"] > _PATIENT_LISTINGS:
                fault = f"Build of instance aborted: Volume {server['volume']} did not finish being created"
            server["OS-EXT-STS:task_state"] = "block_device_mapping" if is_filling and not fault else None
            if fault:
                server.update(status="ERROR", fault={"message": fault})
            elif not is_filling:
                server["status"] = "ACTIVE"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, body = urlsplit(self.path), self.rfile.read(int(self.headers["Content-Length"] or 0))
        asked = url.path, dict(parse_qsl(url.query)), self.headers["X-Auth-Token"], json.loads(body or "{}")
        try:
            status, reply, *tokens = self.server.site.answer(self.command, *asked)
        except Refusal as refusal:
            status, reply, tokens = refusal.args[0], {"error": {"message": refusal.args[1]}}, []
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        for token in tokens:
            self.send_header("X-Subject-Token", token)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode() if reply else b"")

    do_POST = do_DELETE = do_GET

    def log_message(self, *_):
        pass


def _new_id():
    return str(uuid.uuid4())


def _version(service, url):
    version = {"id": _VERSIONS[service], "status": "CURRENT", "links": [{"rel": "self", "href": url}]}
    return version | ({"min_version": "2.1", "version": "2.93"} if service == "compute" else {})


def _image(name):
    image = {"id": _new_id(), "name": name, "size": 512, "min_disk": inventory.IMAGE_GIB}
    if name == "snapshot":
        image["block_device_mapping"] = json.dumps(inventory.snapshot_mapping(_new_id()))
    return image | {"status": "queued" if name == "empty" else "active"}


def _one(listed, key):
    for each in listed:
        if each["id"] == key:
            return each
    raise Refusal(404, f"{key} could not be found.")
