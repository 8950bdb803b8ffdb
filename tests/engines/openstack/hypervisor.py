"""Boots each server that the cloud calls active, which Nova's fake driver does not. This runs in the box, as root."""

import base64
import importlib
import threading
import time

from engines.ec2.machine import Machine

_there = {}  # the site, and whether servers boot


def start(module, arguments, directory, of_machines):
    site = _there["site"] = importlib.import_module(f"engines.openstack.{module}").Site(*arguments)
    threading.Thread(target=_follow, args=(site, directory, of_machines), daemon=True).start()


def call(method, *arguments):
    return getattr(_there["site"], method)(*arguments)


def boot(boots):
    _there["boots"] = boots


def _follow(site, directory, of_machines):
    machines = {}
    while True:
        time.sleep(1)
        if not (_there.get("boots", True) or machines):
            continue
        active = {server["id"]: server for server in site.servers() if server["status"] == "ACTIVE"}
        for key in machines.keys() - active.keys():
            machines.pop(key).kill()
        for key in active.keys() - machines.keys():
            user_data = base64.b64decode(active[key]["user_data"]).decode()
            machines[key] = Machine(directory / key, user_data, [], name=key, image="debian", **of_machines)
            machines[key].start()
            threading.Thread(target=_stop_when_off, args=(site, key, machines[key]), daemon=True).start()


def _stop_when_off(site, key, machine):
    machine.wait()
    site.stop(key)
