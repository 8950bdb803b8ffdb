"""What a server boots from: its flavour's own disk where that is enough, and else volumes that go with it."""

import json
import math
import re
from typing import Any

from rota.pools.cloud.launching import GIB
from rota.pools.openstack.api import Json

_ROOM_BYTES = 10 * GIB  # on a volume for a job that asks for none, since an image leaves next to none
_ABANDONED = re.compile(r"Volume ([0-9a-f-]{36}) did not finish being created")


def boot_disks(image: Any, flavor: Any, disk_bytes: int, volume_type: str | None) -> Json:
    """The part of a launch's request. `disk_bytes` is the room wanted beyond the image's own size."""
    volumes = _snapshots(image)
    if not volumes:
        image_bytes = max(image.virtual_size or 0, image.size or 0, (image.min_disk or 0) * GIB)
        if flavor.disk and flavor.disk * GIB >= image_bytes + disk_bytes:
            return {"image_id": image.id}
        size = math.ceil((image_bytes + (disk_bytes or _ROOM_BYTES)) / GIB)
        volumes = [{"source_type": "image", "uuid": image.id, "boot_index": 0, "volume_size": size}]
        if volume_type:
            volumes[0]["volume_type"] = volume_type
    else:
        for root in (each for each in volumes if each["boot_index"] == 0):
            root["volume_size"] += math.ceil(disk_bytes / GIB)
    passing = {"destination_type": "volume", "delete_on_termination": True}
    return {"block_device_mapping": [each | passing for each in volumes]}


def abandoned_volume(server: Json) -> str | None:
    """One that Nova asked for and stopped waiting for. It then forgets it, and only this message has its id."""
    found = _ABANDONED.search(server.get("fault", {}).get("message", ""))
    return found[1] if found else None


def _snapshots(image: Any) -> list[Json]:
    """An image of a server that booted from a volume only lists snapshots, whose copies Nova would keep."""
    listed = json.loads((image.properties or {}).get("block_device_mapping") or "[]")
    return [
        {
            "source_type": "snapshot",
            "uuid": each["snapshot_id"],
            "boot_index": 0 if each.get("boot_index") == 0 else -1,
            "volume_size": each["volume_size"],
        }
        for each in listed
        if each.get("snapshot_id")
    ]
